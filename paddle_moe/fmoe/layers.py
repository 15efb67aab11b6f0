"""FastMoE's general layer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle.fleet import Group
from .._paddle.nests import flatten, map_structure
from .._paddle.tensors import beside
from ..adapters.experts import LocalExperts
from ..adapters.gates import BaseGate, spread_over
from ..checks import require_count, require_tensors
from ..dispatch.choice import dispatcher_for
from ..dispatch.dispatcher import DispatchingLayer
from ..dispatch.placement import Placement
from ..dispatch.token_split import split_among
from ..experts.bank import ExpertBank
from ..experts.in_turn import run_in_turn
from ..experts.initializer import built_in_turn
from ..ops.library import native
from ..ops.ranks import ranks_of
from ..ops.sorting import SortedSlots
from ..routing.capacity import CapacityGroup
from .gates import NaiveGate
from .general import ExpertFunction, mix_nested, on_cpu

__all__ = ["FMoE", "mark_module_parallel_comm"]

MakeExpert = Callable[[int], nn.Layer]


def mark_module_parallel_comm(module: nn.Layer, comm: str) -> None:
    """Tag the parameters with the group that `DistributedGroupedDataParallel` reduces them over."""
    for parameter in module.parameters():
        parameter.dp_comm = comm


class FMoE(DispatchingLayer):
    """A gate in front of any experts.

    Args:
        num_expert: The experts on each rank.
        d_model: The width of a token.
        world_size: The number of ranks that hold experts.
        mp_group: The old name of `slice_group`.
        slice_group: Ranks that hold the same input, and share its rows out.
        moe_group: The ranks that hold experts; by default all.
        top_k: How many experts each token gets.
        gate: Called as `gate(d_model, num_expert, world_size, top_k)` to build the gate.
        expert: Called as `expert(d_model)` to build each expert, or a list of such. Experts are
            called as `expert(rows, count)`. With None, a subclass sets `experts` to one layer that
            takes all the rows and counts.
        gate_hook: Called as `gate_hook(ids, scores, None)`.
        mask: `[tokens]`. With `mask_dict`, a token whose value m is not 0 goes to no expert, and
            `mask_dict[m]`, or zeros, stands for each of its experts' outputs.
        mask_dict: See `mask`.
        gate_bias: Whether a linear gate has a bias.
    """

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        world_size: int = 1,
        mp_group: Group | None = None,
        slice_group: Group | None = None,
        moe_group: Group | None = None,
        top_k: int = 2,
        gate: Callable[..., nn.Layer] = NaiveGate,
        expert: MakeExpert | Sequence[MakeExpert] | None = None,
        gate_hook: Callable[[Tensor, Tensor, None], object] | None = None,
        mask: Tensor | None = None,
        mask_dict: Mapping[int, Tensor] | None = None,
        gate_bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_expert = require_count("num_expert", num_expert, native.max_experts)
        self.world_size = require_count("world_size", world_size, native.max_experts)
        self.d_model, self.top_k = d_model, top_k
        self.gate_hook, self.mask, self.mask_dict = gate_hook, mask, mask_dict
        ranks = spread_over("moe_group", moe_group, world_size)
        self.token_split = split_among(
            ranks_of("slice_group", slice_group if mp_group is None else mp_group)
        )
        makers: list[Any] = list(expert) if isinstance(expert, Sequence) else [expert] * num_expert
        self.num_expert = len(makers)
        self.placement = Placement.in_order(self.num_expert * ranks.size, ranks)
        self._dispatcher = dispatcher_for(self.placement, d_hidden=None)

        if expert is not None:
            own = self.placement.local_experts
            experts = built_in_turn(lambda e: makers[own.index(e)](d_model), own)
            self.experts = LocalExperts(experts.values(), ranks)
        without_bias = {} if gate_bias else {"gate_bias": False}
        takes_bias = isinstance(gate, type) and issubclass(gate, NaiveGate)
        self.gate = gate(
            d_model, self.num_expert, world_size, top_k, **without_bias if takes_bias else {}
        )
        if isinstance(self.gate, BaseGate):
            self.gate.gate_context.capacity_group = CapacityGroup(ranks)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "experts" and isinstance(value, nn.Layer) and self.placement.is_spread:
            for parameter in value.parameters():  # Also a subclass's.
                parameter.no_sync = True

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        """Tag the experts' parameters with `expert_dp_comm`, and the gate's with "gate"."""
        mark_module_parallel_comm(self.experts, expert_dp_comm)
        mark_module_parallel_comm(self.gate, "gate")

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """As for any Layer, unless it is not known how a subclass's experts are split."""
        if self.placement.is_spread and not isinstance(self.experts, ExpertBank):
            raise ValueError(
                f"it is not known how a {type(self.experts).__name__} of experts is split among "
                "ranks: pass `expert`, or override sharded_state_dict"
            )
        return super().sharded_state_dict(structured_name_prefix)

    def expert_fn(self, inp: Any, fwd_expert_count: Tensor) -> Any:
        """Run this rank's experts on rows that are sorted by expert."""
        if not isinstance(self.experts, LocalExperts | nn.LayerList):
            return self.experts(inp, fwd_expert_count)
        return run_in_turn(list(self.experts), inp, fwd_expert_count.tolist(), _call_with_count)

    def forward(self, moe_inp: Any) -> Any:
        """Map `[tokens, d_model]`, or a nest of tensors with a row for each token, likewise."""
        leaves = flatten(moe_inp)
        for leaf in leaves:
            require_tensors(moe_inp=leaf)
            if leaf.ndim != 2 or leaf.shape[0] != leaves[0].shape[0]:
                shapes = [list(leaf.shape) for leaf in leaves]
                raise ValueError(f"moe_inp must hold [tokens, width] tensors, got shapes {shapes}")
        split, mask = self.token_split, self._mask_for(leaves[0])
        own_mask = None if mask is None else split.share(mask)
        outputs = self._forward_slice(map_structure(split.share, moe_inp), own_mask)
        return map_structure(lambda y: split.restore(y, leaves[0]), outputs)

    def _mix(self, inp: Any, ids: Tensor, scores: Tensor) -> Any:
        return mix_nested(self._dispatcher, self.num_expert, self.expert_fn, inp, ids, scores)

    def _forward_slice(self, inp: Any, mask: Tensor | None) -> Any:
        if mask is not None and mask.shape[0] == 0:
            mask = None
        if mask is not None:  # Zero times a NaN in a masked token would reach the gate's gradient.
            inp = map_structure(lambda x: paddle.where(mask == 0, x, paddle.zeros_like(x)), inp)
        with self._telling_gate(mask):
            ids, scores = self.gate(inp)
        if self.gate_hook is not None:
            self.gate_hook(ids, scores, None)
        shape = [flatten(inp)[0].shape[0], self.top_k]
        ids, scores = (t if t.shape == shape else t.reshape(shape) for t in (ids, scores))
        if mask is None:
            return self._mix(inp, ids, scores)
        ids = paddle.where(mask == 0, ids, paddle.full_like(ids, -1))
        return map_structure(lambda y: self._filled(y, mask, scores), self._mix(inp, ids, scores))

    def _mask_for(self, tokens: Tensor) -> Tensor | None:
        if self.mask is None or self.mask_dict is None:
            return None
        values = np.asarray(self.mask).reshape(-1, 1).astype("int64")
        if len(values) != tokens.shape[0]:
            raise ValueError(f"mask has {len(values)} values, for {tokens.shape[0]} tokens")
        return paddle.to_tensor(values, place=tokens.place)

    @contextlib.contextmanager
    def _telling_gate(self, mask: Tensor | None) -> Iterator[None]:
        if mask is None or not isinstance(self.gate, BaseGate):
            yield
            return
        self.gate.gate_context.routed = mask.flatten() == 0
        try:
            yield
        finally:
            self.gate.gate_context.routed = None

    def _filled(self, y: Tensor, mask: Tensor, scores: Tensor) -> Tensor:
        total = scores.sum(-1, keepdim=True)
        for value, filling in (self.mask_dict or {}).items():
            if value != 0:
                weight = total * (mask == value).astype(total.dtype)
                y = y + (weight * beside(y, filling).astype(total.dtype)).astype(y.dtype)
        return y


def _fmoe_general_global_forward(
    inp: Any,
    gate: Tensor,
    expert_fn: ExpertFunction,
    num_expert: int,
    world_size: int,
    **kwargs: Any,
) -> Any:
    """Send each slot's row through `expert_fn(rows, counts)` on its expert's rank, and back.

    Args:
        inp: `[tokens, width]`, or a nest of such.
        gate: Ids, `[tokens]` or `[tokens, k]`.
        expert_fn: Takes rows sorted by expert, and their `[num_expert]` counts on the CPU.
        num_expert: The experts on each rank.
        world_size: The number of ranks.
        kwargs: `moe_group`, if those are not all the ranks.

    Returns:
        `[tokens * k, width]`, unweighted, with zeros for dropped slots.
    """
    require_tensors(gate=gate)
    ranks = spread_over("moe_group", kwargs.get("moe_group"), world_size)
    ids = gate.unsqueeze(-1) if gate.ndim == 1 else gate
    # Each slot travels as a token of its own.
    slots = SortedSlots(paddle.zeros(ids.shape, "int32"), 1, on_cpu([math.prod(ids.shape)]))
    rows, ids = map_structure(slots.from_tokens, inp), ids.reshape([-1, 1])
    dispatcher = dispatcher_for(Placement.in_order(num_expert * ranks.size, ranks), d_hidden=None)
    return mix_nested(dispatcher, num_expert, expert_fn, rows, ids, paddle.ones(ids.shape))


def _call_with_count(expert: nn.Layer, rows: Any) -> Any:
    return expert(rows, on_cpu([flatten(rows)[0].shape[0]]))
