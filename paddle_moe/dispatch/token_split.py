"""How the ranks that hold one batch divide its tokens.

Each takes its own share, a run of the tokens, through the experts. Where the input is already
scattered, a `Router` routes that share alone. Otherwise each rank routes all the tokens.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from .._paddle.tensors import is_given
from ..ops.collectives import join_shares, take_share
from ..ops.ranks import ALONE, Ranks


class TokenSplit:
    """No split: this rank has the batch to itself. Every tensor here has a row for each token.

    Attributes:
        scattered_over: The ranks whose inputs are shares.
    """

    scattered_over = ALONE

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.ranks, self.is_split = ranks, ranks.size > 1

    def gather(self, given: Tensor) -> Tensor:
        """Return all the tokens' rows, from the layer's input."""
        return given

    def share(self, whole: Tensor) -> Tensor:
        """Return this rank's rows, from all the tokens'."""
        return whole

    def share_of_input(self, given: Tensor) -> Tensor:
        """Return this rank's rows, from the layer's input."""
        return self.share(given)

    def restore(self, share: Tensor, given: Tensor) -> Tensor:
        """Lay this rank's results out as the layer's input was."""
        return share

    def whole_mask(self, mask: Tensor | None) -> Tensor | None:
        """Return the mask of all the tokens, from the input's."""
        if not (self.is_split and is_given(mask)):
            return mask
        return self.gather(mask.unsqueeze(-1)).squeeze(-1)

    def own_mask(self, mask: Tensor | None) -> Tensor | None:
        """Return the mask of this rank's tokens, from the input's."""
        if not (self.is_split and is_given(mask)):
            return mask
        return self.share_of_input(mask.unsqueeze(-1)).squeeze(-1)


class ReplicatedInput(TokenSplit):
    """Every rank's input is the whole batch, as under tensor parallelism."""

    def share(self, whole: Tensor) -> Tensor:
        return take_share(whole, self.ranks.id)

    def restore(self, share: Tensor, given: Tensor) -> Tensor:
        return join_shares(share, given, self.ranks.id)


class ScatteredInput(ReplicatedInput):
    """The input is already cut evenly along its first axis, as under sequence parallelism."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.scattered_over = ranks

    @same_in_every_mode
    def gather(self, given: Tensor) -> Tensor:
        first, *middle, width = given.shape
        like = paddle.empty([first * self.ranks.size, *middle, 1], "int32")
        return join_shares(given.reshape([-1, width]), like, self.ranks.id)

    def share_of_input(self, given: Tensor) -> Tensor:
        return given.reshape([-1, given.shape[-1]])

    def restore(self, share: Tensor, given: Tensor) -> Tensor:
        sizes = given.shape[:-1]
        if 0 in sizes:  # To `reshape`, that would mean the share's own size.
            return share.reshape([*(size or -1 for size in sizes), share.shape[-1]])
        return share.reshape([*sizes, -1])


def split_among(ranks: Ranks, *, sequence_parallel: bool = False) -> TokenSplit:
    """Return the split for ranks that hold one batch."""
    if ranks.size == 1:
        return TokenSplit()
    return ScatteredInput(ranks) if sequence_parallel else ReplicatedInput(ranks)
