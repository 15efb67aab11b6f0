"""Clipping by the norm that one process would find."""

from __future__ import annotations

from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.nn.clip import ClipGradBase, _squared_l2_norm

from ..compat import dtype_name
from ..ops import transport
from ..ops.ranks import Ranks

Gradients = list[tuple[Tensor, Tensor]]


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
        squares = [
            _squared_l2_norm(grad if _is_wide(grad) else grad.astype("float32")).astype("float64")
            for parameter, grad in gradients
            if _is_clipped(parameter, grad) and self._counts_here(parameter)
        ]
        own = paddle.concat([paddle.zeros([1], "float64"), *(s.reshape([1]) for s in squares)])
        norm = transport.sum_over_ranks(own.sum(keepdim=True), self._ranks.id).sqrt()
        limit = paddle.to_tensor([self.clip_norm], "float64")
        factor = limit / paddle.maximum(norm, limit)
        return [(p, _scaled(g, factor) if _is_clipped(p, g) else g) for p, g in gradients]


def _is_wide(grad: Tensor) -> bool:
    return dtype_name(grad) in ("float32", "float64")


def _is_clipped(parameter: Tensor, grad: Tensor | None) -> bool:
    return grad is not None and getattr(parameter, "need_clip", True)


def _scaled(grad: Tensor, factor: Tensor) -> Tensor:
    factor = factor.astype(grad.dtype).reshape([])
    return grad.multiply_(factor) if paddle.in_dynamic_mode() else grad * factor
