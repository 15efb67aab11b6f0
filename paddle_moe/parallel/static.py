"""Data-parallel training of a static program whose experts are spread."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor

from ..compat import revise_start
from ..ops import transport
from ..ops.ranks import Ranks
from .layout import Layout


class StaticExpertOptimizer:
    """Passes all but `minimize` on to the optimizer that it wraps."""

    def __init__(self, optimizer: paddle.optimizer.Optimizer, layout: Layout) -> None:
        self._inner_opt, self._layout = optimizer, layout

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
            for parameter, grad in self._inner_opt.backward(loss, startup, parameters, no_grad_set)
            if grad is not None
        ]
        return self._inner_opt._apply_optimize(loss, startup, gradients), gradients

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner_opt, name)

    def _copies(self, parameter: Tensor) -> Ranks:
        return self._layout.replicas.get(parameter.name, self._layout.topology.world)

    def _reduced(self, parameter: Tensor, grad: Tensor) -> Tensor:
        share = paddle.scale(grad, 1 / self._layout.topology.num_batches)
        copies = self._copies(parameter)
        return transport.sum_over_ranks(share, copies.id) if copies.size > 1 else share


def _from_first(copies: Ranks, value: Tensor) -> Tensor:
    return transport.sum_over_ranks(paddle.scale(value, float(copies.rank == 0)), copies.id)
