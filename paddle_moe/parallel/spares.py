"""Room on each rank for copies of the busiest experts."""

from __future__ import annotations

from typing import TypeVar

import paddle
import paddle.distributed as dist
from paddle import nn

from .._paddle.fleet import is_pipeline_stage, model_wrappers
from .._paddle.tensors import has_values
from ..checks import require_count
from ..experts.moving import trainer_of
from ..experts.stacked import StackedExperts
from ..ops.library import native
from .gradients import find_gradient
from .movable import NONE_SPREAD, movable_experts

Model = TypeVar("Model", bound=nn.Layer)


def add_spares(model: Model, count: int = 1) -> Model:
    """Give each rank room for `count` more experts in each spread layer, for `rebalance` to fill.

    In place; returns the model, whose output is unchanged. Call it on every rank, before you make
    the optimizer or wrap the model. In a job of one process it does nothing.

    Args:
        model: A whole model, or one layer. If it raises, nothing has changed.
        count: The spares of each rank. Each takes an expert's memory, optimizer state included.
    """
    count = require_count("count", count, native.max_experts)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("spares are added in dygraph mode; to_static then works")
    banks = movable_experts(model)
    if len(model_wrappers(model)) > 1:
        raise ValueError(f"model is wrapped in {type(model).__name__}: call add_spares first")
    if not (banks or is_pipeline_stage(model) or dist.get_world_size() == 1):
        raise ValueError(NONE_SPREAD)
    for name, bank in banks.items():
        _require_growable(name or "model", bank, count)
    for bank in banks.values():
        bank.add_free_rows(count)
    return model


def _require_growable(name: str, bank: StackedExperts, count: int) -> None:
    placement = bank.placement
    if placement.has_spares:
        raise ValueError(f"{name} has spares already")
    unused_ids = native.max_experts - placement.num_experts
    most = min(placement.num_experts - max(placement.room), unused_ids // placement.ranks.size)
    if count > most:
        raise ValueError(f"count must be at most {most} for the experts of {name}, got {count}")
    if trainer_of(bank) or any(find_gradient(p) is not None for p in bank.parameters()):
        raise ValueError(f"{name} is in training already: call add_spares before the optimizer")
    if bank.is_traced() or not bank.measured_load():
        raise ValueError(f"{name} is part of a trace or a static program: call add_spares first")
    for key, tensor in bank.stacks().items():
        if not has_values(tensor):
            raise ValueError(f"{name} was made under LazyGuard, and has no weights yet")
        if tensor.shape[:1] != [placement.local_room]:
            raise ValueError(
                f"{name}.{key} has shape {list(tensor.shape)}, not one row for each expert"
            )
