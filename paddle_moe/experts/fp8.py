"""Sparing the micro-batches of an optimizer step the search for changed weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from paddle import nn

from ..checks import require_layer
from ..ops.fp8 import Fp8Copies


@contextmanager
def keep_fp8_weights(model: nn.Layer) -> Iterator[None]:
    """Within this `with` block, only an FP8 layer's first call reads all its weights for changes.

    Put it around the micro-batches of one optimizer step, or around an evaluation, and change no
    weights inside it. If you do, they are cast again after a load, after a write that Paddle
    counts, and as soon as one of a sample of the values differs. A CUDA graph casts in every
    replay all the same.

    Args:
        model: A whole model, or one layer. Layers without `precision="fp8"` are left alone.
    """
    require_layer("model", model)
    kept = fp8_copies_in(model)
    for copies in kept:
        copies.keep()
    try:
        yield
    finally:
        for copies in kept:
            copies.release()


def fp8_copies_in(model: nn.Layer) -> list[Fp8Copies]:
    """Return those of all its layers with `precision="fp8"`."""
    layers = model.sublayers(include_self=True)
    return [copies for layer in layers if (copies := getattr(layer, "fp8_copies", None))]
