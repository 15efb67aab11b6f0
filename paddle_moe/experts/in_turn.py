"""Running Layers as experts, one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle.nests import flatten, map_structure, pack_sequence_as
from ..checks import require_tensors
from ..dispatch.dispatcher import Batch
from ..ops.link import linked
from ..ops.precision import as_computed, widened
from ..ops.sorting import SortedSlots

# Runs an expert on its rows. Those, and the result, may be nested tensors.
CallExpert = Callable[[nn.Layer, Any], Any]


def call_plainly(expert: nn.Layer, rows: Any) -> Any:
    """The usual way."""
    return expert(rows)


def mix(experts: Sequence[nn.Layer], batch: Batch, call: CallExpert = call_plainly) -> Tensor:
    """Return the sum of `score * experts[id](token)` over each token's choices."""
    x, ids, scores, *_ = batch
    require_tensors(x=x, ids=ids, scores=scores)
    if x.shape[:-1] != ids.shape[:-1] or scores.shape != ids.shape:
        raise ValueError(
            f"ids and scores must have shape [..., k] for x of shape {list(x.shape)}, "
            f"got {list(ids.shape)} and {list(scores.shape)}"
        )
    slots = SortedSlots(ids, len(experts))
    rows = run_in_turn(experts, slots.from_tokens(as_computed(x)), slots.counts, call)
    return weighted_sum(slots, rows, widened(scores, x))


def run_in_turn(experts: Sequence[nn.Layer], rows: Any, counts: list[int], call: CallExpert) -> Any:
    """Give each expert its run of the rows, and join their outputs."""
    busy = [(expert, count) for expert, count in zip(experts, counts, strict=True) if count]
    idle = [
        p for e, count in zip(experts, counts, strict=True) if not count for p in e.parameters()
    ]
    if not busy:
        outputs = _output_of_no_rows(experts[0], rows, call)
        return map_structure(lambda leaf: linked(leaf, [*flatten(rows), *idle]), outputs)
    runs = [leaf.split([count for _, count in busy]) for leaf in flatten(rows)]
    each = [
        _checked(call(expert, pack_sequence_as(rows, own)), count)
        for (expert, count), *own in zip(busy, *runs, strict=True)
    ]
    return map_structure(
        lambda *parts: linked(paddle.concat([*map(as_computed, parts)]), idle), *each
    )


def weighted_sum(slots: SortedSlots, rows: Tensor, scores: Tensor) -> Tensor:
    """Add up each token's rows, weighted by its scores."""
    if rows.shape[0] == 0:  # Paddle 2.6 computes nothing without elements.
        return slots.to_tokens(linked(rows, [scores]))
    weights = slots.from_slots(scores)
    return slots.to_tokens((rows.astype(weights.dtype) * weights).astype(rows.dtype))


def _checked(output: Any, count: int) -> Any:
    for leaf in flatten(output):
        if not isinstance(leaf, Tensor) or leaf.shape[:-1] != [count]:
            got = f"shape {leaf.shape}" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ValueError(f"an expert must return [rows = {count}, width], got {got}")
    return output


def _output_of_no_rows(expert: nn.Layer, rows: Any, call: CallExpert) -> Any:
    """Learn its width from a row of zeros, which reaches no gradient and no running statistic."""
    training = [layer for layer in expert.sublayers(include_self=True) if layer.training]
    zeros = map_structure(lambda leaf: paddle.zeros([1, leaf.shape[-1]], leaf.dtype), rows)
    try:
        for layer in training:
            layer.training = False
        with paddle.no_grad():
            output = map_structure(as_computed, _checked(call(expert, zeros), 1))
    finally:
        for layer in training:
            layer.training = True
    return map_structure(lambda leaf: paddle.empty([0, leaf.shape[-1]], leaf.dtype), output)
