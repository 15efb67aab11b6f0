"""The one call that makes a distributed script train its experts as one process would."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet

from ..checks import require_count, require_flag, require_layer
from ..compat import eagerly
from .clip import GlobalNormClip
from .layout import Layout
from .loss_scale import follow_loss_scale
from .optimizer import ExpertOptimizer
from .refusals import require_elementwise, require_supported
from .static import StaticExpertOptimizer
from .topology import Topology
from .wrappers import find, model_wrappers, optimizer_wrappers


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
    require_supported(model, optimizer)
    plain = optimizer_wrappers(optimizer)[-1]
    with eagerly():
        topology = Topology.current()
        _require_wrapped(model, optimizer, topology)
        layout = Layout(model, topology, sequence_parallel)
        if any(topology.gather(bool(layout.replicas))):
            require_elementwise(plain)
    if topology.world.size > 1:
        _replace_clips(plain, layout)
    if not paddle.in_dynamic_mode():
        return StaticExpertOptimizer(optimizer, layout)
    follow_loss_scale(model, scaler, accumulate_steps)
    return ExpertOptimizer(model, optimizer, layout, knows_scaler=scaler is not None)


def _require_wrapped(model: nn.Layer, optimizer: Any, topology: Topology) -> None:
    if topology.data.size == topology.world.size:
        return
    if not isinstance(optimizer, fleet.meta_optimizers.HybridParallelOptimizer):
        raise ValueError("optimizer must be the result of fleet.distributed_optimizer")
    if find(fleet.meta_parallel.meta_parallel_base.MetaParallelBase, model_wrappers(model)) is None:
        raise ValueError("model must be the result of fleet.distributed_model")


def _replace_clips(optimizer: paddle.optimizer.Optimizer, layout: Layout) -> None:
    def replacement(clip: Any) -> Any:
        while "_clip" in getattr(clip, "__dict__", {}):  # Fleet wraps the user's.
            clip = clip._clip
        if not isinstance(clip, nn.ClipGradByGlobalNorm | GlobalNormClip):
            return clip
        return GlobalNormClip(clip.clip_norm, layout.topology.world, layout.is_first_copy)

    optimizer._grad_clip = replacement(optimizer._grad_clip)
    for group in optimizer._param_groups or []:
        if isinstance(group, dict) and "grad_clip" in group:
            group["grad_clip"] = replacement(group["grad_clip"])
