"""FastMoE's experts, one function of all rows and their counts, behind the dispatcher.

Their input and output may be nests of tensors. Each travels as one matrix.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.nests import flatten, map_structure, pack_sequence_as
from ..dispatch.dispatcher import Batch, Dispatcher
from ..experts.in_turn import weighted_sum
from ..ops.link import linked
from ..ops.precision import widened
from ..ops.sorting import SortedSlots

ExpertFunction = Callable[[Any, Tensor], Any]


def mix_nested(
    dispatcher: Dispatcher,
    num_local_experts: int,
    expert_fn: ExpertFunction,
    inp: Any,
    ids: Tensor,
    scores: Tensor,
) -> Any:
    """Return the sum of score * expert(token) over each token's choices."""
    with paddle.amp.auto_cast(False):  # These experts get the rows as they were given.
        arrived = dispatcher.finish(dispatcher.start(Batch(_joined(inp), ids, scores)))
    slots = SortedSlots(arrived.ids, num_local_experts)
    outputs = expert_fn(_split_like(inp, slots.from_tokens(arrived.x)), on_cpu(slots.counts))
    rows = _joined(outputs)
    rows = weighted_sum(slots, rows, widened(arrived.scores, rows))
    return _split_like(outputs, dispatcher.combine(rows, arrived))


def on_cpu(counts: list[int]) -> Tensor:
    """Return the counts as FastMoE's experts take them."""
    return paddle.to_tensor(counts, "int64", paddle.CPUPlace())


def _joined(nest: Any) -> Tensor:
    first, *others = leaves = flatten(nest)
    if not others:
        return first
    dtype = first.dtype
    if any(leaf.dtype != dtype for leaf in others):
        dtype = "float64" if any(leaf.element_size() == 8 for leaf in leaves) else "float32"
    if first.shape[0] == 0:  # Paddle 2.6 computes nothing without elements.
        return linked(paddle.empty([0, sum(leaf.shape[-1] for leaf in leaves)], dtype), leaves)
    return paddle.concat([leaf.astype(dtype) for leaf in leaves], -1)


def _split_like(nest: Any, matrix: Tensor) -> Any:
    leaves = flatten(nest)
    if len(leaves) == 1:
        return pack_sequence_as(nest, [matrix])
    if matrix.shape[0] == 0:
        return map_structure(
            lambda t: linked(paddle.empty([0, t.shape[-1]], t.dtype), [matrix]), nest
        )
    parts = matrix.split([leaf.shape[-1] for leaf in leaves], -1)
    return pack_sequence_as(nest, [p.astype(t.dtype) for p, t in zip(parts, leaves, strict=True)])
