"""The ranks that each route a part of one batch.

The router's operator makes these same sums itself: see custom_ops/bindings/router_peers.h.
"""

from __future__ import annotations

from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from ..ops.collectives import sum_over_ranks
from ..ops.precision import without_autocast
from ..ops.ranks import ALONE, Ranks, connect
from ..ops.router import RouterSettings


class Peers:
    """By default there are none. Making one is a collective.

    Args:
        tensor: Those that cut the input along its first axis.
        context: Those that cut each sequence.
        averages_context: Whether the optimizer averages the latter's gradients, or sums them.
    """

    def __init__(
        self, tensor: Ranks = ALONE, context: Ranks = ALONE, averages_context: bool = False
    ) -> None:
        self.tensor, self.context = tensor, context
        self.has_context = context.size > 1
        self.gradient_factor = context.size if averages_context else 1
        self._groups = [ranks for ranks in (tensor, context) if ranks.size > 1]
        for ranks in self._groups:
            connect(ranks.id)

    def added_to(self, settings: RouterSettings) -> RouterSettings:
        """Return settings with which the operator sums over these ranks."""
        if not self._groups:
            return settings
        return settings.replaced(
            tensor_group=self.tensor.id + 1,
            context_group=self.context.id + 1,
            averages_context=self.gradient_factor > 1,
            part=self.context.rank * self.tensor.size + self.tensor.rank,
        )

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum over all of them, which has no gradient."""
        for ranks in self._groups:
            values = sum_over_ranks(values, ranks.id)
        return values

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """The same for each sequence's values. No tensor rank has a part of another's."""
        is_cut = self.has_context and 0 not in values.shape
        return sum_over_ranks(values, self.context.id) if is_cut else values

    def whole_loss(self, part: Tensor) -> Tensor:
        """Return the sum of their scalars, with this rank's part of its gradient."""
        if not self._groups:
            return part
        # A copy. In a static program, `detach` shares memory that the subtraction then overwrites.
        value = sum_over_ranks(part.reshape([1]), ALONE.id)
        return (self.sum(value) + (part - value) * self.gradient_factor).reshape([])


@same_in_every_mode
def mean_over_context(loss: Tensor, peers: Peers) -> Tensor:
    """Return the batch's loss, from one that is a mean over this rank's part of the sequences."""
    with without_autocast():
        return peers.whole_loss(loss.sum() / peers.context.size).reshape(loss.shape)
