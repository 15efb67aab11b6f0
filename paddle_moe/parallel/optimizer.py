"""The dygraph optimizer: fleet keeps the dense parameters, and never sees the experts'."""

from __future__ import annotations

import weakref
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.optimizer import Optimizer

from .._paddle import fleet
from .._paddle.optimizers import Gradients, parameters_of, unwrapped
from .._paddle.tensors import after_each_gradient
from ..routing.router import update_selection_bias
from .fleet.sharding import ExpertShards
from .gradients import find_gradient, gradient_of
from .plan import Plan
from .survey import Survey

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
        self._fleet = optimizer if isinstance(optimizer, fleet.HybridParallelOptimizer) else None
        self._all = parameters = parameters_of(optimizer)
        self._experts = plan.in_order([p for p in parameters if plan[p].is_expert])
        self._dense = [p for p in parameters if not plan[p].is_expert]
        self._shards = None
        if plan.topology.sharding.size > 1:
            self._shards = ExpertShards(optimizer, self._dense, self._experts, plan)
        self._averages_dense = self._take_over_averaging()
        self._survey = Survey(plan, parameters)
        self._is_reduced = self._watches_backward = False

    @paddle.no_grad()
    def step(self) -> None:
        """Reduce the gradients, update the parameters, and move any selection bias."""
        self._reduce()
        self._is_reduced = False
        if self._fleet is None:
            self._wrapped.step()
        else:
            fleet.update_parameters(self._fleet, self._dense)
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

    def clear_grad(self, *args: Any, **kwargs: Any) -> None:
        """As for any optimizer."""
        self._is_reduced = False
        self._wrapped.clear_grad(*args, **kwargs)

    @paddle.no_grad()
    def true_gradients(self) -> Gradients:
        """Reduce the gradients ahead of the step, and return those that this rank will apply."""
        self._reduce()
        self._refuse_further_backward_passes()
        updated = (p for p in parameters_of(unwrapped(self)) if not p.stop_gradient)
        return [(p, grad) for p in updated if (grad := find_gradient(p)) is not None]

    def _overflow_to_act_on(self, found: Any) -> Any:
        if not self._knows_scaler:
            raise RuntimeError(
                "the auxiliary losses must be scaled as the loss is: pass the scaler to "
                "paddle_moe.parallel.prepare(model, optimizer, scaler=scaler)"
            )
        world = self.plan.topology.world
        if world.size > 1:  # Each rank has seen only its own experts' gradients.
            found = (
                (found if isinstance(found, Tensor) else paddle.to_tensor(found))
                .astype("int32")
                .reshape([1])
            )
            dist.all_reduce(found, dist.ReduceOp.MAX, world.group)
            found = found.astype("bool")
        if self._is_reduced and found:  # No step will follow.
            self._is_reduced = False
        return found

    def _take_over_averaging(self) -> bool:
        """Say whether the dense gradients are ours to average, since no wrapper would."""
        if self.plan.topology.data.size == 1:
            return False
        if self._fleet is not None and not fleet.leaves_averaging_to_the_model(self._fleet):
            return False
        wrapper = fleet.find_wrapper(paddle.DataParallel, self._model)
        if wrapper is not None and any(hasattr(p, "main_grad") for p in self._dense):
            fleet.stop_reducing(wrapper)  # Its reducer knows only `grad`.
            return True
        return wrapper is None

    def _reduce(self) -> None:
        topology = self.plan.topology
        if self._is_reduced or topology.world.size == 1:
            return
        used = self._survey.take()
        for parameter in self.plan.in_order(used):
            self._scale_and_sum(parameter)
        dense = [parameter for parameter in used if not self.plan[parameter].is_expert]
        if self._averages_dense:
            fleet.average_in_buckets(dense, topology.data.group)
        elif self._fleet is not None:
            fleet.reduce_gradients(self._fleet, self._dense)
        self._is_reduced = True

    def _scale_and_sum(self, parameter: Tensor) -> None:
        grad, plan = gradient_of(parameter), self.plan[parameter]
        if plan.scale != 1:
            grad.scale_(plan.scale)
        if plan.summed_over.size == 1:
            return
        if plan.is_expert and self._shards is not None:
            dist.reduce(grad, self._shards.owners[parameter.name], group=plan.summed_over.group)
        else:
            dist.all_reduce(grad, group=plan.summed_over.group)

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
