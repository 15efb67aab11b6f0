"""FastMoE's feed-forward layer for transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor, nn
from paddle.nn import functional

from .._paddle.fleet import Group
from .._paddle.layers import is_approximate
from ..checks import require_tensors
from ..dispatch.dispatcher import LOCAL, Batch
from ..experts import Experts
from ..experts.in_turn import weighted_sum
from ..ops.precision import widened
from ..ops.sorting import SortedSlots, grouped_linear
from .layers import FMoE

Activation = Callable[[Tensor], Tensor]

_FUSED = {
    **dict.fromkeys((nn.GELU, functional.gelu), "gelu"),
    **dict.fromkeys((nn.ReLU, functional.relu), "relu"),
    **dict.fromkeys((nn.Silu, nn.Swish, functional.silu, functional.swish), "silu"),
}


class FMoETransformerMLP(FMoE):
    """Experts of two biased linear layers around `activation`, for any `[..., d_model]`.

    GELU (the default), ReLU and SiLU, as Layers or functions, are fused into the products.

    Args:
        num_expert: The experts on each rank.
        d_model: The width of a token.
        d_hidden: The width of an expert.
        activation: Any callable.
        expert_dp_comm: The tag of the experts' parameters; see `DistributedGroupedDataParallel`.
        expert_rank: Not used.
        kwargs: See `FMoE`.

    Attributes:
        experts: A `paddle_moe.Experts`.
    """

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        d_hidden: int = 4096,
        activation: Activation = functional.gelu,
        expert_dp_comm: str = "none",
        expert_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        if not callable(activation):
            raise TypeError(f"activation must be callable, got {activation!r}")
        super().__init__(num_expert, d_model, **kwargs)
        sizes = d_model, d_hidden, num_expert * self.world_size
        group = self.placement.ranks.group
        if name := _fused_name(activation):
            self.experts = Experts(*sizes, name, bias=True, ep_group=group)
        else:
            self.experts = _UnfusedExperts(sizes, activation, group)
        self._dispatcher = LOCAL  # These experts have their own.
        self.mark_parallel_comm(expert_dp_comm)

    def forward(self, inp: Tensor) -> Tensor:
        """Map `[..., d_model]` to the same shape."""
        require_tensors(inp=inp)
        if inp.ndim == 2:
            return super().forward(inp)
        return super().forward(inp.reshape([-1, inp.shape[-1]])).reshape(inp.shape)

    def _mix(self, inp: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return self.experts(inp, ids, scores)


class _UnfusedExperts(Experts):
    """The same parameters, with any activation between two grouped products."""

    def __init__(
        self, sizes: tuple[int, int, int], activation: Activation, group: Group | None
    ) -> None:
        super().__init__(*sizes, "relu", bias=True, ep_group=group)
        self._function = activation

    def compute(self, batch: Batch) -> Tensor:
        x, ids, scores, *_ = batch
        slots = SortedSlots(ids, self.placement.local_room)
        rows = grouped_linear(slots.from_tokens(x), self.up_weight, self.up_bias, slots.counts)
        if rows.shape[0] > 0:
            rows = self._function(rows)
        rows = grouped_linear(rows, self.down_weight, self.down_bias, slots.counts)
        return weighted_sum(slots, rows, widened(scores, x))


def _fused_name(activation: Activation) -> str | None:
    if is_approximate(activation):
        return None
    kind = type(activation) if isinstance(activation, nn.Layer) else activation
    return next((name for fused, name in _FUSED.items() if fused is kind), None)
