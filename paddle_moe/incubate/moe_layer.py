"""Paddle's MoE layer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute

from .._paddle.fleet import Group
from .._paddle.modes import IS_PADDLE_3
from ..adapters.experts import LocalExperts
from ..checks import require_choice, require_tensors
from ..dispatch.token_split import split_among
from ..experts.in_turn import call_plainly
from ..ops.collectives import gather_objects
from ..ops.ranks import ALONE, ranks_of
from ..routing.capacity import CapacityGroup
from .gate import BaseGate, GShardGate, NaiveGate, SwitchGate

_GATES = {"naive": NaiveGate, "gshard": GShardGate, "switch": SwitchGate}


class MoELayer(nn.Layer):
    """A gate in front of this rank's experts and its peers'.

    Args:
        d_model: The width of a token.
        experts: This rank's, each of which maps `[rows, d_model]` to the same shape.
        gate: A gate, or `{"type": "naive" | "gshard" | "switch", "top_k": 2}`; by default GShard.
        moe_group: The ranks that hold experts; None means this one alone.
        mp_group: Ranks that hold the same input. If they are all in `moe_group`, they share it out.
        recompute_interval: Above 0, the experts' activations are recomputed in the backward pass.
        recompute_ctx: Not used.
    """

    def __init__(
        self,
        d_model: int,
        experts: Iterable[nn.Layer],
        gate: BaseGate | dict[str, Any] | None = None,
        moe_group: Group | None = None,
        mp_group: Group | None = None,
        recompute_interval: int = 0,
        recompute_ctx: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        ranks, tensor_ranks = ranks_of("moe_group", moe_group), ranks_of("mp_group", mp_group)
        self.d_model, self.world_size = d_model, ranks.size
        self.experts = LocalExperts(
            experts, ranks, _recompute if recompute_interval > 0 else call_plainly
        )
        self.num_expert = len(self.experts)

        self.gate = (
            gate if isinstance(gate, BaseGate) else self._new_gate({} if gate is None else gate)
        )
        if self.gate.tot_expert != self.experts.num_experts:
            raise ValueError(
                f"gate chooses among {self.gate.tot_expert} experts, but moe_group's "
                f"{ranks.size} rank(s) hold {self.experts.num_experts}"
            )
        self.top_k = self.gate.top_k
        shares_tokens = tensor_ranks.size > 1 and set(tensor_ranks.members) <= set(ranks.members)
        self._split = split_among(tensor_ranks if shares_tokens else ALONE)
        batches = gather_objects(tensor_ranks.members[0], ranks) if shares_tokens else None
        self.gate.gate_context.capacity_group = CapacityGroup(ranks, batches)

    def forward(self, inp: Tensor) -> Tensor:
        """Map `[batch, length, d_model]` to the same shape."""
        require_tensors(inp=inp)
        if inp.ndim != 3:
            raise ValueError(f"inp must have shape [batch, length, d_model], got {list(inp.shape)}")
        x = inp.flatten(0, 1)
        scores, ids = self.gate(x)
        y = self.experts(*map(self._split.share, (x, ids, scores)))
        return self._split.restore(y, x).reshape(inp.shape)

    def _new_gate(self, config: dict[str, Any]) -> BaseGate:
        if not isinstance(config, dict):
            raise TypeError(f"gate must be a dict or one of this package's gates, got {config!r}")
        kind = require_choice("gate['type']", config.get("type", "gshard") or "naive", _GATES)
        top_k = config.get("top_k", 1 if kind == "switch" else 2)
        return _GATES[kind](self.d_model, self.num_expert, self.world_size, top_k)


def _recompute(expert: nn.Layer, rows: Tensor) -> Tensor:
    if rows.stop_gradient:  # The expert's own gradients would then be lost.
        return expert(rows)
    can_rewind = IS_PADDLE_3 or rows.place.is_gpu_place()
    return recompute(expert, rows, preserve_rng_state=can_rewind)
