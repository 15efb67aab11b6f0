"""The part of `parallel.prepare`'s plan that the layers are handed."""

from __future__ import annotations

from dataclasses import dataclass

from paddle import nn

from ..ops.ranks import Ranks
from .token_split import TokenSplit


@dataclass(frozen=True)
class LayerPlan:
    """Whose tokens are whose.

    Attributes:
        token_split: Among the ranks that hold this rank's batch.
        data_groups: Summing over each in turn sums over all the batches.
        batch_of_rank: A number for each global rank's batch.
    """

    token_split: TokenSplit
    data_groups: tuple[Ranks, ...]
    batch_of_rank: tuple[int, ...]


class PlannedLayer(nn.Layer):
    """A layer whose work depends on the parallel layout."""

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`."""
        raise NotImplementedError
