"""Which `recompute` calls the running code is within. Paddle shows that only on the stack."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

from paddle.autograd import PyLayerContext

from .modes import callers


class Recomputation(NamedTuple):
    """One call of `recompute`, or of any `PyLayer`.

    Attributes:
        notes: The same dict in both passes. It lives as long as the call's backward graph.
        is_repeat: Whether this is the second pass.
    """

    notes: dict[Any, Any]
    is_repeat: bool


def recomputations() -> list[Recomputation]:
    """Return them, the innermost first."""
    return [
        Recomputation(
            vars(holder).setdefault("paddle_moe_notes", {}),
            frame.f_code.co_name in ("backward", "unpack"),
        )
        for frame in callers()
        if (holder := _shared_by_both_passes(frame)) is not None
    ]


def _shared_by_both_passes(frame: FrameType) -> object:
    code = frame.f_code
    if code.co_name in ("forward", "backward"):
        # Reading a frame's locals keeps them alive, so leave those of layers alone.
        if code.co_argcount == 0 or code.co_varnames[0] == "self":
            return None
        first = frame.f_locals.get(code.co_varnames[0])
        return first if isinstance(first, PyLayerContext) else None
    is_paddles = str(frame.f_globals.get("__name__")).startswith("paddle.distributed.fleet.recomp")
    if is_paddles and code.co_name in ("_recompute_without_reentrant", "unpack"):
        return frame.f_locals["storage"]
    return None
