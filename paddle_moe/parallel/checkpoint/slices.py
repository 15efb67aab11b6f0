"""The slots of `split_param`, which are flat runs with padding. A checkpoint holds them uncut."""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._paddle import arrays
from ..._paddle.arrays import Array
from ..._paddle.modes import eagerly
from ..._paddle.tensors import dtype_name
from ...ops.collectives import gather_objects
from ...ops.ranks import Ranks
from .errors import CheckpointError
from .state import Held


class _Run(NamedTuple):
    elements: range
    shape: list[int]
    dtype: str


def values_of(held: Held) -> Array:
    """Return those of its piece, all of which it must hold."""
    values = arrays.read(held.tensor)
    if held.elements is None:
        return values
    return values[..., : len(held.elements)].copy().reshape(held.piece.own_shape())


def cut_to_slice(values: Array, held: Held) -> Array:
    """Return what its tensor should hold, given the values of its piece."""
    if (elements := held.elements) is None:
        return values
    padded = arrays.read(held.tensor).copy()
    flat = values.reshape(*padded.shape[:-1], -1)
    padded[..., : len(elements)] = flat[..., elements.start : elements.stop]
    return padded


def join_slices(slots: dict[str, Held], ranks: Ranks) -> dict[str, Held]:
    """Bring each slot that lies on several of the ranks to the first of those. A collective."""
    own = {
        key: _Run(held.elements, held.tensor.shape, dtype_name(held.tensor))
        for key, held in slots.items()
        if held.elements is not None and len(held.elements) < _flat_size(held)
    }
    with eagerly():
        of_ranks = dict(zip(ranks.members, gather_objects(own, ranks), strict=False))
    joined = {key: held for key, held in slots.items() if key not in own}
    for key in sorted(set().union(*of_ranks.values())):
        runs = {rank: of_rank[key] for rank, of_rank in of_ranks.items() if key in of_rank}
        parts = [_fetch(run, rank, slots.get(key), ranks) for rank, run in runs.items()]
        if dist.get_rank() == next(iter(runs)):
            whole = paddle.concat(parts, axis=-1).cpu()
            joined[key] = slots[key]._replace(tensor=whole, elements=range(whole.shape[-1]))
    for key in own.keys() & joined.keys():
        if joined[key].elements != range(_flat_size(slots[key])):
            raise CheckpointError(f"some of the ranks that share {key} lack their slice of it")
    return joined


def _flat_size(held: Held) -> int:
    return held.size // math.prod(held.tensor.shape[:-1])


def _fetch(run: _Run, holder: int, own: Held | None, ranks: Ranks) -> Tensor:
    padded = own.tensor if own and holder == dist.get_rank() else paddle.empty(run.shape, run.dtype)
    dist.broadcast(padded, holder, ranks.group)
    return padded[..., : len(run.elements)]
