"""Choosing experts such that each rank receives as many slots as it sends.

The choices are made one column at a time. Each takes one all-gather of the ranks' counts, from
which every rank works out, on its device, what all are granted and where the rest go.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..ops import limit_by_capacity, number_count, prune_gate_by_capacity
from ..ops.collectives import join_shares, shake_hands
from ..ops.ranks import Ranks


def swipe(homes: Tensor, top_k: int, ranks: Ranks) -> Tensor:
    """Return `[tokens, top_k]` places in each token's order of preference. A collective.

    `homes`, `[tokens, experts]`, has the rank of each of a token's experts in that order, or -1
    throughout for a token that is not routed. There must be a row.
    """
    shake_hands("SwipeGate's counts", ranks.id)
    preferences = _Preferences(homes)
    room, columns = None, []
    for _ in range(top_k):
        wishes = preferences.home_of(preferences.best(room))
        requests = _gathered(number_count(wishes, ranks.size), ranks)
        room = requests.sum(1) * top_k if room is None else room
        granted = limit_by_capacity(requests, room, ranks.size)
        kept = prune_gate_by_capacity(wishes, granted[ranks.rank], ranks.size, 1)

        # The refused slots, by sender and then by token, fill what is left, lowest rank first.
        refused, left = (requests - granted).sum(1), room - granted.sum(0)
        is_refused, ends = kept != wishes, left.cumsum()
        turn = (refused.cumsum() - refused)[ranks.rank] + is_refused.astype("int64").cumsum() - 1
        elsewhere = (turn.unsqueeze(-1) >= ends).astype("int64").sum(-1)
        columns.append(preferences.take(room, paddle.where(is_refused, elsewhere, wishes)))
        room = paddle.minimum(left, paddle.maximum(ends - refused.sum(), paddle.zeros_like(ends)))
    return paddle.stack(columns, axis=1)


class _Preferences:
    """Each token's experts, best first, and which of them it has taken."""

    def __init__(self, homes: Tensor) -> None:
        self._homes, self._size = homes, homes.shape[1]
        self._places = paddle.arange(self._size, dtype="int64")
        self._taken = paddle.zeros_like(homes)

    def home_of(self, places: Tensor) -> Tensor:
        return paddle.index_sample(self._homes, places.unsqueeze(-1)).flatten()

    def best(self, room: Tensor | None, destinations: Tensor | None = None) -> Tensor:
        """Return the best place that is not taken, then on the destination, then has room."""
        penalty = 4 * self._taken
        if destinations is not None:
            penalty += 2 * (self._homes != destinations.unsqueeze(-1)).astype("int64")
        if room is not None:
            homes = paddle.maximum(self._homes, paddle.zeros_like(self._homes))
            penalty += (room == 0).astype("int64").gather(homes.flatten()).reshape(homes.shape)
        return (penalty * self._size + self._places).argmin(-1)

    def take(self, room: Tensor, destinations: Tensor) -> Tensor:
        places = self.best(room, destinations)
        self._taken += (self._places == places.unsqueeze(-1)).astype("int64")
        return places


def _gathered(counts: Tensor, ranks: Ranks) -> Tensor:
    return join_shares(counts.unsqueeze(0), paddle.empty([ranks.size, 1], "int32"), ranks.id)
