"""The dispatcher for experts that are spread over ranks, with one step after the other.

In dygraph, every rank gets the same two backward nodes if any rank needs a gradient, whatever it
trains itself: its peers wait for it there.
"""

from __future__ import annotations

from collections import Counter

import paddle
from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from ..checks import require_tensors
from ..ops.collectives import shake_hands
from ..ops.link import linked, recorded
from ..ops.precision import as_computed, widened
from ..ops.ranks import GroupOperator
from .dispatcher import Batch, Dispatcher
from .placement import Placement

_START, _FINISH, _COMBINE = map(GroupOperator, ("start_dispatch", "finish_dispatch", "collect"))
_layers_built: Counter[tuple[int, ...]] = Counter()  # By the group's members.


class AllToAllDispatcher(Dispatcher):
    """Sends each token once to each rank that holds any of its experts.

    Every rank of the group must take each step, with any number of tokens.

    Attributes:
        layer: Its number among the group's layers, which the ranks compare.
    """

    def __init__(self, placement: Placement, d_hidden: int | None) -> None:
        self._placement, self._d_hidden = placement, d_hidden
        self._group_id = placement.ranks.id
        self.layer = _layers_built[placement.ranks.members]
        _layers_built[placement.ranks.members] += 1

    @same_in_every_mode
    def start(self, batch: Batch, weights: tuple[Tensor | None, ...] = ()) -> Batch:
        """Sort the tokens by rank, and send the counts off."""
        x, ids, scores, *_ = batch
        require_tensors(x=x, ids=ids, scores=scores)
        x, scores = as_computed(x), widened(scores, x)
        trains = any(t is not None and not t.stop_gradient for t in (x, scores, *weights))
        outputs = _START(
            self._group_id,
            X=x,
            Scores=scores,
            Ids=ids,
            expert_ranks=self._placement.expert_ranks,
            local_ids=self._placement.local_ids,
            layer=self.layer,
            d_hidden=self._d_hidden or 0,
            wants_gradient=trains and paddle.is_grad_enabled(),
        )
        way = outputs["Layout"], outputs["Destinations"], outputs["Headers"]
        return Batch(x, ids, scores, None, _without_gradients(way))

    @same_in_every_mode
    def finish(self, started: Batch) -> Batch:
        """Wait for the peers' counts, and send the tokens."""
        x, ids, scores, _, (layout, destinations, headers), _ = started
        records = paddle.in_dynamic_mode() and paddle.is_grad_enabled()
        outputs = _FINISH(
            self._group_id,
            X=x,
            Scores=recorded(scores) if records else scores,
            Ids=ids,
            Layout=layout,
            Destinations=destinations,
            Headers=headers,
        )
        rows, row_scores = outputs["Rows"], outputs["RowScores"]
        if records and not outputs["WantsGradient"].item():
            rows, row_scores = rows.detach(), row_scores.detach()
        integers = (outputs[name] for name in ("RowIds", "NumSlots", "ParcelCounts"))
        row_ids, num_slots, token_counts = _without_gradients(tuple(integers))
        return Batch(rows, row_ids, row_scores, num_slots, (ids, layout, token_counts))

    @same_in_every_mode
    def combine(self, rows: Tensor, arrived: Batch) -> Tensor:
        """Send the rows home."""
        if self._d_hidden is None:
            rows = self._in_step_with_peers(rows, arrived.scores)
        ids, layout, counts = arrived.way
        return _COMBINE(self._group_id, Rows=rows, Ids=ids, Layout=layout, ParcelCounts=counts)["Y"]

    def _in_step_with_peers(self, rows: Tensor, dispatched: Tensor) -> Tensor:
        """Check the user's experts' results across the ranks, and make their graphs equally deep.

        Paddle runs a backward pass breadth first, so depth decides the order of the exchanges.
        """
        rows = linked(rows, [dispatched])
        depth = _depth_between(rows, dispatched)
        most = shake_hands(
            "the experts' output",
            self._group_id,
            rows,
            layer=self.layer,
            wants_gradient=not rows.stop_gradient,
            depth=depth,
        )
        for _ in range(most.depth - depth):
            rows = linked(rows, [dispatched])
        return recorded(rows) if most.wants_gradient else rows


def _without_gradients(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    for tensor in tensors:
        tensor.stop_gradient = True
    return tensors


def _depth_between(output: Tensor, source: Tensor) -> int:
    """Count the nodes on the longest backward path from `output` to what made `source`."""
    if output.stop_gradient or source.stop_gradient:
        return 0
    end, level, longest = source.grad_fn, {output.grad_fn}, 0
    for depth in range(1, 2**31):
        level = {after for node in level - {end} for after in node.next_functions} - {None}
        if not level:
            break
        longest = depth if end in level else longest
    return longest
