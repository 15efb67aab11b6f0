"""The record in a rank's plain state dict of which experts its rows hold, once they have moved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.state_dicts import PLACEMENT
from ..dispatch.placement import Placement

_FREE = -1


def encode_placement(placement: Placement) -> Tensor:
    """Return `[ranks, most rows]`: the expert in each row."""
    record = np.full((placement.ranks.size, max(placement.room)), _FREE, "int32")
    for rows, experts in zip(record, placement.experts_by_rank, strict=True):
        rows[: len(experts)] = experts
    return paddle.to_tensor(record)


def placement_within(
    incoming: Mapping[str, Any], own: Mapping[str, Tensor], present: Placement
) -> Placement:
    """Return where experts with the state `own` will be, once they have loaded `incoming`."""
    placement = present.restored()
    if PLACEMENT in incoming:
        placement = _decoded(np.array(incoming[PLACEMENT]), present)
    for key, tensor in own.items():
        if key in incoming and list(incoming[key].shape) != tensor.shape:
            raise ValueError(
                f"state_dict has shape {list(incoming[key].shape)} for the experts' {key}, and the "
                f"layer {list(tensor.shape)}: both need the same sizes, ranks and spares"
            )
        if key not in incoming and placement != present:
            raise ValueError(
                f"state_dict lacks the experts' {key}, and holds their other tensors in another "
                "placement than this layer's: use parallel.save_checkpoint and load_checkpoint"
            )
    return placement


def _decoded(record: np.ndarray, present: Placement) -> Placement:
    if record.shape == (present.ranks.size, max(present.room)):
        by_rank = [[expert for expert in rows if expert != _FREE] for rows in record.tolist()]
        fits = (0 < len(e) <= rows for e, rows in zip(by_rank, present.room, strict=True))
        if all(fits) and set().union(*by_rank) == set(range(present.num_experts)):
            return Placement(present.ranks, by_rank, present.room)
    raise ValueError(
        f"state_dict places the experts as {record.tolist()}, which does not fit "
        f"{present.num_experts} experts on ranks with room for {list(present.room)}"
    )
