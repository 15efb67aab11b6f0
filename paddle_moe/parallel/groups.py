"""Making the groups that experts are spread over, and those of their replicas."""

from __future__ import annotations

from collections.abc import Iterable

import paddle
import paddle.distributed as dist

from .._paddle.fleet import Group
from .._paddle.modes import eagerly
from ..checks import require_count
from .topology import Topology

Members = tuple[int, ...]


def expert_group(size: int | None = None) -> Group | None:
    """Return a group to pass as `ep_group`. Call this on every rank, once they are connected.

    Args:
        size: The number of ranks that one copy of the experts is spread over. By default, all those
            with different data, or different parts of it under context parallelism. A larger size
            takes in tensor-parallel ranks too.

    Returns:
        This rank's group, or None if that would be the rank alone.
    """
    with eagerly():
        topology = Topology.current()
        with_own_data = topology.num_batches * topology.segments.size
        stage_size = with_own_data * topology.tensor.size
        size = with_own_data if size is None else require_count("size", size, stage_size)
        if stage_size % size:
            raise ValueError(f"size must divide the {stage_size} ranks of a stage, got {size}")
        positions = topology.gather(topology.position)
        ranks = sorted(range(len(positions)), key=positions.__getitem__)
        runs = (tuple(sorted(ranks[first : first + size])) for first in range(0, len(ranks), size))
        # With a communicator of its own, the exchange never queues behind gradient reduction.
        groups = make_groups(runs, topology, reuses_world=paddle.get_device() == "cpu")
    return next(group for members, group in groups.items() if dist.get_rank() in members)


def make_groups(
    wanted: Iterable[Members], topology: Topology, *, reuses_world: bool = True
) -> dict[Members, Group | None]:
    """Make each group once. Every rank must ask for all of them, its own or not."""

    def make(members: Members) -> Group | None:
        if len(members) == 1:
            return None
        if reuses_world and members == topology.world.members:
            return topology.world.group
        return dist.new_group(list(members))

    return {members: make(members) for members in sorted(set(wanted))}
