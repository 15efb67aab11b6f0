"""A communication group, as the operators know it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .._paddle.fleet import Group
from .._paddle.modes import eagerly
from .operator import Operator

_NO_GROUP = -1


class Ranks(NamedTuple):
    """Unlike Paddle's group, this can be copied along with a layer.

    Attributes:
        id: The group's.
        rank: This process's place among the members.
        members: Their global ranks.
    """

    id: int = _NO_GROUP
    rank: int = 0
    members: tuple[int, ...] = (0,)

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.members)

    @property
    def group(self) -> Group | None:
        """Paddle's group, or None for a rank that is alone."""
        return dist.get_group(self.id) if self.size > 1 else None


ALONE = Ranks()


def is_member(name: str, group: Group) -> bool:
    """Say whether this process is in `group`. Paddle's own test fails a group of one."""
    if not isinstance(group, Group):
        raise TypeError(f"{name} must be a paddle.distributed group or None, got {group!r}")
    return dist.get_rank() in group.ranks


def ranks_of(name: str, group: Group | None) -> Ranks:
    """Describe the argument `name`, where None means this rank alone."""
    if group is None:
        return ALONE
    if not is_member(name, group):
        raise ValueError(f"{name} holds ranks {group.ranks}, and this is rank {dist.get_rank()}")
    if len(group.ranks) == 1:
        return ALONE
    if group.process_group is None:
        raise ValueError(f"{name} must be created before paddle.enable_static()")
    return Ranks(group.id, group.rank, tuple(group.ranks))


def world_group() -> Group | None:
    """Return the group of all ranks, or None in a program of one process."""
    if dist.is_initialized():
        return dist.get_group(0)
    if dist.get_world_size() > 1:
        raise RuntimeError(
            "this is one of several ranks, but they are not connected: call "
            "paddle.distributed.init_parallel_env() or fleet.init() first, in dygraph mode"
        )
    return None


def world_ranks() -> Ranks:
    """Describe that group."""
    return ranks_of("the world", world_group())


@contextlib.contextmanager
def within_reach(ranks: Ranks, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Give these to a collective to write to. NCCL cannot reach host memory, so it gets copies."""
    given = [t.cuda() if t.place.is_cpu_place() and _is_nccl(ranks.id) else t for t in tensors]
    yield given
    for tensor, result in zip(tensors, given, strict=True):
        if result is not tensor:
            paddle.assign(result.cpu(), tensor)


class GroupOperator:
    """An operator that communicates within a group."""

    def __init__(self, name: str) -> None:
        self._operator = Operator(name)

    def __call__(self, group_id: int, **arguments: Any) -> dict[str, Tensor]:
        """As for `Operator`."""
        connect(group_id)
        # The `ring_id` names no group, so that Paddle leaves the operator on its own stream.
        return self._operator(**arguments, group_id=group_id, ring_id=_NO_GROUP)


@functools.cache
def connect(group_id: int) -> None:
    """Give a group its NCCL communicator, which comes with its first collective."""
    if _is_nccl(group_id):
        with eagerly():
            dist.all_reduce(paddle.to_tensor([0]), group=dist.get_group(group_id))


def _is_nccl(group_id: int) -> bool:
    return group_id != _NO_GROUP and dist.get_group(group_id).backend.upper() == "NCCL"
