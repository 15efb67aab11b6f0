"""The one call that makes a distributed script train its experts as one process would."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from .._paddle import fleet
from .._paddle.layers import state_of
from .._paddle.modes import eagerly
from .._paddle.optimizers import (
    follow_scale,
    parameters_of,
    replace_clips,
    unscale_these,
    unwrapped,
    with_inner,
)
from .._paddle.tensors import has_values
from ..checks import require_count, require_flag, require_layer
from ..dispatch.layer_plan import PlannedLayer
from ..ops.ranks import within_reach
from ..routing.aux_loss import set_aux_loss_scale
from .clip import GlobalNormClip
from .fleet.refusals import require_elementwise, require_supported, splits_parameters
from .optimizer import ExpertOptimizer
from .plan import Plan, make_plan
from .static import StaticExpertOptimizer
from .topology import Topology


def prepare(
    model: nn.Layer,
    optimizer: Any,
    *,
    scaler: paddle.amp.GradScaler | None = None,
    accumulate_steps: int | None = None,
    sequence_parallel: bool = False,
) -> Any:
    """Set `model` up for the current ranks, and return the optimizer to use from here on.

    Call it once, on every rank, after `fleet.distributed_model` and `fleet.distributed_optimizer`
    if you use those. In a static program, call it before `minimize`.

    Args:
        model: Wrapped by fleet or `DataParallel`, or not at all.
        optimizer: Wrapped by fleet, or plain.
        scaler: Your loss scaler, if you have one. The auxiliary losses follow its scale.
        accumulate_steps: What you divide each micro-batch's loss by. By default 1, or what a
            pipeline divides it by.
        sequence_parallel: Whether the MoE layers' input is cut evenly along its first axis among
            the tensor-parallel ranks.
    """
    check_arguments(model, optimizer, scaler, accumulate_steps, sequence_parallel)
    with eagerly():
        topology = Topology.current()
    _require_wrapped(model, optimizer, topology)
    plan = plan_and_start(model, optimizer, topology, scaler, accumulate_steps, sequence_parallel)
    if not paddle.in_dynamic_mode():
        return StaticExpertOptimizer(optimizer, plan)
    prepared = ExpertOptimizer(model, optimizer, plan, knows_scaler=scaler is not None)
    # Even fleet's scaler knows of `main_grad` only within its `step`.
    if scaler is not None and any(hasattr(p, "main_grad") for p in parameters_of(prepared)):
        unscale_these(scaler, prepared, prepared.true_gradients, also_in_step=False)
    return prepared


def check_arguments(
    model: nn.Layer,
    optimizer: Any,
    scaler: paddle.amp.GradScaler | None,
    accumulate_steps: int | None,
    sequence_parallel: bool,
) -> None:
    """Raise unless `prepare` can work with these, and with fleet's settings."""
    require_layer("model", model)
    require_flag("sequence_parallel", sequence_parallel)
    if isinstance(optimizer, ExpertOptimizer | StaticExpertOptimizer):
        raise ValueError("optimizer has been prepared already")
    if not isinstance(scaler, paddle.amp.AmpScaler | None):
        raise TypeError(f"scaler must be a paddle.amp.GradScaler or None, got {scaler!r}")
    if accumulate_steps is not None:
        require_count("accumulate_steps", accumulate_steps, 2**31 - 1)
    if not paddle.in_dynamic_mode() and (scaler, accumulate_steps) != (None, None):
        raise ValueError(
            "scaler and accumulate_steps are for dygraph mode; in a static program, call "
            "set_aux_loss_scale before the layers"
        )
    require_supported(model, optimizer, scaler)


def plan_and_start(
    model: nn.Layer,
    optimizer: Any,
    topology: Topology,
    scaler: paddle.amp.GradScaler | None,
    accumulate_steps: int | None,
    sequence_parallel: bool,
) -> Plan:
    """Do all of `prepare`'s work but for wrapping the optimizer."""
    rules, is_static = with_inner(unwrapped(optimizer)), not paddle.in_dynamic_mode()
    trained = [] if is_static else parameters_of(optimizer)
    with eagerly():
        plan = make_plan(model, trained, topology, sequence_parallel=sequence_parallel)
    for rule in rules if plan.has_spread_experts or splits_parameters() else ():
        require_elementwise(rule)

    for layer in model.sublayers(include_self=True):
        if isinstance(layer, PlannedLayer):
            layer.follow_plan(plan.for_layers)
    for rule in rules if topology.world.size > 1 else ():
        replace_clips(rule, lambda clip: _across_ranks(clip, plan))
    if is_static:
        return plan
    if topology.world.size > 1:
        _start_alike([*state_of(model).values(), *trained], plan)
    steps = accumulate_steps or fleet.pipeline_loss_divisor(model)
    if scaler is None:
        set_aux_loss_scale(model, 1 / steps)
    else:
        follow_scale(scaler, lambda scale: set_aux_loss_scale(model, scale / steps))
    return plan


def _require_wrapped(model: nn.Layer, optimizer: Any, topology: Topology) -> None:
    if topology.data.size == topology.world.size:
        return
    if not isinstance(optimizer, fleet.HybridParallelOptimizer):
        raise ValueError("optimizer must be the result of fleet.distributed_optimizer")
    if fleet.find_wrapper(fleet.MetaParallelBase, model) is None:
        raise ValueError("model must be the result of fleet.distributed_model")


def _across_ranks(clip: Any, plan: Plan) -> Any:
    def counts_here(parameter: paddle.Tensor) -> bool:
        known = plan.tensors.get(parameter.name)  # A static program may have others.
        return plan.topology.world.rank == 0 if known is None else known.counts_in_norm

    if not isinstance(clip, nn.ClipGradByGlobalNorm | GlobalNormClip):
        return clip
    return GlobalNormClip(clip.clip_norm, plan.topology.world, counts_here)


@paddle.no_grad()
def _start_alike(tensors: list[paddle.Tensor], plan: Plan) -> None:
    """Give every copy the first one's values, which may have changed since any wrapper did."""
    tensors = [tensor for tensor in plan.in_order(tensors) if 0 not in tensor.shape]
    lazy = [plan[tensor].key for tensor in tensors if not has_values(tensor)]
    for key in (key for keys in plan.topology.gather(lazy[:1]) for key in keys):
        raise ValueError(f"{key} was made under LazyGuard: call its initialize() before prepare")
    for tensor in tensors:
        for ranks in plan[tensor].copies:
            if ranks.size > 1:
                with within_reach(ranks, tensor) as (reached,):
                    dist.broadcast(reached, ranks.members[0], ranks.group)
