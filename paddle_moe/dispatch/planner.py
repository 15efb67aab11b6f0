"""Choosing a placement that evens out a measured load, and lies close to the present one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .placement import Placement

Holdings = NDArray[np.bool_]  # [experts, ranks]
Loads = NDArray[np.float64]

DEFAULT_MIN_GAIN = 0.01
# The search lowers this norm of the ranks' loads. Their maximum would stall it wherever two tie.
_POWER = 8


def replanned(placement: Placement, expert_load: Sequence[int], min_gain: float) -> Placement:
    """Of the placements found within `min_gain` of the best, return the one that moves fewest.

    A gain is a fall in the busiest rank's load, as a share of the mean.
    """
    if sum(expert_load) == 0:
        return placement
    load = np.array(expert_load, "float64") * placement.ranks.size / sum(expert_load)
    now, room = np.zeros((len(load), placement.ranks.size), bool), np.array(placement.room)
    for rank, experts in enumerate(placement.experts_by_rank):
        now[list(experts), rank] = True
    # Single steps move few experts, but cannot undo a poor choice of which ones to copy.
    *_, afresh = _descend(_packed(load, room), load, room)
    found = [*_descend(now, load, room), _renumbered_like(now, afresh, room)]
    peaks = np.array([_rank_loads(holdings, load).max() for holdings in found])
    good = (found[index] for index in np.flatnonzero(peaks <= peaks.min() + min_gain))
    chosen = min(good, key=lambda holdings: (holdings & ~now).sum())
    return placement.with_experts([np.flatnonzero(held).tolist() for held in chosen.T])


def _packed(load: Loads, room: NDArray[np.int_]) -> Holdings:
    """Spend the spare rows on the largest shares. Deal those out, each to the idlest ranks."""
    counts = np.ones(len(load), int)
    for _ in range(room.sum() - len(load)):
        counts[np.where(counts < len(room), load / counts, -1).argmax()] += 1
    holdings, loads = np.zeros((len(load), len(room)), bool), np.zeros(len(room))
    for expert in np.argsort(-load / counts, kind="stable"):
        with_room = np.flatnonzero(holdings.sum(0) < room)
        ranks = with_room[np.argsort(loads[with_room], kind="stable")[: counts[expert]]]
        holdings[expert, ranks] = True
        loads[ranks] += load[expert] / len(ranks)
    return holdings


def _renumbered_like(now: Holdings, holdings: Holdings, room: NDArray[np.int_]) -> Holdings:
    """Hand each rank's lot to one with the same room that has much of it already."""
    overlap = np.where(room[:, None] == room, now.T.astype(int) @ holdings, -1)
    result = np.empty_like(holdings)
    for _ in room:
        rank, lot = np.unravel_index(overlap.argmax(), overlap.shape)
        result[:, rank] = holdings[:, lot]
        overlap[rank] = overlap[:, lot] = -1
    return result


def _descend(holdings: Holdings, load: Loads, room: NDArray[np.int_]) -> Iterator[Holdings]:
    """Yield `holdings`, and then each after the best step for the busiest rank that has one."""
    while True:
        yield holdings
        loads = _rank_loads(holdings, load)
        for rank in np.argsort(-loads, kind="stable")[: (loads > 1).sum()]:
            steps = _best_swap(holdings, load, room, rank), _best_copy(holdings, load, room, rank)
            best = min(steps, key=lambda step: _cost(_rank_loads(step, load)))
            if _cost(_rank_loads(best, load)) < _cost(loads) * (1 - 1e-6):
                holdings = best
                break
        else:
            return


def _best_swap(holdings: Holdings, load: Loads, room: NDArray[np.int_], busy: int) -> Holdings:
    """Trade one of the `busy` rank's experts for another rank's, or for a free row there."""
    loads, shares = _rank_loads(holdings, load), np.append(load / holdings.sum(1), 0)
    own, (theirs, ranks) = np.flatnonzero(holdings[:, busy])[:, None], _rows(holdings, room)
    shed = shares[own] - shares[theirs]
    change = (loads[busy] - shed) ** _POWER + (loads[ranks] + shed) ** _POWER
    change -= loads[busy] ** _POWER + loads[ranks] ** _POWER
    change[holdings[own, ranks] | ((theirs >= 0) & holdings[theirs, busy])] = np.inf
    if not (change < 0).any():
        return holdings
    given, row = divmod(int(change.argmin()), len(theirs))
    holdings = _replaced(holdings, ranks[row], theirs[row], own[given, 0])
    return _replaced(holdings, busy, own[given, 0], theirs[row])


def _best_copy(holdings: Holdings, load: Loads, room: NDArray[np.int_], busy: int) -> Holdings:
    """Fill a row that is free, or whose expert has other copies, so as to relieve `busy`."""
    counts, loads = holdings.sum(1), _rank_loads(holdings, load)
    olds, ranks = _rows(holdings, room)
    is_spare = (olds < 0) | (counts[olds] > 1)
    best, least = None, np.inf
    for old, rank in zip(olds[is_spare], ranks[is_spare], strict=True):
        new = np.flatnonzero(~holdings[:, rank] & (holdings[:, busy] | (rank == busy)))
        if len(new) == 0:
            continue
        shares = load[new] / (counts[new] + 1)
        after = loads - holdings[new] * (shares / counts[new])[:, None]
        after[:, rank] += shares
        if old >= 0:  # Its other copies take over this one's share.
            share = load[old] / (counts[old] - 1)
            after += holdings[old] * (share / counts[old])
            after[:, rank] -= share
        if (costs := _cost(after)).min() < least:
            best, least = (rank, old, new[costs.argmin()]), costs.min()
    return holdings if best is None else _replaced(holdings, *best)


def _rows(holdings: Holdings, room: NDArray[np.int_]) -> tuple[NDArray[np.int_], ...]:
    """Return each row's expert and rank. -1 stands for a rank's free rows."""
    experts, ranks = np.nonzero(holdings)
    with_room = np.flatnonzero(holdings.sum(0) < room)
    return np.append(experts, np.full(len(with_room), -1)), np.append(ranks, with_room)


def _replaced(holdings: Holdings, rank: int, old: int, new: int) -> Holdings:
    holdings = holdings.copy()
    for expert, is_held in ((old, False), (new, True)):
        if expert >= 0:
            holdings[expert, rank] = is_held
    return holdings


def _rank_loads(holdings: Holdings, load: Loads) -> Loads:
    return (load / holdings.sum(1)) @ holdings


def _cost(rank_loads: Loads) -> Loads:
    return (rank_loads**_POWER).sum(-1)
