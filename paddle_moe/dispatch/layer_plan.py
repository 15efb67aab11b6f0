"""The part of `parallel.prepare`'s plan that the layers are handed."""

from __future__ import annotations

from dataclasses import dataclass

from paddle import nn

from ..ops.ranks import ALONE, Ranks
from .token_split import TokenSplit


@dataclass(frozen=True)
class LayerPlan:
    """Whose tokens are whose.

    Attributes:
        token_split: Among the ranks that hold this rank's batch.
        data_groups: Summing over each in turn sums over all the batches.
        batch_of_rank: A number for each global rank's batch, or for its part of the sequences.
        context: The ranks among which each sequence is cut.
        averages_context: Whether those lie within a data group, so that their gradients are
            averaged. Otherwise they are summed.
    """

    token_split: TokenSplit
    data_groups: tuple[Ranks, ...]
    batch_of_rank: tuple[int, ...]
    context: Ranks = ALONE
    averages_context: bool = False

    @property
    def token_groups(self) -> tuple[Ranks, ...]:
        """Summing over each in turn sums over all the ranks whose layers get different tokens."""
        context = ALONE if self.averages_context else self.context
        groups = *self.data_groups, context, self.token_split.scattered_over
        return tuple(ranks for ranks in groups if ranks.size > 1)


class PlannedLayer(nn.Layer):
    """A layer whose work depends on the parallel layout."""

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`."""
        raise NotImplementedError
