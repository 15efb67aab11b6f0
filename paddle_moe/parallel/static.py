"""Data-parallel training of a static program whose experts are spread."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.fleet import StaticOptimizerWrapper
from .._paddle.initializers import revise_start
from .._paddle.optimizers import append_update
from ..ops.collectives import sum_over_ranks
from ..ops.ranks import Ranks
from .plan import Plan


class StaticExpertOptimizer(StaticOptimizerWrapper):
    """Passes all but `minimize` on to the optimizer that it wraps."""

    def __init__(self, optimizer: paddle.optimizer.Optimizer, plan: Plan) -> None:
        super().__init__(optimizer)
        self._wrapped, self._plan = optimizer, plan

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """Add the backward pass, the reductions and the update, and start all copies alike."""
        startup = startup_program or paddle.static.default_startup_program()
        for parameter in loss.block.program.global_block().all_parameters():
            if (copies := self._copies(parameter)).size > 1:
                revise_start(startup, parameter.name, functools.partial(_from_first, copies))
        gradients = [
            (parameter, self._reduced(parameter, grad))
            for parameter, grad in self._wrapped.backward(loss, startup, parameters, no_grad_set)
            if grad is not None
        ]
        return append_update(self._wrapped, loss, startup, gradients), gradients

    def _copies(self, parameter: Tensor) -> Ranks:
        plan = self._plan.tensors.get(parameter.name)
        return plan.summed_over if plan and plan.is_expert else self._plan.topology.world

    def _reduced(self, parameter: Tensor, grad: Tensor) -> Tensor:
        share = paddle.scale(grad, 1 / self._plan.topology.num_batches)
        copies = self._copies(parameter)
        return sum_over_ranks(share, copies.id) if copies.size > 1 else share


def _from_first(copies: Ranks, value: Tensor) -> Tensor:
    return sum_over_ranks(paddle.scale(value, float(copies.rank == 0)), copies.id)
