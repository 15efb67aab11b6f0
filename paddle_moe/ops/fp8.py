"""The FP8 copies of the experts' weights, and when they are made."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._paddle.modes import is_captured
from .._paddle.tensors import is_sliced, stream_for
from ..checks import require_choice
from .library import native
from .operator import Operator

_CAST = Operator("cast_weights")
_LASTING = ("Fp8Weights", "Fp8Now")
_BLOCK = native.fp8_block  # Values with one scale, along each axis.
# With a width below this, casting a weight gradient's operands costs about what FP8 saves.
GRADIENT_WIDTH = 2048


class _Made(NamedTuple):
    """Copies and their history, as the operators name them, and what they can serve."""

    tensors: dict[str, Tensor]
    fits: tuple[object, ...]
    with_backward: bool


class _Versions:
    """Some tensors, and how many writes Paddle had counted in each."""

    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self._noted = [(weakref.ref(tensor), tensor.inplace_version) for tensor in tensors]

    def are_those_of(self, tensors: tuple[Tensor, ...]) -> bool:
        """A weight that a hook computes is a new tensor in every call, always of version 0."""
        return len(tensors) == len(self._noted) and all(
            version == tensor.inplace_version and noted() is tensor
            for (noted, version), tensor in zip(self._noted, tensors, strict=True)
        )


class Fp8Copies:
    """Holds the copies from call to call, and casts again the blocks that have changed.

    Optimizers, loads and collectives write to weights without a trace, so each call reads them all
    to find those blocks. While it is told to keep the copies, it reads only a sample.

    Attributes:
        sources: The parameters, for a layer that puts its matrices together in every call.
    """

    def __init__(self) -> None:
        self.sources: tuple[Tensor, ...] = ()
        self._keepers = 0
        self._made: _Made | None = None
        self._sampled: _Versions | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A layer's copy starts afresh, since nothing would tell it to stop keeping."""
        return Fp8Copies, ()

    def keep(self) -> None:
        """After the next call, trust a sample until `release` has been called as often as this."""
        self._keepers += 1

    def release(self) -> None:
        """Undo one `keep`."""
        self._keepers -= 1
        if self._keepers == 0:
            self._sampled = None

    def forget(self) -> None:
        """Free the copies, so that the next call casts every block."""
        self._made = None

    def of(
        self, operands: dict[str, Tensor], stored: tuple[Tensor, ...], activation: str, trains: bool
    ) -> dict[str, Tensor]:
        """Return operands with the copies of "Up" and "Down", which are `stored` or casts of it."""
        x, up, down = operands["X"], operands["Up"], operands["Down"]
        given = {"X": x, "Up": up, "Down": down, "activation": activation}
        stored = self.sources or stored
        # A graph may be replayed after the copies have been freed. And whole copies would take the
        # memory that slicing the weights saves.
        if is_captured() or any(map(is_sliced, stored)):
            return _cast(given, paddle.is_grad_enabled())

        # The first pass of `recompute` records nothing, and yet a backward pass follows.
        with_backward = trains or paddle.is_grad_enabled()
        trusts = self._sampled is not None and self._sampled.are_those_of(stored)
        given["takes_samples"] = self._keepers > 0
        # Another stream might read copies that are half made.
        made, fits = self._made, (up.shape, down.shape, up.dtype, stream_for(up))
        if made and made.fits == fits and made.with_backward >= with_backward:
            tensors = _cast(given | made.tensors | {"trusts_samples": trusts}, made.with_backward)
        else:
            made = self._made = None  # Frees the old before the new are made.
            tensors = _cast(given, with_backward)
            self._made = _Made({name: tensors[name] for name in _LASTING}, fits, with_backward)
        if self._keepers and not trusts:
            self._sampled = _Versions(stored)
        return tensors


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


def has_fp8_gradients(down: Tensor) -> bool:
    """Say whether the weights' gradients are products in FP8, given the down matrices."""
    return min(down.shape[1:]) >= GRADIENT_WIDTH


def _cast(given: dict[str, object], with_backward: bool) -> dict[str, Tensor]:
    arguments = {"with_backward": with_backward, "takes_samples": False, "trusts_samples": False}
    return _CAST(**arguments | given)
