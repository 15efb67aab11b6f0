"""Experts that are ordinary Layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group
from paddle.utils import flatten, map_structure, pack_sequence_as

from .checks import require_tensors
from .dispatch import ExpertBank
from .ops.precision import autocast, widened
from .ops.sorting import SortedSlots


class ExpertList(ExpertBank):
    """Your own experts, alike or different, called like `Experts`. Dygraph only.

    Each maps `[rows, d_model]` to `[rows, width]`. One that gets no token is called on a row of
    zeros, whose result is not used, so that it has zero gradients on every version of Paddle.

    Args:
        make_expert: Builds the expert with a given id. It is called for this rank's only.
        num_experts: Of all ranks together.
        ep_group: The ranks that the experts are spread over.

    `experts[i]` is expert i, and its parameters are named after i under every layout.
    """

    def __init__(
        self,
        make_expert: Callable[[int], nn.Layer],
        num_experts: int,
        *,
        ep_group: Group | None = None,
    ) -> None:
        super().__init__(num_experts, ep_group)
        if isinstance(make_expert, nn.Layer) or not callable(make_expert):
            raise TypeError(f"make_expert must be a function of an id, got {make_expert!r}")
        for expert_id in seeded_in_turn(self.local_experts):
            expert = make_expert(expert_id)
            if not isinstance(expert, nn.Layer):
                raise TypeError(f"make_expert must return a paddle.nn.Layer, got {expert!r}")
            self.add_sublayer(str(expert_id), expert)
        self._keep_apart()

    def __getitem__(self, expert_id: int) -> nn.Layer:
        """Return one of this rank's experts."""
        if expert_id not in self.local_experts:
            raise IndexError(f"this rank holds experts {self.local_experts}, not {expert_id!r}")
        return self._sub_layers[str(expert_id)]

    def _run_local(self, x: Tensor, ids: Tensor, scores: Tensor, counts: Tensor | None) -> Tensor:
        return mix(list(self._sub_layers.values()), x, ids, scores, counts)


def mix(
    experts: Sequence[Callable[[Tensor], Tensor]],
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    counts: Tensor | None,
) -> Tensor:
    """Return the sum of `score * experts[id](token)` over each token's choices."""
    require_tensors(x=x, ids=ids, scores=scores)
    if x.shape[:-1] != ids.shape[:-1] or scores.shape != ids.shape:
        raise ValueError(
            f"ids and scores must have shape [..., k] for x of shape {list(x.shape)}, "
            f"got {list(ids.shape)} and {list(scores.shape)}"
        )
    slots = SortedSlots(ids, len(experts), counts, pads=True)
    return weighted_sum(slots, run_in_turn(experts, slots, *autocast([x])), widened(scores, x))


def run_in_turn(experts: Sequence[Callable[[Any], Any]], slots: SortedSlots, x: Any) -> Any:
    """Return the experts' outputs for padded rows. Inputs and outputs may be nested tensors."""
    in_row_order = sorted(range(len(experts)), key=lambda expert: slots.counts[expert] == 0)
    sizes = [max(1, slots.counts[expert]) for expert in in_row_order]
    runs = [slots.from_tokens(leaf).split(sizes) for leaf in flatten(x)]
    outputs = []
    for expert, size, *rows in zip(in_row_order, sizes, *runs, strict=True):
        outputs.append(experts[expert](pack_sequence_as(x, rows)))
        for leaf in flatten(outputs[-1]):
            if not isinstance(leaf, Tensor) or leaf.shape[:-1] != [size]:
                got = f"shape {leaf.shape}" if isinstance(leaf, Tensor) else type(leaf).__name__
                raise ValueError(f"an expert must return [rows = {size}, width], got {got}")
    return map_structure(lambda *parts: paddle.concat(autocast(list(parts))), *outputs)


def weighted_sum(slots: SortedSlots, rows: Tensor, scores: Tensor) -> Tensor:
    """Add up each token's rows, weighted by its scores."""
    if rows.shape[0] > 0:  # Paddle 2.6 computes nothing without elements.
        weights = slots.from_slots(scores)
        rows = (rows.astype(weights.dtype) * weights).astype(rows.dtype)
    return slots.to_tokens(rows)


def seeded_in_turn(expert_ids: Iterable[int]) -> Iterable[int]:
    """Yield each id with Paddle's generators seeded by it, and leave them as on any other rank."""
    seed = paddle.base.core.default_cpu_generator().random() >> 2
    for expert_id in expert_ids:
        paddle.seed(seed + 1 + expert_id)
        yield expert_id
    paddle.seed(seed)
