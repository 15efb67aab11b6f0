"""The tensors that `split_param` and stage 3 cut into flat, padded runs. They are saved uncut."""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..._paddle import arrays
from ..._paddle.arrays import Array
from ..._paddle.group_sharded import slice_of
from ..._paddle.modes import eagerly
from ..._paddle.tensors import dtype_name
from ...ops.collectives import gather_objects
from ...ops.ranks import Ranks, within_reach
from .errors import CheckpointError
from .state import Held


class _Run(NamedTuple):
    elements: range
    shape: list[int]
    dtype: str


def with_slices(of_model: dict[str, Held]) -> dict[str, Held]:
    """Put this rank's slice in the place of each parameter that stage 3 has cut."""

    def as_kept(held: Held) -> Held:
        if (part := slice_of(held.tensor)) is None:
            return held
        return held._replace(tensor=part.attach(), elements=part.elements)

    return {key: as_kept(held) for key, held in of_model.items()}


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
    """Bring each tensor that lies on several of the ranks to one of those. A collective."""
    slots = {key: held for key, held in slots.items() if held.elements is None or held.elements}
    own = {
        key: _Run(held.elements, held.tensor.shape, dtype_name(held.tensor))
        for key, held in slots.items()
        if held.elements is not None and len(held.elements) < _flat_size(held)
    }
    with eagerly():
        of_ranks = dict(zip(ranks.members, gather_objects(own, ranks), strict=False))
    joined = {key: held for key, held in slots.items() if key not in own}
    for turn, key in enumerate(sorted(set().union(*of_ranks.values()))):
        runs = {rank: of_rank[key] for rank, of_rank in of_ranks.items() if key in of_rank}
        parts = [_fetch(run, rank, slots.get(key), ranks) for rank, run in runs.items()]
        if dist.get_rank() == list(runs)[turn % len(runs)]:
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
    with within_reach(ranks, padded) as (reached,):
        dist.broadcast(reached, holder, ranks.group)
    return padded[..., : len(run.elements)]
