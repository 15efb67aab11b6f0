"""Clipping by the norm that one process would find."""

from __future__ import annotations

from collections.abc import Callable

import paddle
from paddle import Tensor

from .._paddle.optimizers import ClipGradBase, Gradients
from .._paddle.tensors import dtype_name, squared_norm
from ..ops.collectives import sum_over_ranks
from ..ops.ranks import Ranks
from .gradients import counted_parts


class GlobalNormClip(ClipGradBase):
    """Sums the squares over `ranks`, of the gradients that `counts_here` picks on each."""

    def __init__(
        self, clip_norm: float, ranks: Ranks, counts_here: Callable[[Tensor], bool]
    ) -> None:
        super().__init__()
        self.clip_norm = clip_norm
        self._ranks = ranks
        self._counts_here = counts_here

    def __call__(self, gradients: Gradients) -> Gradients:
        """Scale the gradients. Every rank takes part, even one that has none."""
        counted = [(p, g) for p, g in gradients if _is_clipped(p, g) and self._counts_here(p)]
        norm = global_norm(counted, self._ranks)
        limit = paddle.to_tensor([self.clip_norm], "float64")
        factor = limit / paddle.maximum(norm, limit)
        return [(p, scaled(g, factor) if _is_clipped(p, g) else g) for p, g in gradients]


def global_norm(gradients: Gradients, ranks: Ranks) -> Tensor:
    """Return the 2-norm of all the ranks' gradients together, as one float64 element."""
    grads = [part for parameter, grad in gradients for part in counted_parts(parameter, grad)]
    squares = [squared_norm(grad if _is_wide(grad) else grad.astype("float32")) for grad in grads]
    parts = [square.astype("float64").reshape([1]) for square in squares]
    own = paddle.concat([paddle.zeros([1], "float64"), *parts])
    return sum_over_ranks(own.sum(keepdim=True), ranks.id).sqrt()


def _is_wide(grad: Tensor) -> bool:
    return dtype_name(grad) in ("float32", "float64")


def _is_clipped(parameter: Tensor, grad: Tensor | None) -> bool:
    return grad is not None and getattr(parameter, "need_clip", True)


def scaled(grad: Tensor, factor: Tensor) -> Tensor:
    """Return the gradient times the factor; in dygraph, in place."""
    factor = factor.astype(grad.dtype).reshape([])
    return grad.multiply_(factor) if paddle.in_dynamic_mode() else grad * factor
