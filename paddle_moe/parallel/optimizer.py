"""The dygraph optimizer: fleet keeps the dense parameters, and never sees the experts'."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_optimizers import HybridParallelOptimizer
from paddle.distributed.fleet.utils.hybrid_parallel_util import (
    fused_allreduce_gradients_with_group,
    obtain_optimizer_parameters_list,
)
from paddle.distributed.parallel import sync_params_buffers

from ..router import update_selection_bias
from .gradients import gradient_of
from .layout import Layout
from .sharding import ExpertShards
from .wrappers import find, model_wrappers


class ExpertOptimizer(HybridParallelOptimizer):
    """Passes all else on to the optimizer that it wraps. `train_batch` wants this base class."""

    def __init__(
        self, model: nn.Layer, optimizer: Any, layout: Layout, *, knows_scaler: bool
    ) -> None:
        self._inner_opt, self._model, self._layout = optimizer, model, layout
        self._knows_scaler = knows_scaler
        self._fleet = optimizer if isinstance(optimizer, HybridParallelOptimizer) else None
        parameters = obtain_optimizer_parameters_list(optimizer)
        self._experts = [p for p in parameters if p.name in layout.replicas]
        self._dense = [p for p in parameters if p.name not in layout.replicas]
        self._shards = None
        if layout.topology.sharding.size > 1:
            self._shards = ExpertShards(optimizer._inner_opt, self._dense, self._experts, layout)
        self._averages_dense = self._take_over_averaging()

        with paddle.no_grad():
            for parameter in model.parameters():
                replicas = layout.replicas.get(parameter.name)
                if replicas is not None and replicas.size > 1:
                    dist.broadcast(parameter, replicas.members[0], replicas.group)

    @paddle.no_grad()
    def step(self) -> None:
        """Reduce the gradients, update the parameters, and move any selection bias."""
        self._reduce_experts()
        self._reduce_dense()
        if self._fleet is None:
            self._inner_opt.step()
        else:
            self._fleet._step(self._dense)
        if self._shards is not None:
            self._shards.broadcast()
        update_selection_bias(self._model)

    def minimize(
        self,
        loss: Tensor,
        startup_program: None = None,
        parameters: None = None,
        no_grad_set: None = None,
    ) -> tuple[list[Any], list[Any]]:
        """Take a step with the gradients that `loss.backward()` left."""
        if parameters is not None or no_grad_set is not None:
            raise ValueError("parameters and no_grad_set must be None; set stop_gradient instead")
        self.step()
        return [], []

    def _set_auxiliary_var(self, key: str, value: Any) -> None:
        # How a scaler reports overflow. Each rank has seen only its own experts' gradients.
        world = self._layout.topology.world
        if key == "found_inf" and not self._knows_scaler:
            raise RuntimeError(
                "the auxiliary losses must be scaled as the loss is: pass the scaler to "
                "paddle_moe.parallel.prepare(model, optimizer, scaler=scaler)"
            )
        if key == "found_inf" and world.size > 1:
            found = paddle.to_tensor(value).astype("int32").reshape([1])
            dist.all_reduce(found, dist.ReduceOp.MAX, world.group)
            value = found.astype("bool")
        self._inner_opt._set_auxiliary_var(key, value)

    def _take_over_averaging(self) -> bool:
        """Say whether the dense gradients are ours to average, since no wrapper would."""
        data = self._layout.topology.data
        if data.size == 1 or (self._fleet is not None and not self._fleet._use_dp_mode):
            return False
        wrapper = find(paddle.DataParallel, model_wrappers(self._model))
        if wrapper is None:
            sync_params_buffers(self._model, data.group, data.members[0], fuse_params=False)
            return True
        if any(hasattr(parameter, "main_grad") for parameter in self._dense):
            wrapper.grad_need_sync = False  # Its reducer knows only `grad`.
            return True
        return False

    def _reduce_experts(self) -> None:
        for parameter in _trained(self._experts):
            grad, replicas = gradient_of(parameter), self._layout.replicas[parameter.name]
            grad.scale_(1 / self._layout.topology.num_batches)
            if replicas.size > 1 and self._shards is not None:
                dist.reduce(grad, self._shards.owners[parameter.name], group=replicas.group)
            elif replicas.size > 1:
                dist.all_reduce(grad, group=replicas.group)

    def _reduce_dense(self) -> None:
        topology, dense = self._layout.topology, _trained(self._dense)
        for parameter in dense:
            if parameter.name in self._layout.split_names:
                dist.all_reduce(gradient_of(parameter), group=topology.tensor.group)
            elif self._averages_dense:
                gradient_of(parameter)
        if self._averages_dense:
            fused_allreduce_gradients_with_group(dense, topology.data.group)
        elif self._fleet is not None:
            self._fleet._hybrid_sync_grad(self._dense)


def _trained(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not parameter.stop_gradient]
