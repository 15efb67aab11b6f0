"""The library that goes into a wheel."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from .cache import library_for
from .target import BuildError, Paddle, target_for, visible_cards
from .toolkit import Toolkit, driver_release

# An image is often built on a machine without a card, and then run on one.
LIKELY_ARCHS = (80, 90)


def library_to_ship(paddle: Paddle) -> Path:
    """Return one for the visible and the listed cards; with neither, for the likely ones."""
    cards = visible_cards()
    target = target_for(paddle, cards)
    if paddle.cuda and not target.archs:
        try:
            Toolkit.find()
        except BuildError as error:
            print(f"paddle_moe: leaving the CUDA kernels out ({error})", file=sys.stderr)
        else:
            target = replace(target, archs=LIKELY_ARCHS)
    return library_for(target, driver_release() if cards else None)
