"""The settings under which training is not known to match one process's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn

from ..._paddle.fleet import HybridParallelOptimizer, bypasses_step, hybrid_configs, hybrid_group
from ..._paddle.optimizers import clips_of, unwrapped, with_inner

_FLEET_SWITCHES = {
    "sharding_configs": ("split_param", "tensor_fusion", "comm_overlap"),
    "pp_configs": ("dp_comm_overlap", "sharding_comm_overlap", "use_dualpipev"),
}


def require_supported(model: nn.Layer, optimizer: Any) -> None:
    """Raise ValueError, naming the first setting that is not supported."""
    for setting in _unsupported(model, optimizer):
        raise ValueError(f"paddle_moe.parallel.prepare does not support {setting}")


def _unsupported(model: nn.Layer, optimizer: Any) -> Iterator[str]:
    if any(type(part).__name__.startswith("GroupSharded") for part in (model, optimizer)):
        yield "sharding stages 2 and 3 (group_sharded_parallel); use fleet's sharding_degree"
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
    if max(hybrid.get_sep_parallel_world_size(), configs.get("cp_degree", 1)) > 1:
        yield "sep_degree or cp_degree above 1"
    if int(os.environ.get("FLAGS_shard_norm_align_dp", "0")):  # noqa: SIM112
        yield "FLAGS_shard_norm_align_dp"
    for section, switches in _FLEET_SWITCHES.items():
        for switch in switches:
            if getattr(configs[section], switch, False):
                yield f"{section}.{switch}, which fleet would apply to the experts too"


def require_elementwise(optimizer: paddle.optimizer.Optimizer) -> None:
    """Refuse rules that use a whole tensor's norm, since a rank holds only part of the experts'."""
    whole_tensor = (paddle.optimizer.Lamb, paddle.optimizer.LBFGS, nn.ClipGradByNorm)
    for rule in (optimizer, *clips_of(optimizer)):
        if isinstance(rule, whole_tensor) or type(rule).__name__.startswith("Lars"):
            raise ValueError(
                f"{type(rule).__name__} uses the norm of each whole tensor, but a rank holds only "
                "part of the experts'"
            )
