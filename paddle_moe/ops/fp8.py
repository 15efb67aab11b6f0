"""The FP8 copies of the experts' weights, and when they are made."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .._paddle.modes import is_captured
from ..checks import require_choice
from .operator import Operator

_CAST = Operator("cast_weights")
_BLOCK = 128  # Values with one scale, along each axis.


class Fp8Copies:
    """Makes the copies anew for every call, except while it is told to keep them.

    Fused buffers and collectives write to weights without a trace, so nothing short of reading
    them all could show that an older copy is still good.
    """

    def __init__(self) -> None:
        self._keepers = 0
        self._kept: tuple[tuple[Any, ...], bool, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A layer's copy starts afresh, since nothing would tell it to stop keeping."""
        return Fp8Copies, ()

    def keep(self) -> None:
        """Reuse the next call's copies, until `release` has been called as often as this."""
        self._keepers += 1

    def release(self) -> None:
        """Undo one `keep`."""
        self._keepers -= 1
        if self._keepers == 0:
            self._kept = None

    def of(
        self, operands: dict[str, Tensor], versions: tuple[int, ...], activation: str, trains: bool
    ) -> Tensor:
        """Return the copies of the operands "Up" and "Down", whose parameters have `versions`."""
        x, up, down = operands["X"], operands["Up"], operands["Down"]
        # A graph may be replayed after the kept copies have been freed.
        is_kept = self._keepers > 0 and not is_captured()
        # The first pass of `recompute` records nothing, and yet a backward pass follows.
        with_backward = paddle.is_grad_enabled() or (is_kept and trains)
        given = {"X": x, "Up": up, "Down": down, "activation": activation, "is_kept": is_kept}
        if not is_kept:
            return _cast(given, with_backward)

        source = versions, up.shape, up.dtype, str(up.place)
        if self._kept and self._kept[0] == source and self._kept[1] >= with_backward:
            _, with_backward, copies = self._kept
            _cast(given | {"Earlier": copies}, with_backward)
            return copies
        self._kept = None  # Frees the old before the new are made.
        copies = _cast(given, with_backward)
        self._kept = source, with_backward, copies
        return copies


def copies_for(precision: str | None, d_model: int, d_hidden: int) -> Fp8Copies | None:
    """Check a constructor's `precision`. Return None unless it is "fp8"."""
    if precision is None:
        return None
    require_choice("precision, unless it is None,", precision, ("fp8",))
    for name, width in (("d_model", d_model), ("d_hidden", d_hidden)):
        if width % _BLOCK:
            raise ValueError(
                f"precision='fp8' needs {name} to be a multiple of {_BLOCK}, got {width}"
            )
    return Fp8Copies()


def _cast(given: dict[str, object], with_backward: bool) -> Tensor:
    return _CAST.run_now(given | {"with_backward": with_backward}, records=False)[0]
