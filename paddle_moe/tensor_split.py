"""How tensor-parallel ranks divide a layer's work.

Each routes all the tokens of its data rank, so the routing, its losses and the router's gradient
are exactly those of one process. Each then takes its own run of the tokens through the experts.
"""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor

from .ops import transport
from .ops.ranks import Ranks


@dataclass(frozen=True)
class TensorSplit:
    """The tensor-parallel ranks, and whether their input is already cut along its first axis."""

    ranks: Ranks
    sequence_parallel: bool

    def whole(self, given: Tensor) -> Tensor:
        """Return all the tokens, from the layer's input."""
        if not self.sequence_parallel:
            return given
        first, *middle, width = given.shape
        like = paddle.empty([first * self.ranks.size, *middle, 1], "int32")
        return transport.join_shares(given.reshape([-1, width]), like, self.ranks.id)

    def share(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of a tensor with a row for every token."""
        return transport.take_share(whole, self.ranks.id)

    def share_of_input(self, given: Tensor) -> Tensor:
        """Return this rank's rows of the layer's input."""
        return given.reshape([-1, given.shape[-1]]) if self.sequence_parallel else self.share(given)

    def output(self, share: Tensor, given: Tensor) -> Tensor:
        """Lay this rank's results out as the layer's input was."""
        if self.sequence_parallel:
            return share.reshape([*given.shape[:-1], -1])
        return transport.join_shares(share, given, self.ranks.id)
