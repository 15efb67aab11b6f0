"""Collectives on many tensors, with the small ones joined so that they share a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._paddle.tensors import dtype_name
from ..ops.ranks import Ranks, within_reach

BUCKET_BYTES = 32 * 2**20


class Route(NamedTuple):
    """The ranks that hold copies of a tensor, and the global rank of its owner, if it has one."""

    ranks: Ranks
    owner: int | None = None


# Every rank must list those that it has in one order, common to all, lest groups wait in a circle.
Routed = Iterable[tuple[Tensor, Route]]


def sum_in_buckets(tensors: Routed) -> None:
    """Sum each over its ranks, in place. If it has an owner, only that is sure to get the sum."""

    def add_up(bucket: Tensor, route: Route) -> None:
        if route.owner is None:
            dist.all_reduce(bucket, group=route.ranks.group)
        else:
            dist.reduce(bucket, route.owner, group=route.ranks.group)

    _in_buckets(add_up, tensors)


def broadcast_in_buckets(tensors: Routed) -> None:
    """Give each the values that its owner has, in place."""

    def broadcast(bucket: Tensor, route: Route) -> None:
        dist.broadcast(bucket, route.owner, route.ranks.group)

    _in_buckets(broadcast, tensors)


@paddle.no_grad()
def _in_buckets(collective: Callable[[Tensor, Route], None], tensors: Routed) -> None:
    for route, listed in _fill(tensors):
        with within_reach(route.ranks, *listed) as members:
            if len(members) == 1:
                collective(members[0], route)
                continue
            bucket = paddle.concat([member.reshape([-1]) for member in members])
            collective(bucket, route)
            parts = bucket.split([math.prod(member.shape) for member in members])
            for member, part in zip(members, parts, strict=True):
                paddle.assign(part.reshape(member.shape), member)


def _fill(tensors: Routed) -> list[tuple[Route, list[Tensor]]]:
    """Return the buckets in the order of their first members."""
    buckets = []
    latest: dict[tuple[Route, str], list[Tensor]] = {}
    room: dict[tuple[Route, str], int] = {}
    for tensor, route in tensors:
        if route.ranks.size == 1 or 0 in tensor.shape:
            continue
        kind, size = (route, dtype_name(tensor)), math.prod(tensor.shape) * tensor.element_size()
        if size > BUCKET_BYTES // 2:  # Copying it would cost more than a call of its own.
            buckets.append((route, [tensor]))
            continue
        if size > room.get(kind, 0):
            latest[kind], room[kind] = [], BUCKET_BYTES
            buckets.append((route, latest[kind]))
        latest[kind].append(tensor)
        room[kind] -= size
    return buckets
