"""The types that the operators compute in."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.modes import autocast_dtype, same_in_every_mode
from .._paddle.tensors import dtype_name

_CAST_BY_AMP = ("float32", "float16", "bfloat16")


def compute_dtype(x: Tensor) -> str:
    """Name the type that a matrix product would now give `x`."""
    return _cast_from(dtype_name(x))


def as_computed(x: Tensor) -> Tensor:
    """Cast as for a matrix product, which Paddle does not do for custom operators."""
    given = dtype_name(x)
    computed = _cast_from(given)
    return x if computed == given else x.astype(computed)


def autocast(operands: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same for several."""
    if autocast_dtype() is None:
        return operands
    return {name: as_computed(tensor) for name, tensor in operands.items()}


def without_autocast() -> AbstractContextManager[Any]:
    """Return a context in which Paddle's operators keep their types. 2.6's is for dygraph only."""
    return nullcontext() if autocast_dtype() is None else paddle.amp.auto_cast(False)


def widened(factors: Tensor, x: Tensor) -> Tensor:
    """Cast floats to float32, or to float64 if `x` is that."""
    if factors.element_size() == 4 and x.element_size() != 8:  # Quicker to read than the types.
        return factors
    given, wide = dtype_name(factors), "float64" if dtype_name(x) == "float64" else "float32"
    return factors.astype(wide) if given != wide and "float" in given else factors


@same_in_every_mode
def added(a: Tensor, b: Tensor) -> Tensor:
    """Return `a + b`, which Paddle cannot do in 16 bits on a CPU."""
    on_cpu = a.place.is_cpu_place() if paddle.in_dynamic_mode() else paddle.get_device() == "cpu"
    if on_cpu and a.element_size() == 2:
        return (a.astype("float32") + b.astype("float32")).astype(a.dtype)
    return a + b


def _cast_from(name: str) -> str:
    return (autocast_dtype() or name) if name in _CAST_BY_AMP else name
