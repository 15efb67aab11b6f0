"""What takes a stock MoE block's place."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.nn import functional

from .._paddle.fleet import Group
from ..dispatch.choice import dispatcher_for
from ..dispatch.dispatcher import LOCAL, Batch, DispatchingLayer
from ..dispatch.placement import Placement
from ..ops.experts import run_experts
from ..ops.fp8 import copies_for
from ..ops.ranks import ranks_of
from .expert_weights import arguments_of, held_ids, is_gpt_oss, is_stacked, require_fusable
from .gate import Gate
from .spreading import keep_only, mark_as_spread
from .stock import StockRouting

_KEPT = ("experts", "shared_experts", "shared_expert", "shared_expert_gate", "moe_statics")


class FusedBlock(DispatchingLayer):
    """Runs our kernels on a stock block's own parameters, so its state dict is that block's.

    Building one leaves the stock block as it was.

    Attributes:
        num_experts: On all ranks together.
        is_whole: Whether this rank holds them all.
    """

    def __init__(
        self, stock: nn.Layer, routing: StockRouting, precision: str | None = None
    ) -> None:
        super().__init__()
        self._d_hidden = require_fusable(stock.experts)
        self._gate_name, gate = routing.gate_name, Gate(stock, routing)
        self.fp8_copies = copies_for(precision, gate.d_model, self._d_hidden)
        self.training = gate.training = stock.training
        for name, child in stock.named_children():
            if name in (routing.gate_name, *_KEPT):
                self.add_sublayer(name, gate if name == routing.gate_name else child)
        if unknown := stock.state_dict().keys() ^ self.state_dict().keys():
            raise ValueError(f"it is not known what these tensors do: {', '.join(sorted(unknown))}")

        self.num_experts = gate.num_experts
        self.is_whole = len(held_ids(self.experts)) == self.num_experts
        self._dispatcher = LOCAL
        self._ep_group_id: int | None = None
        if not self.is_whole:
            self._exchange_within(stock.moe_group)
        self._awaits_trainer = not self.is_whole

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        """Map `[..., d_model]` to the same shape."""
        if self._awaits_trainer and self.training and paddle.is_grad_enabled():
            raise RuntimeError(
                "experts that are spread over ranks train only under PaddleFormers' Trainer, after "
                "the line `paddle_moe.paddleformers.attach(trainer)`"
            )
        dispatcher, experts = self._dispatcher, arguments_of(self.experts, self.fp8_copies)
        ids, scores, _ = getattr(self, self._gate_name)(x)
        batch = Batch(x, ids, scores, in_fp8=experts.fp8 is not None)
        started = dispatcher.start(batch, (*experts.up, *experts.down))
        shared = self._shared_outputs(x)
        arrived = dispatcher.finish(started)
        rows = run_experts(arrived.x, arrived.ids, arrived.scores, experts, arrived.arrival)
        y = sum(shared, dispatcher.combine(rows, arrived).astype(x.dtype))
        # Only GPT-OSS's decoder layer wants a pair, and it drops the second.
        return (y, None) if is_gpt_oss(self.experts) else y

    def spread(self, ep_group: Group, replicas: Group) -> None:
        """Called by `attach`, to train this rank's share of the experts from here on."""
        if self.is_whole:
            keep_only(self.experts, self._exchange_within(ep_group).local_experts)
        mark_as_spread(self.experts, replicas)
        self.is_whole = self._awaits_trainer = False

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """As the stock block's, and it says which part of a stack of experts this rank holds."""
        state = super().sharded_state_dict(structured_name_prefix)
        if not self.is_whole and is_stacked(self.experts):
            group = dist.get_group(self._ep_group_id)
            for key, weight in state.items():
                if key.startswith(f"{structured_name_prefix}experts."):
                    state[key] = dist.shard_weight(key, weight.local_tensor, 0, group)
        return state

    def _exchange_within(self, ep_group: Group) -> Placement:
        placement = Placement.in_order(self.num_experts, ranks_of("ep_group", ep_group))
        self._dispatcher = dispatcher_for(placement, self._d_hidden)
        self._ep_group_id = ep_group.id
        return placement

    def _shared_outputs(self, x: Tensor) -> list[Tensor]:
        outputs = [self.shared_experts(x)] if hasattr(self, "shared_experts") else []
        if hasattr(self, "shared_expert"):
            outputs.append(functional.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x))
        return outputs
