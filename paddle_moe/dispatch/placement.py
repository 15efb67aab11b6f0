"""Which rank holds each expert."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..ops.ranks import Ranks


class Placement:
    """The experts of one layer, over the ranks of a group. Never changed once made.

    Attributes:
        ranks: The group.
        experts_by_rank: Each rank's experts, in the order in which it stores them.
        local_experts: This rank's.
        expert_ranks: Each expert's rank. With `local_ids`, the table that dispatch reads.
        local_ids: Each expert's number among that rank's.
    """

    def __init__(self, ranks: Ranks, experts_by_rank: Sequence[range]) -> None:
        self.ranks, self.experts_by_rank = ranks, tuple(experts_by_rank)
        self.local_experts = self.experts_by_rank[ranks.rank]
        self.is_spread = ranks.size > 1
        homes = sorted(
            (expert, rank, local_id)
            for rank, experts in enumerate(experts_by_rank)
            for local_id, expert in enumerate(experts)
        )
        self.num_experts = len(homes)
        self.expert_ranks = [rank for _, rank, _ in homes]
        self.local_ids = [local_id for _, _, local_id in homes]

    @classmethod
    def in_order(cls, num_experts: int, ranks: Ranks) -> Placement:
        """Give each rank a run of experts. Where they do not divide, low ranks get one more."""
        each, left_over = divmod(num_experts, ranks.size)
        starts = [rank * each + min(rank, left_over) for rank in range(ranks.size + 1)]
        return cls(ranks, list(itertools.starmap(range, itertools.pairwise(starts))))

    def rank_load(self, expert_load: Sequence[int]) -> tuple[int, ...]:
        """Sum a count for each expert over each rank's experts."""
        return tuple(sum(expert_load[e] for e in experts) for experts in self.experts_by_rank)
