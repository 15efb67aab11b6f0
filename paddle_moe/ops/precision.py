"""The types that the operators compute in."""

from __future__ import annotations

from paddle import Tensor

from ..compat import autocast_dtype, dtype_name

_CAST_BY_AMP = ("float32", "float16", "bfloat16")


def compute_dtype(x: Tensor) -> str:
    """Name the type that a matrix product would now give `x`."""
    name = dtype_name(x)
    return (autocast_dtype() or name) if name in _CAST_BY_AMP else name


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """Cast as for a matrix product, which Paddle does not do for custom operators."""
    if autocast_dtype() is None:
        return tensors
    return [t if dtype_name(t) == compute_dtype(t) else t.astype(compute_dtype(t)) for t in tensors]


def widened(factors: Tensor, x: Tensor) -> Tensor:
    """Cast floats to float32, or to float64 if `x` is that."""
    if factors.element_size() == 4 and x.element_size() != 8:  # Quicker to read than the types.
        return factors
    given, wide = dtype_name(factors), "float64" if dtype_name(x) == "float64" else "float32"
    return factors.astype(wide) if given != wide and "float" in given else factors
