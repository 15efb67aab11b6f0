"""Sharding stages 2 and 3 for the dense parameters, beside spread experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle import fleet
from .._paddle.group_sharded import SHARDED_DTYPES
from .._paddle.optimizers import (
    parameters_of,
    slots_of,
    unscale_these,
    unwrapped,
    with_inner,
)
from .._paddle.tensors import dtype_name
from ..checks import require_choice, require_count, require_flag
from ..experts.adapter import LoraAdapter
from ..ops.ranks import Ranks
from ..routing.router import Router
from .fleet.group_shards import GroupShardedOptimizer
from .fleet.refusals import require_elementwise, require_stageable
from .fleet.stages import ReducedTensors, SlicedTensors, Staged
from .setup import check_arguments, plan_and_start
from .topology import Topology


def group_sharded_parallel(
    model: nn.Layer,
    optimizer: Any,
    level: str,
    scaler: paddle.amp.GradScaler | None = None,
    group: fleet.Group | None = None,
    *,
    dp_group: fleet.Group | None = None,
    buffer_max_size: int = 2**23,
    segment_size: int = 2**20,
    sync_comm: bool = False,
    exclude_layer: Sequence[str | int] | None = None,
    accumulate_steps: int | None = None,
    sequence_parallel: bool = False,
) -> tuple[nn.Layer, Any, paddle.amp.GradScaler | None]:
    """Take the place of both Paddle's function of this name and `prepare`.

    Paddle's own would overwrite every rank's experts with the first rank's. Call this once, on
    every rank, in dygraph mode on GPUs.

    Args:
        model: Not wrapped by `fleet.distributed_model` or `DataParallel`.
        optimizer: Plain, or in a `MixPrecisionOptimizer`.
        level: "os_g" for stage 2, which Paddle also gives for "os"; "p_g_os" for stage 3.
        scaler: Your loss scaler, if you have one.
        group: Only checked: it is fleet's sharding group, or without one all the data ranks.
        dp_group: Likewise: beside a sharding group, fleet's data-parallel group.
        buffer_max_size: Stage 2 joins up to this many elements of each rank's gradients.
        segment_size: Stage 3 cuts the parameters that have more elements than this.
        sync_comm: Whether stage 3 gathers each layer's only when it is called, and not ahead.
        exclude_layer: The class names or `id`s of layers whose own parameters stage 3 leaves whole.
        accumulate_steps: As for `prepare`.
        sequence_parallel: As for `prepare`.

    Returns:
        The model, the optimizer and the scaler to use from here on.
    """
    slices = require_choice("level", level, ("os", "os_g", "p_g_os")) == "p_g_os"
    require_flag("sync_comm", sync_comm)
    for name, size in (("buffer_max_size", buffer_max_size), ("segment_size", segment_size)):
        if size != 0:
            require_count(name, size, 2**63 - 1)
    if not isinstance(exclude_layer, list | tuple | None):
        raise TypeError(f"exclude_layer must be a list or None, got {exclude_layer!r}")
    check_arguments(model, optimizer, scaler, accumulate_steps, sequence_parallel)
    require_stageable(model, optimizer)
    topology = _sharded_topology(group, dp_group)
    for rule in with_inner(unwrapped(optimizer)) if slices else ():
        require_elementwise(rule)

    trained = parameters_of(optimizer)
    if slices:
        chosen = _worth_slicing(model, trained, segment_size, exclude_layer or ())
        _require_no_state(optimizer, chosen)
    else:
        chosen = list({p.name: p for p in trained if not p.stop_gradient}.values())
    plan = plan_and_start(model, optimizer, topology, scaler, accumulate_steps, sequence_parallel)
    chosen = [p for p in chosen if not plan[p].is_expert and dtype_name(p) in SHARDED_DTYPES]
    staged = Staged(model, [])
    if slices:
        staged = SlicedTensors(model, chosen, topology, sync_comm)
    elif chosen:
        staged = ReducedTensors(model, chosen, topology, buffer_max_size)
    prepared = GroupShardedOptimizer(
        model, optimizer, plan, staged, knows_scaler=scaler is not None
    )
    if scaler is not None:
        unscale_these(
            scaler,
            prepared,
            prepared.true_gradients,
            also_in_step=True,
        )
    return staged.model, prepared, scaler


def _sharded_topology(group: fleet.Group | None, dp_group: fleet.Group | None) -> Topology:
    topology = Topology.current().sharded()
    if topology.sharding.size == 1:
        raise ValueError("group_sharded_parallel needs several data or sharding ranks")
    _require_members("group", group, topology.sharding)
    _require_members("dp_group", dp_group, topology.data)
    return topology


def _require_members(name: str, given: fleet.Group | None, ranks: Ranks) -> None:
    if not isinstance(given, fleet.Group | None):
        raise TypeError(f"{name} must be a paddle.distributed group or None, got {given!r}")
    members = list(ranks.members) if ranks.size > 1 else [paddle.distributed.get_rank()]
    if given is not None and list(given.ranks) != members:
        raise ValueError(
            f"{name} must hold the ranks {members}, got {given.ranks}; for another layout, start "
            "fleet with its sharding_degree and dp_degree"
        )


def _worth_slicing(
    model: nn.Layer, trained: list[Tensor], segment_size: int, excluded: Sequence[str | int]
) -> list[Tensor]:
    def stays_whole(layer: nn.Layer) -> bool:
        # Fleet gathers a layer's parameters around its call. An adapter is never called, and a
        # router's result would come back as a plain tuple.
        is_ours = isinstance(layer, Router | LoraAdapter)
        return is_ours or id(layer) in excluded or type(layer).__name__ in excluded

    layers = filter(stays_whole, model.sublayers(include_self=True))
    whole = {p.name for layer in layers for p in layer.parameters(include_sublayers=False)}
    known = {parameter.name for parameter in trained}
    large = (p for p in model.parameters() if math.prod(p.shape) > segment_size)
    return [p for p in large if p.name not in whole and (p.stop_gradient or p.name in known)]


def _require_no_state(optimizer: Any, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if slots_of(unwrapped(optimizer), parameter)[0]:
            raise ValueError(
                f"optimizer already keeps state for the whole of {parameter.name}, which stage 3 "
                "would cut: pass a new optimizer, and call load_checkpoint afterwards"
            )
