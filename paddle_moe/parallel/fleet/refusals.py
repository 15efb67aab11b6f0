"""The settings under which training is not known to match one process's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn

from ..._paddle import group_sharded
from ..._paddle.fleet import (
    HybridParallelOptimizer,
    MetaParallelBase,
    bypasses_step,
    cp_group,
    find_wrapper,
    hybrid_configs,
    hybrid_group,
    sep_group,
)
from ..._paddle.fused_buffers import overlapping_pipeline
from ..._paddle.optimizers import clips_of, parameters_of, unwrapped, with_inner
from ...experts.bank import ExpertBank
from ...experts.fused import Experts

_REFUSED_SWITCHES = {
    "sharding_configs": ("free_grads_in_comm", "enable_fuse_optimizer_states"),
    "pp_configs": ("use_dualpipev",),
}
_FUSING_SWITCHES = ("split_param", "tensor_fusion", "comm_overlap")


def require_supported(model: nn.Layer, optimizer: Any, scaler: Any) -> None:
    """Raise ValueError, naming the first setting that is not supported."""
    for setting in _unsupported(model, optimizer, scaler):
        raise ValueError(f"paddle_moe.parallel.prepare does not support {setting}")


def require_stageable(model: nn.Layer, optimizer: Any) -> None:
    """The same for what only stages 2 and 3 do not support."""
    for setting in _unsupported_in_stages(model, optimizer):
        raise ValueError(f"paddle_moe.parallel.group_sharded_parallel does not support {setting}")


def _unsupported_in_stages(model: nn.Layer, optimizer: Any) -> Iterator[str]:
    if not paddle.in_dynamic_mode():
        yield "static programs"
    if (hybrid := hybrid_group()) is not None and hybrid.get_pipe_parallel_world_size() > 1:
        yield "pp_degree above 1; use stage 1"
    if find_wrapper((paddle.DataParallel, MetaParallelBase), model) is not None:
        yield "a model from fleet.distributed_model or DataParallel; pass your own"
    if isinstance(optimizer, HybridParallelOptimizer):
        yield "an optimizer from fleet.distributed_optimizer; pass your own"
    outer, *inner = with_inner(unwrapped(optimizer))
    subclasses = (kind for kind in type(outer).__mro__ if not kind.__module__.startswith("paddle."))
    has_own_step = any("step" in vars(kind) for kind in subclasses)
    if inner or has_own_step or isinstance(outer, paddle.optimizer.LBFGS):
        yield f"{type(outer).__name__}, whose own step would never be called"
    yield from _unsupported_with_overlap(model, "sharding stages 2 and 3")
    if not group_sharded.is_available():
        yield "CPUs, on which Paddle has no sharding stages 2 and 3; use stage 1"


def _unsupported(model: nn.Layer, optimizer: Any, scaler: Any) -> Iterator[str]:
    if any(type(part).__name__.startswith("GroupSharded") for part in (model, optimizer)):
        yield (
            "Paddle's own wrappers for sharding stages 2 and 3, which overwrite the experts: call "
            "paddle_moe.parallel.group_sharded_parallel in place of both functions"
        )
    if isinstance(getattr(optimizer, "user_defined_optimizer", None), paddle.optimizer.Optimizer):
        yield "fleet in static programs; use init_parallel_env"
    outer, *inner = with_inner(unwrapped(optimizer))
    if inner and (bypasses_step(optimizer) or not paddle.in_dynamic_mode()):
        yield (
            f"{type(outer).__name__} with sharding, MixPrecisionOptimizer or a static program, "
            f"where its {type(inner[0]).__name__} would never take a step"
        )
    if isinstance(getattr(outer, "inner_optimizer", None), HybridParallelOptimizer):
        yield f"{type(outer).__name__} around fleet's optimizer; let fleet wrap it instead"
    hybrid = hybrid_group()
    if hybrid is None:
        return
    configs = hybrid_configs()
    if configs.get("cp_degree", 1) > 1 and cp_group(hybrid) is None:
        yield "cp_degree without ep_degree, where fleet makes no group for it; use sep_degree"
    if sep_group(hybrid) is not None and overlapping_pipeline(model, "dp") is not None:
        yield "pp_configs.dp_comm_overlap with sep_degree, which it would average and not sum"
    if int(os.environ.get("FLAGS_shard_norm_align_dp", "0")):  # noqa: SIM112
        yield "FLAGS_shard_norm_align_dp"
    for section, switches in _REFUSED_SWITCHES.items():
        yield from (f"{section}.{s}" for s in switches if getattr(configs[section], s, False))
    is_sharded = hybrid.get_sharding_parallel_world_size() > 1
    if is_sharded:
        yield from _unsupported_with_sharding(optimizer, scaler)
    pipelines = overlapping_pipeline(model, "dp"), overlapping_pipeline(model, "sharding")
    if pipelines != (None, None) or (is_sharded and configs["sharding_configs"].comm_overlap):
        yield from _unsupported_with_overlap(model, "the comm_overlap switches")


def _unsupported_with_overlap(model: nn.Layer, overlap: str) -> Iterator[str]:
    # Fleet sends each buffer once it is full, and which experts are idle decides when that is.
    for name, layer in model.named_sublayers():
        is_own = isinstance(layer, ExpertBank) and not isinstance(layer, Experts)
        if is_own and not layer.placement.is_spread:
            yield (
                f"{overlap} with your own experts and no ep_group, as in {name}: "
                "the ranks could finish their gradients in different orders"
            )


def _unsupported_with_sharding(optimizer: Any, scaler: Any) -> Iterator[str]:
    hybrid, configs = hybrid_group(), hybrid_configs()
    sharding, pipeline = configs["sharding_configs"], configs["pp_configs"]
    has_stages = hybrid.get_pipe_parallel_world_size() > 1
    if sharding.comm_overlap and scaler is not None and scaler.is_enable():
        yield "sharding_configs.comm_overlap with a scaler, which unscales gradients in transit"
    if sharding.comm_overlap and has_stages:
        yield "sharding_configs.comm_overlap in a pipeline; use pp_configs.sharding_comm_overlap"
    if pipeline.sharding_comm_overlap and not has_stages:
        yield "pp_configs.sharding_comm_overlap outside a pipeline; use comm_overlap"
    for switch in _FUSING_SWITCHES if pipeline.dp_comm_overlap and has_stages else ():
        if getattr(sharding, switch):
            yield f"pp_configs.dp_comm_overlap with {switch}, since each wants buffers of its own"
    if sharding.split_param:
        ranks = hybrid.get_sharding_parallel_group().ranks
        for parameter in parameters_of(optimizer):
            color = getattr(parameter, "color", None)
            group = color.get("group") if isinstance(color, dict) else None
            if group is not None and group.ranks != ranks and not getattr(parameter, "no_sync", 0):
                yield f"split_param over the ranks {group.ranks}, as {parameter.name}'s color asks"


def splits_parameters() -> bool:
    """Say whether fleet's optimizer updates slices of the parameters."""
    hybrid = hybrid_group()
    is_sharded = hybrid is not None and hybrid.get_sharding_parallel_world_size() > 1
    return is_sharded and hybrid_configs()["sharding_configs"].split_param


def require_elementwise(optimizer: paddle.optimizer.Optimizer) -> None:
    """Refuse rules that use a whole tensor's norm, where a rank has only part of some."""
    whole_tensor = (paddle.optimizer.Lamb, paddle.optimizer.LBFGS, nn.ClipGradByNorm)
    for rule in (optimizer, *clips_of(optimizer)):
        if isinstance(rule, whole_tensor) or type(rule).__name__.startswith("Lars"):
            raise ValueError(
                f"{type(rule).__name__} uses the norm of each whole tensor, but with spread "
                "experts, split_param or stage 3 a rank has only part of some"
            )
