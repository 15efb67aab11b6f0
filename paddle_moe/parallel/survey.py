"""What the ranks must know of each other's gradients before they reduce them."""

from __future__ import annotations

import math
import weakref

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.tensors import after_each_gradient, dtype_name
from ..ops.collectives import shake_hands, sum_over_ranks
from .gradients import Usage
from .plan import Plan


class Survey:
    """Finds the parameters that any rank has a gradient for. One process would skip the others."""

    def __init__(self, plan: Plan, parameters: list[Tensor], usage: Usage) -> None:
        self._plan, self._candidates, self._usage = plan, parameters, usage
        self._probe = _Probe([p for p in parameters if plan[p].is_expert])

    def take(self) -> list[Tensor]:
        """Return those. If the ranks do not fit together, all raise before anything changes."""
        plan, world = self._plan, self._plan.topology.world
        for ranks in plan.ep_groups:  # A peer may be in a backward pass that this rank left out.
            shake_hands("the optimizer's step", ranks.id)
        trained = [parameter for parameter in self._candidates if not parameter.stop_gradient]
        own = np.zeros(2 * len(plan.num_copies) + 2 * world.size)
        trains, has_gradient, measured, factors = _parts(own, plan)
        for parameter in trained:
            trains[plan[parameter].index] = 1
            has_gradient[plan[parameter].index] = self._usage.has_gradient(parameter)
        if (factor := self._probe.take_factor()) is not None:
            measured[world.rank], factors[world.rank] = 1, factor

        total = sum_over_ranks(paddle.to_tensor(own), world.id).numpy()
        trains, has_gradient, measured, factors = _parts(total, plan)
        if any((trains > 0) & (trains < plan.num_copies)):
            self._refuse_partly_frozen(trains)
        _require_scaled_alike(factors[measured > 0])
        return [parameter for parameter in trained if has_gradient[plan[parameter].index]]

    def forget_sizes(self) -> None:
        """Note that the gradients are about to change for a good reason."""
        self._probe.take_factor()

    def _refuse_partly_frozen(self, trains: np.ndarray) -> None:
        plan = self._plan
        keys = [
            t.key for t in plan.tensors.values() if 0 < trains[t.index] < plan.num_copies[t.index]
        ]
        raise ValueError(
            f"{keys[0] if keys else 'a parameter'} is trained on only some of the ranks that hold "
            "it, so its copies would drift apart"
        )


class _Probe:
    """Measures what was done to one expert gradient between the backward pass and the step."""

    _MOST_ELEMENTS = 2**20

    def __init__(self, experts: list[Tensor]) -> None:
        # Unscaling a float16 gradient loses its small values, and more on one rank than another.
        suitable = (p for p in experts if not p.stop_gradient and dtype_name(p) != "float16")
        self._parameter, self._after_backward = next(suitable, None), None
        if self._parameter is not None:
            measure = weakref.WeakMethod(self._measure)
            after_each_gradient(self._parameter, lambda: (measure() or (lambda: None))())

    def take_factor(self) -> float | None:
        before, now, self._after_backward = self._after_backward, self._size(), None
        if before is None or now is None or not 0 < before.item() < math.inf:
            return None
        return now.item() / before.item()

    def _measure(self) -> None:
        self._after_backward = self._size()

    def _size(self) -> Tensor | None:
        grad = None if self._parameter is None else self._parameter.grad
        if grad is None:
            return None
        return grad.detach().reshape([-1])[: self._MOST_ELEMENTS].astype("float32").abs().sum()


def _parts(values: np.ndarray, plan: Plan) -> list[np.ndarray]:
    return np.split(
        values, np.cumsum([len(plan.num_copies), len(plan.num_copies), plan.topology.world.size])
    )


def _require_scaled_alike(factors: np.ndarray) -> None:
    if len(factors) > 1 and factors.max() > 1.005 * factors.min():
        raise RuntimeError(
            f"since the backward pass, the ranks have scaled their gradients by different factors, "
            f"from {factors.min():.3g} to {factors.max():.3g}. paddle.nn.utils.clip_grad_norm_ "
            "does that, since it sees one rank's experts: call "
            "paddle_moe.parallel.clip_grad_norm_(optimizer, max_norm) instead"
        )
