"""Which ranks hold each expert."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ops.ranks import Ranks


class Copy(NamedTuple):
    """Where one copy of an expert lies: a rank of the group, and a row of its stacked tensors."""

    rank: int
    row: int


class Placement:
    """The experts of one layer, over the ranks of a group. Never changed once made.

    Attributes:
        ranks: The group.
        experts_by_rank: Each rank's experts, in the order in which it stores them.
        local_experts: This rank's.
        room: How many each rank can hold. Rows past its experts are free, and get no tokens.
        local_room: This rank's.
        copies: Each expert's, by rank. Only spare rows let it have more than one.
        expert_ranks: Each first copy's rank. With `local_ids`, the table that dispatch reads.
        local_ids: Each first copy's row.
    """

    def __init__(
        self, ranks: Ranks, experts_by_rank: Sequence[Sequence[int]], room: Sequence[int] = ()
    ) -> None:
        self.ranks, self.experts_by_rank = ranks, tuple(map(_as_run, experts_by_rank))
        self.local_experts = self.experts_by_rank[ranks.rank]
        self.room = tuple(room or map(len, experts_by_rank))
        self.local_room = self.room[ranks.rank]
        self.is_spread = ranks.size > 1
        self.num_experts = len(set().union(*experts_by_rank))
        self.copies: list[list[Copy]] = [[] for _ in range(self.num_experts)]
        for rank, experts in enumerate(experts_by_rank):
            for row, expert in enumerate(experts):
                self.copies[expert].append(Copy(rank, row))
        self.expert_ranks = [copies[0].rank for copies in self.copies]
        self.local_ids = [copies[0].row for copies in self.copies]
        self.has_spares = sum(self.room) > self.num_experts
        self.has_copies = sum(map(len, experts_by_rank)) > self.num_experts

    @classmethod
    def in_order(cls, num_experts: int, ranks: Ranks, room: Sequence[int] = ()) -> Placement:
        """Give each rank a run of experts. Where they do not divide, low ranks get one more."""
        each, left_over = divmod(num_experts, ranks.size)
        starts = [rank * each + min(rank, left_over) for rank in range(ranks.size + 1)]
        return cls(ranks, list(itertools.starmap(range, itertools.pairwise(starts))), room)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.ranks, self.experts_by_rank, self.room))

    @property
    def is_in_order(self) -> bool:
        """Whether every expert is where a new layer has it, and nowhere else."""
        return self.experts_by_rank == self.restored().experts_by_rank

    def first_copies(self) -> list[range]:
        """Return the runs of this rank's rows whose experts no lower rank holds."""
        is_first = [self.expert_ranks[expert] == self.ranks.rank for expert in self.local_experts]
        edges = [row for row, (a, b) in enumerate(itertools.pairwise([0, *is_first, 0])) if a != b]
        return list(map(range, edges[::2], edges[1::2]))

    def restored(self) -> Placement:
        """Return the one that a new layer with this room has."""
        return Placement.in_order(self.num_experts, self.ranks, self.room)

    def of_rows(self) -> Placement:
        """Return one that takes every row for an expert. Moving experts leaves it the same."""
        starts = [0, *itertools.accumulate(self.room)]
        return Placement(self.ranks, list(itertools.starmap(range, itertools.pairwise(starts))))

    def table_of_copies(self) -> NDArray[np.int32]:
        """Return what `choose_copies` reads, in the numbers of `of_rows`. Moves keep its shape."""
        starts = [0, *itertools.accumulate(self.room)]
        most_copies = self.ranks.size if self.has_spares else 1
        table = np.zeros((self.num_experts, 1 + most_copies), "int32")
        for entry, copies in zip(table, self.copies, strict=True):
            entry[: 1 + len(copies)] = len(copies), *(starts[rank] + row for rank, row in copies)
        return table

    def arrivals(self, earlier: Placement) -> int:
        """Count the experts that are on a rank where they were not."""
        pairs = zip(self.experts_by_rank, earlier.experts_by_rank, strict=True)
        return sum(len(set(now) - set(then)) for now, then in pairs)

    def with_experts(self, wanted: Sequence[Collection[int]]) -> Placement:
        """Give each rank these instead. Those that stay keep their rows where they can."""
        by_rank = []
        for held, experts in zip(self.experts_by_rank, wanted, strict=True):
            kept = {row: e for row, e in enumerate(held[: len(experts)]) if e in experts}
            others = iter(sorted(set(experts) - set(kept.values())))
            by_rank.append([kept[r] if r in kept else next(others) for r in range(len(experts))])
        return Placement(self.ranks, by_rank, self.room)

    def rank_load(self, expert_load: Sequence[int]) -> tuple[int, ...]:
        """Sum a count for each expert by rank. An expert's copies share its count evenly."""
        loads = [0] * self.ranks.size
        for copies, count in zip(self.copies, expert_load, strict=False):
            for index, copy in enumerate(copies):
                loads[copy.rank] += (count + index) // len(copies)
        return tuple(loads)

    def imbalance(self, expert_load: Sequence[int]) -> float:
        """Return the busiest rank's load over the mean."""
        loads = self.rank_load(expert_load)
        return max(loads) * len(loads) / sum(loads) if sum(loads) else 1.0


def _as_run(experts: Sequence[int]) -> Sequence[int]:
    """Return a range if they are one, and otherwise a tuple."""
    run = range(experts[0], experts[0] + len(experts))
    return run if list(experts) == list(run) else tuple(experts)
