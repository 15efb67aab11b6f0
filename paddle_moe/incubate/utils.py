"""The routing operators under Paddle's names, and its two helpers over them."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._paddle.fleet import Group
from ..adapters.counts import swap_counts
from ..adapters.gates import spread_over
from ..ops import assign_pos as _assign_pos
from ..ops import global_gather, global_scatter
from ..ops import limit_by_capacity as _limit_by_capacity
from ..ops import number_count as _number_count
from ..ops import prune_gate_by_capacity as _prune_gate_by_capacity
from ..ops import random_routing as _random_routing

__all__ = [
    "_assign_pos",
    "_limit_by_capacity",
    "_number_count",
    "_prune_gate_by_capacity",
    "_random_routing",
    "count_by_gate",
    "global_gather",
    "global_scatter",
    "limit_by_capacity",
]


def count_by_gate(
    gate: Tensor,
    num_expert: int,
    world_size: int,
    require_pos: bool = True,
    group: Group | None = None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Return the positions of the ids `gate` sorted by expert, `local_count` and `global_count`."""
    local_count = _number_count(gate, num_expert * world_size)
    global_count = swap_counts(local_count, spread_over("group", group, world_size))
    positions = _assign_pos(gate, local_count.cumsum(0)) if require_pos else None
    return positions, local_count, global_count


def limit_by_capacity(
    topk_idx: Tensor, num_expert: int, world_size: int, capacity: int, group: Group | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Let each expert take `capacity` slots from all ranks; return the new counts and ids."""
    _, _, requests = count_by_gate(topk_idx, num_expert, world_size, False, group)
    limits = paddle.full([num_expert], capacity, "int64")
    global_count = _limit_by_capacity(requests, limits, world_size)
    local_count = swap_counts(global_count, spread_over("group", group, world_size))
    ids = _prune_gate_by_capacity(topk_idx, local_count, num_expert, world_size)
    return local_count, global_count, ids
