"""The operators behind experts that move between ranks. Not public."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from .._paddle.operators import without_gradient
from .._paddle.tensors import contiguous
from ..checks import require_tensors
from .operator import Operator
from .ranks import GroupOperator, Ranks

_CHOOSE, _PULL = Operator("choose_copies"), GroupOperator("pull_rows")


@same_in_every_mode
def choose_copies(ids: Tensor, table: Tensor, load: Tensor, rank: int) -> Tensor:
    """Return a copy's number for each expert's id, and add each expert's slots to `load`.

    A row of `table` says how many copies an expert has, and then lists them.
    """
    require_tensors(ids=ids)
    return without_gradient(_CHOOSE(Ids=ids, Table=table, Load=load, rank=rank)["Copies"])


class Pulls(NamedTuple):
    """One rank's part in moving rows. Between two ranks, those sent and received pair up in order.

    Attributes:
        sent: A peer and a row for each.
        received: Likewise. A row that is named several times running gets the sum.
        cleared: Rows to fill with zeros afterwards.
    """

    sent: Sequence[tuple[int, int]]
    received: Sequence[tuple[int, int]]
    cleared: Sequence[int] = ()


class Partners(NamedTuple):
    """The ranks that `Pulls` mean, by their places in a group."""

    ranks: Ranks
    places: tuple[int, ...]


@paddle.no_grad()
def pull_rows(tensor: Tensor, pulls: Pulls, peers: Partners, axis: int = 0) -> None:
    """Carry them out in place, where a row is an index along `axis`. Dygraph only."""
    if not any(pulls) or 0 in tensor.shape:
        return
    starts = range(0, math.prod(tensor.shape[: axis + 1]), tensor.shape[axis])
    dense = contiguous(tensor)
    _PULL(
        peers.ranks.id,
        X=dense,
        row_size=math.prod(tensor.shape[axis + 1 :]),
        sent_rows=[start + row for start in starts for _, row in pulls.sent],
        receivers=[peers.places[peer] for _ in starts for peer, _ in pulls.sent],
        filled_rows=[start + row for start in starts for _, row in pulls.received],
        senders=[peers.places[peer] for _ in starts for peer, _ in pulls.received],
        cleared_rows=[start + row for start in starts for row in pulls.cleared],
    )
    if dense is not tensor:
        tensor[...] = dense
