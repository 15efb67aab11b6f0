"""Paddle's MoE layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from paddle import Tensor, nn
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.utils import recompute

from ..adapters.experts import LocalExperts
from ..capacity import Senders
from ..checks import require_choice, require_tensors
from ..compat import IS_PADDLE_3
from ..ops.ranks import Ranks, ranks_of
from ..ops.transport import gather_objects
from ..tensor_split import TensorSplit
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
        self.experts = LocalExperts(experts, ranks)
        self.num_expert = len(self.experts)
        if recompute_interval > 0:
            self.experts._wrap = _recomputed

        self.gate = (
            gate if isinstance(gate, BaseGate) else self._new_gate({} if gate is None else gate)
        )
        if self.gate.tot_expert != self.experts.num_experts:
            raise ValueError(
                f"gate chooses among {self.gate.tot_expert} experts, but moe_group's "
                f"{ranks.size} rank(s) hold {self.experts.num_experts}"
            )
        self.top_k = self.gate.top_k
        self._split = None
        self.gate._context.senders = Senders.all_of(ranks)
        if tensor_ranks.size > 1 and set(tensor_ranks.members) <= set(ranks.members):
            self._split = TensorSplit(tensor_ranks, sequence_parallel=False)
            self.gate._context.senders = _one_of_each_batch(ranks, tensor_ranks)

    def forward(self, inp: Tensor) -> Tensor:
        """Map `[batch, length, d_model]` to the same shape."""
        require_tensors(inp=inp)
        if inp.ndim != 3:
            raise ValueError(f"inp must have shape [batch, length, d_model], got {list(inp.shape)}")
        x = inp.flatten(0, 1)
        scores, ids = self.gate(x)
        if (split := self._split) is None:
            return self.experts(x, ids, scores).reshape(inp.shape)
        return split.output(self.experts(*map(split.share, (x, ids, scores))), inp)

    def _new_gate(self, config: dict[str, Any]) -> BaseGate:
        if not isinstance(config, dict):
            raise TypeError(f"gate must be a dict or one of this package's gates, got {config!r}")
        kind = require_choice("gate['type']", config.get("type", "gshard") or "naive", _GATES)
        top_k = config.get("top_k", 1 if kind == "switch" else 2)
        return _GATES[kind](self.d_model, self.num_expert, self.world_size, top_k)


def _one_of_each_batch(ranks: Ranks, tensor_ranks: Ranks) -> Senders:
    batches = gather_objects(tensor_ranks.members[0], ranks)
    return Senders.of_batches(ranks.id, batches, tensor_ranks.members[0])


def _recomputed(expert: nn.Layer) -> Callable[[Tensor], Tensor]:
    return functools.partial(_recompute, expert)


def _recompute(expert: nn.Layer, rows: Tensor) -> Tensor:
    if rows.stop_gradient:  # The expert's own gradients would then be lost.
        return expert(rows)
    can_rewind = IS_PADDLE_3 or rows.place.is_gpu_place()
    return recompute(expert, rows, preserve_rng_state=can_rewind)
