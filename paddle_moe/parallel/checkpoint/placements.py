"""Where the experts were, and their measured load, so that a run goes on as it would have.

The tensors do not depend on this: they are stored by the experts' ids.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ...dispatch.placement import Placement
from ...experts.moving import move, require_movable, trainer_of
from ...experts.stacked import StackedExperts
from .job import Job
from .state import Held

PLACEMENTS = "placements"


def placements_of(model: nn.Layer, of_model: Mapping[str, Held], job: Job) -> dict[str, Any]:
    """Return all ranks' records, as JSON values. A collective."""
    own: dict[str, dict[str, Any]] = {
        key: {
            "experts": list(map(list, bank.placement.experts_by_rank)),
            "room": list(bank.placement.room),
            "load": bank.measured_load(),
        }
        for key, bank in _banks(model, of_model).items()
    }
    records: dict[str, Any] = {}
    for key, record in (item for of_rank in job.gather(own) for item in of_rank.items()):
        if (first := records.setdefault(key, record)) is not record:
            first["load"] = np.add(first["load"], record["load"]).tolist()
    return records


def restore_placements(
    records: Mapping[str, Any], model: nn.Layer, of_model: Mapping[str, Held], job: Job
) -> None:
    """Set each layer's load. Move its experts too, if they train and have the same room."""
    banks = {
        key: bank
        for key, bank in _banks(model, of_model).items()
        if key in records and len(records[key]["load"]) == bank.num_experts
    }
    wanted = {
        key: Placement(bank.placement.ranks, records[key]["experts"], bank.placement.room)
        for key, bank in banks.items()
        if trainer_of(bank) and records[key]["room"] == list(bank.placement.room)
    }
    moving = {key: banks[key] for key, new in wanted.items() if new != banks[key].placement}
    keys, moves = zip(*job.gather((set(banks), bool(moving))), strict=True)
    for key, bank in banks.items():
        is_first = not any(key in earlier for earlier in keys[: job.topology.world.rank])
        bank.set_measured_load([count * is_first for count in records[key]["load"]])
    if not any(moves):
        return
    try:
        require_movable(moving, job.topology.world)
    except ValueError as error:
        warnings.warn(f"the saved placement is not restored, since {error}", stacklevel=3)
        return
    for key, bank in moving.items():
        move(bank, wanted[key])


def _banks(model: nn.Layer, of_model: Mapping[str, Held]) -> dict[str, StackedExperts]:
    """Return those that can move, by the key of their first tensor."""
    keys = {id(held.tensor): key for key, held in reversed(list(of_model.items()))}
    return {
        keys[id(tensor)]: bank
        for bank in (model.sublayers(include_self=True) if paddle.in_dynamic_mode() else ())
        if isinstance(bank, StackedExperts) and bank.measured_load()
        for tensor in list(bank.stacks().values())[:1]
        if id(tensor) in keys
    }
