"""FastMoE's measures of an uneven load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import paddle
from paddle import Tensor

__all__ = ["metrics"]

Counts: TypeAlias = Tensor | Sequence[int]


def _variation(counts: Counts) -> Tensor:
    load = _checked(counts)
    variance = (load - load.mean()).square().sum() / max(1, len(load) - 1)
    return _over_mean(variance.sqrt(), load)


def _most_over_least(counts: Counts) -> Tensor:
    load = _checked(counts)
    return (load.max() + 1) / (load.min() + 1)


def _most_over_mean(counts: Counts) -> Tensor:
    load = _checked(counts)
    return _over_mean(load.max(), load)


def _over_mean(value: Tensor, load: Tensor) -> Tensor:
    mean = load.mean()
    return value / (mean + (mean == 0).astype("float64"))


def _checked(counts: Counts) -> Tensor:
    load = counts if isinstance(counts, Tensor) else paddle.to_tensor(counts, "float64")
    if load.ndim != 1 or load.shape[0] == 0:
        raise ValueError(f"counts must have shape [experts], got {list(load.shape)}")
    return load.astype("float64")


metrics: dict[str, Callable[[Counts], Tensor]] = {
    "coefficient-variation": _variation,
    "Lmax-over-Lmin": _most_over_least,
    "Lmax-over-Lmean": _most_over_mean,
}
"""Functions from each expert's count of slots to a float64 scalar.

`"coefficient-variation"` is the sample standard deviation over the mean, `"Lmax-over-Lmin"` is
`(max + 1) / (min + 1)`, and `"Lmax-over-Lmean"` the maximum over the mean. Without any load, the
first and the last are 0.
"""
