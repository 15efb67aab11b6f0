"""Dropping the slots that exceed an expert's capacity, without waiting for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import paddle
from paddle import Tensor

from .compat import in_backward, same_in_every_mode
from .ops import limit_by_capacity, number_count, prune_gate_by_capacity, transport
from .ops.fused import Routing
from .ops.ranks import Ranks


class Senders(NamedTuple):
    """The ranks of a group whose tokens share the capacity, in order of precedence.

    Attributes:
        group_id: The group's id.
        group_size: Its number of ranks.
        distinct: The first of each set of ranks that route the same tokens.
        own: The place among those of this rank's tokens.
    """

    group_id: int
    group_size: int
    distinct: tuple[int, ...]
    own: int

    @classmethod
    def all_of(cls, ranks: Ranks) -> Senders:
        """Return the senders where each rank has tokens of its own."""
        return cls.of_batches(ranks.id, range(ranks.size), ranks.rank)

    @classmethod
    def of_batches(cls, group_id: int, batches: Sequence[int], own_batch: int) -> Senders:
        """Return the senders, given a number for the tokens of each of the group's ranks."""
        distinct = sorted(set(batches))
        firsts = tuple(map(batches.index, distinct))
        return cls(group_id, len(batches), firsts, distinct.index(own_batch))


def prune(
    ids: Tensor, num_experts: int, capacity_for: Callable[[Tensor], Tensor], senders: Senders
) -> Tensor:
    """Set the ids past their expert's capacity to -1. Low ranks and early tokens come first.

    `capacity_for` maps the number of slots of all senders to the capacity of each expert.
    """
    requests = number_count(ids, num_experts).reshape([1, num_experts])
    if senders.group_size > 1:
        like = paddle.empty([senders.group_size, 1], "int32")
        requests = transport.join_shares(requests, like, senders.group_id)
        if len(senders.distinct) < senders.group_size:
            requests = paddle.stack([requests[rank] for rank in senders.distinct])
    capacity = capacity_for(requests.sum()).reshape([1]).expand([num_experts])
    granted = limit_by_capacity(requests, capacity, len(senders.distinct))
    return prune_gate_by_capacity(ids, granted[senders.own], num_experts, 1)


@same_in_every_mode
def prune_by_factor(
    ids: Tensor,
    scores: Tensor,
    aux_loss: Tensor,
    dropped: Tensor | None,
    num_experts: int,
    factor: float,
    *senders: int | tuple[int, ...],
) -> Routing:
    """Give each expert `factor` times its even share of the slots, and add to `dropped`."""
    share = exact(min(factor, num_experts)) / num_experts
    kept = prune(ids, num_experts, lambda slots: ceil_of(share, slots), Senders._make(senders))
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
