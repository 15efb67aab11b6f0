"""The insides of fleet: its groups, its settings, and its wrappers of models and optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.distributed.fleet.utils.mix_precision_utils import (
    MixPrecisionLayer,
    MixPrecisionOptimizer,
)

from .modes import in_to_static, is_called_from

__all__ = ["Group", "HybridParallelOptimizer", "MetaParallelBase", "PipelineLayer"]

OUR_WRAPPER = "paddle_moe_made"  # Set on those wrappers for stages 2 and 3 that spare the experts.


def hybrid_group() -> Any:
    """Return fleet's record of its groups, or None if it has not been started."""
    return getattr(fleet.fleet, "_hcg", None)


def hybrid_configs() -> Any:
    """Return the `hybrid_configs` that fleet was started with."""
    return fleet.fleet._user_defined_strategy.hybrid_configs


def sep_group(hybrid: Any) -> Group | None:
    """Return this rank's group under `sep_degree`, or None."""
    return hybrid.get_sep_parallel_group() if hybrid.get_sep_parallel_world_size() > 1 else None


def cp_group(hybrid: Any) -> Group | None:
    """The same under `cp_degree`, which only the topology of `ep_degree` knows."""
    size = getattr(hybrid, "get_context_parallel_world_size", lambda: 1)()
    return hybrid.get_context_parallel_group() if size > 1 else None


def is_handed_to_fleet() -> bool:
    """Say whether gradients recorded now would go to fleet, or to a wrapper like DataParallel."""
    if not paddle.in_dynamic_mode():
        return fleet.fleet._role_maker is not None and not in_to_static()
    wrappers = ("paddle.distributed.parallel", "paddle.distributed.fleet.meta_parallel")
    return bool(paddle.is_grad_enabled()) and (
        type(fleet.fleet.user_defined_optimizer) is not paddle.optimizer.Optimizer  # A placeholder.
        or is_called_from(wrappers)
    )


def model_wrappers(model: nn.Layer) -> list[nn.Layer]:
    """Return the wrappers, outermost first, and last the user's own model."""
    if vars(model).get(OUR_WRAPPER):
        return [model, *model_wrappers(model._layer)]
    kinds = (paddle.DataParallel, MetaParallelBase, MixPrecisionLayer)
    return [model, *model_wrappers(model._layers)] if isinstance(model, kinds) else [model]


def find_wrapper(kind: type | tuple[type, ...], model: nn.Layer) -> Any:
    """Return the outermost of those of a kind, or None."""
    return next((layer for layer in model_wrappers(model) if isinstance(layer, kind)), None)


def is_pipeline_stage(model: nn.Layer) -> bool:
    """Say whether it is one of several stages, and so may lack a kind of layer that others have."""
    hybrid = hybrid_group()
    has_stages = hybrid is not None and hybrid.get_pipe_parallel_world_size() > 1
    return has_stages and find_wrapper(PipelineLayer, model) is not None


def bypasses_step(optimizer: Any) -> bool:
    """Say whether a wrapper applies the plain optimizer's rule itself, never calling its `step`."""
    inner = vars(optimizer).get("_inner_opt")
    is_sharding = type(optimizer).__name__.startswith("DygraphShardingOptimizer")
    if is_sharding or isinstance(optimizer, MixPrecisionOptimizer):
        return True
    return inner is not None and bypasses_step(inner)


def pipeline_loss_divisor(model: nn.Layer) -> int:
    """Return what a pipeline divides each micro-batch's loss by; 1 without a pipeline."""
    for wrapper in model_wrappers(model)[:-1]:
        if hasattr(wrapper, "train_batch"):
            # With this set, it divides the gradients afterwards.
            delays = hybrid_configs()["pp_configs"].delay_scale_loss
            return 1 if delays else wrapper.accumulate_steps
    return 1


def tied_across_stages(model: nn.Layer) -> list[Tensor]:
    """Return this stage's copies of weights that another one holds too."""
    return [weight for weight, _ in _ties(model)]


def tied_to_an_earlier_stage(model: nn.Layer) -> list[Tensor]:
    """Return some of those. Paddle's own mark, `is_firstly_shared`, is never set in 3.3."""
    return [weight for weight, ranks in _ties(model) if dist.get_rank() != min(ranks)]


def _ties(model: nn.Layer) -> Iterator[tuple[Tensor, list[int]]]:
    pipeline = find_wrapper(PipelineLayer, model)
    for tie in pipeline.shared_comm.values() if pipeline is not None else ():
        names = tie["weight_attr"]
        for name in [names] if isinstance(names, str) else names:
            yield getattr(tie["layer"], name), tie["ranks"]


def split_axis(layer: nn.Layer, parameter: Tensor) -> int | None:
    """Return the axis along which tensor parallelism has cut a parameter, if that is known."""
    if hasattr(parameter, "split_axis"):
        return int(parameter.split_axis)
    if isinstance(layer, sequence_parallel_utils.ColumnSequenceParallelLinear):
        return len(parameter.shape) - 1
    return 0 if isinstance(layer, sequence_parallel_utils.RowSequenceParallelLinear) else None


def stop_reducing(wrapper: paddle.DataParallel) -> None:
    """Switch its reducer off for good."""
    wrapper.grad_need_sync = False


def update_parameters(optimizer: HybridParallelOptimizer, parameters: list[Tensor]) -> None:
    """Run fleet's step without its reductions. It keeps these parameters alike across ranks."""
    optimizer._step(parameters)


class OptimizerWrapper(HybridParallelOptimizer):
    """Passes all else on to the optimizer that it wraps. `train_batch` wants this base class."""

    def __init__(self, optimizer: Any) -> None:
        self._inner_opt = optimizer

    def _overflow_to_act_on(self, found: Any) -> Any:
        """Given whether a loss scaler found an overflow here, say whether to skip the step."""
        raise NotImplementedError

    def _set_auxiliary_var(self, key: str, value: Any) -> None:
        value = self._overflow_to_act_on(value) if key == "found_inf" else value
        self._inner_opt._set_auxiliary_var(key, value)


class StaticOptimizerWrapper:
    """The same for a static program."""

    def __init__(self, optimizer: Any) -> None:
        self._inner_opt = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner_opt, name)
