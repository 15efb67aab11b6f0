"""Dropping the slots that exceed an expert's capacity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

import paddle
from paddle import Tensor

from .._paddle.modes import in_backward, same_in_every_mode
from ..ops import limit_by_capacity, number_count, prune_gate_by_capacity
from ..ops.collectives import join_shares, shake_hands
from ..ops.ranks import Ranks
from ..ops.router import Routing


class CapacityGroup:
    """The ranks whose tokens share each expert's capacity.

    Args:
        ranks: The group.
        batches: A number for each member's tokens; lower ones come first. By default all differ.

    Attributes:
        distinct: Of each set of members that route the same tokens, the first.
        own: The place among those of this rank's tokens.
    """

    def __init__(self, ranks: Ranks, batches: Sequence[int] | None = None) -> None:
        batches = range(ranks.size) if batches is None else batches
        in_order = sorted(set(batches))
        self.ranks = ranks
        self.distinct = [batches.index(batch) for batch in in_order]
        self.own = in_order.index(batches[ranks.rank])


def prune(
    ids: Tensor, num_experts: int, capacity_for: Callable[[Tensor], Tensor], group: CapacityGroup
) -> Tensor:
    """Set the ids past their expert's capacity to -1. Low ranks and early tokens come first.

    `capacity_for` maps the number of slots of the whole group to the capacity of each expert.
    """
    ranks, requests = group.ranks, number_count(ids, num_experts).reshape([1, num_experts])
    if ranks.size > 1:
        if paddle.in_dynamic_mode():
            shake_hands("the count of each expert's slots", ranks.id, requests)
        requests = join_shares(requests, paddle.empty([ranks.size, 1], "int32"), ranks.id)
        if len(group.distinct) < ranks.size:
            requests = paddle.stack([requests[rank] for rank in group.distinct])
    capacity = capacity_for(requests.sum()).reshape([1]).expand([num_experts])
    granted = limit_by_capacity(requests, capacity, len(group.distinct))
    return prune_gate_by_capacity(ids, granted[group.own], num_experts, 1)


class CapacityLimit:
    """Gives each expert `factor` times its even share of a group's slots."""

    def __init__(self, factor: float, num_experts: int, group: CapacityGroup) -> None:
        self._share = exact(min(factor, num_experts)) / num_experts
        self._num_experts, self._group = num_experts, group

    @same_in_every_mode
    def apply(self, routing: Routing, dropped: Tensor | None) -> Routing:
        """Drop the slots beyond it, and add their number to `dropped`."""
        ids, scores, aux_loss = routing
        num_experts = self._num_experts
        kept = prune(ids, num_experts, lambda slots: ceil_of(self._share, slots), self._group)
        if dropped is not None and not in_backward():
            lost = (number_count(ids, num_experts) - number_count(kept, num_experts)).sum()
            paddle.assign(dropped + lost.astype("float64"), dropped)
        return Routing(kept, scores, aux_loss)


def exact(factor: float) -> Fraction:
    """Return the fraction that was meant: in floats, 1.1 * 10 would round up to 12."""
    return Fraction(factor).limit_denominator(10_000)


def ceil_of(share: Fraction, count: Tensor) -> Tensor:
    """Return `share * count`, rounded up."""
    # Paddle would take plain numbers through float32.
    numerator, denominator = (paddle.full([], n, "int64") for n in share.as_integer_ratio())
    return (count * numerator + denominator - paddle.ones_like(count)) // denominator
