"""What takes tokens to their experts and back."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor, nn

from ..ops.experts import InTransit


class Batch(NamedTuple):
    """Tokens and their choices, at home or with their experts.

    Attributes:
        x: `[..., d_model]`.
        ids: `[..., k]`. With the experts, they are numbered within that rank.
        scores: `[..., k]`.
        arrival: What `run_experts` takes under that name.
        way: What the dispatcher keeps between its steps.
        in_fp8: Whether the tokens and their gradients may travel in FP8.
    """

    x: Tensor
    ids: Tensor
    scores: Tensor
    arrival: Tensor | InTransit | None = None
    way: tuple[Tensor, ...] = ()
    in_fp8: bool = False


class Dispatcher:
    """The steps around the experts, for those that are all on this rank: nothing has to move."""

    def start(self, batch: Batch, weights: tuple[Tensor | None, ...] = ()) -> Batch:
        """Begin the dispatch, without waiting for the device.

        `weights` are those of fused experts, which tell whether a backward pass must follow.
        """
        return batch

    def finish(self, started: Batch) -> Batch:
        """Return the tokens that this rank's experts get."""
        return started

    def combine(self, rows: Tensor, arrived: Batch) -> Tensor:
        """Take a row for each of those tokens home, and add up each token's."""
        return rows


LOCAL = Dispatcher()


class DispatchingLayer(nn.Layer):
    """A layer that keeps a dispatcher."""

    _dispatcher: Dispatcher

    def own_dispatcher(self) -> Dispatcher:
        """Return it, to change its settings."""
        return self._dispatcher
