"""The dygraph optimizer: fleet keeps the dense parameters, and never sees the experts'."""

from __future__ import annotations

import weakref
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from .._paddle import fleet
from .._paddle.fused_buffers import (
    keep_gradients_in_place,
    overlap_only,
    overlapping_pipeline,
    parameters_in,
)
from .._paddle.optimizers import Gradients, parameters_of, unwrapped
from .._paddle.tensors import after_each_gradient
from ..experts.sharded_state import derived_state
from ..ops.ranks import within_reach
from ..routing.router import Router, update_selection_bias
from .buckets import Route, sum_in_buckets
from .fleet.sharding import ShardedGradients, Shards
from .gradients import Usage, find_gradient, gradient_of
from .plan import Plan
from .survey import Survey
from .trainer import ExpertTrainer

# By the plain optimizer, which a script may well hand to a checkpoint in place of the prepared one.
_plans: weakref.WeakKeyDictionary[Optimizer, Plan] = weakref.WeakKeyDictionary()


def plan_followed_by(optimizer: Optimizer) -> Plan | None:
    """Return the plan that a plain optimizer was prepared with, if it was."""
    return _plans.get(optimizer)


class ExpertOptimizer(fleet.OptimizerWrapper):
    """What `prepare` returns. It passes all else on to the optimizer that it wraps."""

    def __init__(self, model: nn.Layer, optimizer: Any, plan: Plan, *, knows_scaler: bool) -> None:
        super().__init__(optimizer)
        self.plan, self._model, self._wrapped = plan, model, optimizer
        _plans[unwrapped(optimizer)] = plan
        self._knows_scaler = knows_scaler
        layers = model.sublayers(include_self=True)
        self._global_loads = [layer.global_load for layer in layers if isinstance(layer, Router)]
        self._fleet = optimizer if isinstance(optimizer, fleet.HybridParallelOptimizer) else None
        self._all = parameters = parameters_of(optimizer)
        self._experts = plan.in_order([p for p in parameters if plan[p].is_expert])
        self._dense = [p for p in parameters if not plan[p].is_expert]
        self._shards: ShardedGradients | None = None
        self._fused = self._overlapped_over_data()
        self._averaged_by_us = self._take_over_averaging() - {p.name for p in self._fused}
        self._usage = self._share_out()
        self._survey = Survey(plan, parameters, self._usage)
        self._is_reduced = self._watches_backward = False
        self.expert_trainer = ExpertTrainer(self, model, self._survey)

    @paddle.no_grad()
    def step(self) -> None:
        """Reduce the gradients, update the parameters, and move any selection bias."""
        self._reduce()
        self._is_reduced = False
        self._apply_rule()
        update_selection_bias(self._model)
        self._end_batch()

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

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """As for any optimizer."""
        self._is_reduced = False
        self._end_batch()
        self._clear(set_to_zero)
        if not set_to_zero:
            self._usage.forget()

    def sharded_state_dict(self, model_sharded_state_dict: dict[str, Any]) -> dict[str, Any]:
        """As for `AdamW`, leaving out the experts' spare rows."""
        return derived_state(self._wrapped.sharded_state_dict, model_sharded_state_dict)

    @paddle.no_grad()
    def true_gradients(self) -> Gradients:
        """Reduce the gradients ahead of the step, and return those that this rank will apply."""
        self._reduce()
        self._refuse_further_backward_passes()
        if self._shards is not None:
            return self._shards.gradients()
        trained = (p for p in self._all if not p.stop_gradient)
        return [(p, grad) for p in trained if (grad := find_gradient(p)) is not None]

    def _share_out(self) -> Usage:
        """Decide which rank updates what. Stages 2 and 3 differ in this and the next two."""
        if self.plan.topology.sharding.size > 1:
            pipeline = overlapping_pipeline(self._model, "sharding")
            self._shards = Shards(self._wrapped, self._dense, self._experts, self.plan, pipeline)
            self._fused += self._shards.fused
        keep_gradients_in_place(self._fused)
        return Usage(self._fused)

    def _apply_rule(self) -> None:
        if self._fleet is None:
            self._wrapped.step()
        else:
            fleet.update_parameters(self._fleet, self._dense)

    def _clear(self, set_to_zero: bool) -> None:
        if isinstance(self._shards, Shards):
            self._shards.allow_clearing()
        self._wrapped.clear_grad(set_to_zero)
        keep_gradients_in_place(self._fused)

    def _overflow_to_act_on(self, found: Any) -> Any:
        if not self._knows_scaler:
            raise RuntimeError(
                "the auxiliary losses must be scaled as the loss is: pass the scaler to "
                "paddle_moe.parallel.prepare(model, optimizer, scaler=scaler)"
            )
        self._end_batch()  # An overflow skips `step`.
        world = self.plan.topology.world
        if world.size > 1:  # Each rank has seen only its own experts' gradients.
            found = (
                (found if isinstance(found, Tensor) else paddle.to_tensor(found))
                .astype("int32")
                .reshape([1])
            )
            with within_reach(world, found) as (reached,):
                dist.all_reduce(reached, dist.ReduceOp.MAX, world.group)
            found = found.astype("bool")
        if self._is_reduced and found:  # No step will follow.
            self._is_reduced = False
        return found

    def _end_batch(self) -> None:
        for load in self._global_loads:
            load.reset()

    def _overlapped_over_data(self) -> list[Tensor]:
        """Have a pipeline with `dp_comm_overlap` average only dense gradients, and say whose."""
        if (pipeline := overlapping_pipeline(self._model, "dp")) is None:
            return []
        return parameters_in(overlap_only(pipeline, self._wrapped, self._dense))

    def _take_over_averaging(self) -> set[str]:
        """Name the dense parameters, unless `DataParallel` averages their gradients."""
        wrapper = fleet.find_wrapper(paddle.DataParallel, self._model)
        if wrapper is not None and any(hasattr(p, "main_grad") for p in self._dense):
            fleet.stop_reducing(wrapper)  # Its reducer knows only `grad`.
        elif wrapper is not None or self.plan.topology.data.size == 1:
            return set()
        return {parameter.name for parameter in self._dense}

    def _reduce(self) -> None:
        plan, shards = self.plan, self._shards
        if self._is_reduced or plan.topology.world.size == 1:
            return
        used = plan.in_order(self._survey.take())
        dense = [parameter for parameter in used if not plan[parameter].is_expert]
        experts = [parameter for parameter in used if plan[parameter].is_expert]
        for parameter in experts:
            if plan[parameter].scale != 1:
                gradient_of(parameter).scale_(plan[parameter].scale)
        if shards is None:
            self._sum_as_planned([(parameter, gradient_of(parameter)) for parameter in used])
            self._average([(parameter, gradient_of(parameter)) for parameter in dense])
        else:
            shards.reduce(dense, experts)
            self._sum_as_planned(shards.dense_gradients())
            self._average(shards.dense_gradients())
        self.expert_trainer.sum_over_copies(experts)
        self._is_reduced = True

    def _sum_as_planned(self, gradients: Gradients) -> None:
        sum_in_buckets((grad, Route(self.plan[p].summed_over)) for p, grad in gradients)

    def _average(self, gradients: Gradients) -> None:
        ranks = self.plan.topology.data
        grads = [grad for parameter, grad in gradients if parameter.name in self._averaged_by_us]
        sum_in_buckets((grad.scale_(1 / ranks.size), Route(ranks)) for grad in grads)
        sum_in_buckets((grad, Route(self.plan.topology.segments)) for _, grad in gradients)

    def _refuse_further_backward_passes(self) -> None:
        def refuse() -> None:
            if (optimizer := this()) is not None and optimizer.is_reduced():
                raise RuntimeError(
                    "grad_norm or clip_grad_norm_ has reduced the gradients, so no backward pass "
                    "can add to them: call optimizer.step() or optimizer.clear_grad() first"
                )

        this = weakref.ref(self)
        for parameter in () if self._watches_backward else self._all:
            if not parameter.stop_gradient:
                after_each_gradient(parameter, refuse)
        self._watches_backward = True

    def is_reduced(self) -> bool:
        """Say whether the gradients have been reduced since the last step."""
        return self._is_reduced
