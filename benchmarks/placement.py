"""`rebalance` on recorded routing: planned on the even tokens, and judged on the odd ones."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle

from paddle_moe.dispatch.placement import Placement
from paddle_moe.dispatch.planner import DEFAULT_MIN_GAIN, replanned
from paddle_moe.ops.copies import choose_copies
from paddle_moe.ops.ranks import Ranks

from . import link
from .data import Array
from .report import print_table
from .shapes import SHAPES
from .timing import median_ms
from .workload import Workload, synchronize

RANKS_AND_SPARES = ((8, 0), (8, 1), (16, 0), (16, 1))


def report(path: Path, *, with_times: bool) -> None:
    """Print the ranks' balance and, on a GPU, what it is worth over the simulated link."""
    layers = np.load(path)["expert_ids"].astype("int64")
    header = ["Ranks", "Spares", "In order", "Worst layer", "Rebalanced", "Worst layer", "Moved"]
    rows = (_balance(layers, *sizes) for sizes in RANKS_AND_SPARES)
    print_table(f"The busiest rank's load over the mean, in {len(layers)} layers", header, rows)
    if with_times:
        title = f"The busiest of {link.RANKS} ranks, simulated: ms for a layer's experts"
        print_table(title, ["GB/s", "In order", "Rebalanced", "Saved"], _times(layers))


def mirrored_ids(placement: Placement, ids: Array, num_tokens: int) -> Array:
    """Return ids that bring a rank of the simulated link what the busiest real rank would get.

    Its peers return what it sends, so it sends each what a real peer would send to that rank.
    """
    ranks, room = placement.ranks.size, placement.local_room
    rank, row = np.divmod(_rows(placement, ids), room)
    there = np.where(rank == np.bincount(rank.flat).argmax(), row, -1)
    there = np.sort(there)[:, -room:]  # A token has at most so many experts there.
    by_peer = (np.roll(there, peer * len(ids) // ranks, 0) for peer in range(ranks))
    sent = np.hstack([np.where(r < 0, -1, r + peer * room) for peer, r in enumerate(by_peer)])
    return np.resize(sent, (num_tokens, sent.shape[1]))


def _placements(layers: Array, ranks: int, spares: int) -> list[tuple[Placement, Placement]]:
    """Return each layer's, before and after."""
    num_experts = int(layers.max()) + 1
    room = [-(-num_experts // ranks) + spares] * ranks
    start = Placement.in_order(num_experts, Ranks(members=tuple(range(ranks))), room)
    loads = (np.bincount(ids[::2].flat, minlength=num_experts).tolist() for ids in layers)
    return [(start, replanned(start, load, DEFAULT_MIN_GAIN)) for load in loads]


def _rows(placement: Placement, ids: Array) -> Array:
    """Return where the layer's own operator sends each slot."""
    table, load = placement.table_of_copies(), np.zeros(placement.num_experts, "int64")
    ids, table, load = map(paddle.to_tensor, (ids, table, load))
    return choose_copies(ids, table, load, 0).numpy()


def _balance(layers: Array, ranks: int, spares: int) -> list[object]:
    def imbalance(placement: Placement, ids: Array) -> float:
        loads = np.bincount((_rows(placement, ids[1::2]) // placement.local_room).flat)
        return loads.max() * ranks / loads.sum()

    pairs = _placements(layers, ranks, spares)
    found = np.array(
        [[imbalance(p, ids) for p in pair] for pair, ids in zip(pairs, layers, strict=True)]
    )
    figures = (f"{summary(column):.3f}" for column in found.T for summary in (np.mean, np.max))
    return [ranks, spares, *figures, f"{np.mean([new.arrivals(old) for old, new in pairs]):.1f}"]


def _times(layers: Array) -> Iterator[list[object]]:
    simulated, pairs = link.SimulatedLink(), _placements(layers, link.RANKS, 0)
    shape = SHAPES["granite"]._replace(experts=sum(pairs[0][0].room))
    workload = Workload(shape, ep_group=simulated.group)
    before, after = (
        [mirrored_ids(p, ids[1::2], shape.tokens) for p, ids in zip(each, layers, strict=True)]
        for each in zip(*pairs, strict=True)
    )
    for speed in link.SPEEDS:
        with simulated.running_at(speed):
            old, new = _mean_ms(workload, before), _mean_ms(workload, after)
        yield [speed, f"{old:.2f}", f"{new:.2f}", f"{1 - new / old:.0%}"]


def _mean_ms(workload: Workload, layers: list[Array]) -> float:
    choices = [
        (
            paddle.to_tensor(ids),
            paddle.to_tensor(np.ones(ids.shape, "float32"), stop_gradient=False),
        )
        for ids in layers
    ]

    def step() -> None:
        for ids, scores in choices:
            workload.backward(workload.moe.experts(workload.x, ids, scores))
            scores.clear_gradient(False)

    return median_ms(step, synchronize, min_calls=1) / len(layers)
