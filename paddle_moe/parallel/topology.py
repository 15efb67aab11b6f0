"""Where each rank stands among the data, context, tensor and pipeline ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from .._paddle.fleet import cp_group, hybrid_group, sep_group
from ..ops.collectives import gather_objects
from ..ops.ranks import ALONE, Ranks, ranks_of, world_ranks

Value = TypeVar("Value")


class Position(NamedTuple):
    """A rank's coordinates. `data` counts data-parallel, sharding and `sep` ranks alike."""

    stage: int
    tensor: int
    data: int


@dataclass(frozen=True)
class Topology:
    """This rank's groups. Without fleet, all ranks are data-parallel.

    Attributes:
        segments: Those of `sep_degree`, an axis of its own, along which gradients are summed.
        context: The ranks among which each sequence is cut: `segments`, or with `cp_degree` a run
            of the sharding ranks.
    """

    world: Ranks
    data: Ranks
    sharding: Ranks = ALONE
    tensor: Ranks = ALONE
    stage: int = 0
    segments: Ranks = ALONE
    context: Ranks = ALONE

    @classmethod
    def current(cls) -> Topology:
        """Read it from fleet, if that has been started."""
        world, hybrid = world_ranks(), hybrid_group()
        if hybrid is None or world.size == 1:
            return cls(world, world)
        segments = ranks_of("the sep group", sep_group(hybrid))
        return cls(
            world,
            ranks_of("the data-parallel group", hybrid.get_data_parallel_group()),
            ranks_of("the sharding group", hybrid.get_sharding_parallel_group()),
            ranks_of("the tensor-parallel group", hybrid.get_model_parallel_group()),
            hybrid.get_stage_id(),
            segments,
            segments if segments.size > 1 else ranks_of("the cp group", cp_group(hybrid)),
        )

    def sharded(self) -> Topology:
        """Return it for stages 2 and 3, which without `sharding_degree` take the data ranks."""
        return self if self.sharding.size > 1 else replace(self, sharding=self.data, data=ALONE)

    @property
    def num_batches(self) -> int:
        """The number of ranks whose losses are averaged."""
        return self.data.size * self.sharding.size

    @property
    def position(self) -> Position:
        """This rank's."""
        data = self.data.rank * self.sharding.size + self.sharding.rank
        return Position(
            self.stage, self.tensor.rank, data * self.segments.size + self.segments.rank
        )

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in order. All ranks must call this."""
        return gather_objects(value, self.world)
