"""The experts, with their weights' gradients added straight to fleet's float32 `main_grad`."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .library import run_op

_WEIGHTS = slice(2, 4)  # Among x, the scores and the parameters.
_WEIGHT_BITS = 0b1100


def has_main_grad(weights: list[Tensor]) -> bool:
    """Say whether some of the weights train, and all of those have a `main_grad`."""
    if not (hasattr(weights[0], "main_grad") or hasattr(weights[1], "main_grad")):
        return False
    trained = [weight for weight in weights if not weight.stop_gradient]
    return bool(trained) and all(hasattr(weight, "main_grad") for weight in trained)


class ExpertsIntoMainGrad(paddle.autograd.PyLayer):
    """Looks `main_grad` up during the backward pass: `clear_grad` may have replaced it by then."""

    @staticmethod
    def forward(
        context: Any, name: str, attributes: list[Any], ids: Tensor, counts: Any, *inputs: Tensor
    ) -> Tensor:
        """Run the experts operator `name` on x, the scores and the parameters."""
        y, *kept = run_op(name, [*inputs, ids, counts], attributes)
        context.attributes, context.weights = attributes, inputs[_WEIGHTS]
        context.no_grads = [None] if counts is None else [None, None]  # For the ids and counts.
        context.save_for_backward(*inputs, ids, *kept)
        return y

    @staticmethod
    def backward(context: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of each tensor given to `forward`, but for the weights'."""
        *inputs, ids, pre_activation, layout = context.saved_tensor()
        activation, _, portable, wanted = context.attributes
        wanted &= ~_WEIGHT_BITS
        sums = [_sum_of(weight) for weight in context.weights]
        grads = run_op(
            "paddle_moe_backprop_experts",
            [inputs, ids, pre_activation, layout, y_grad, *sums],
            [activation, portable, wanted],
        )
        kept = (grads[i] if wanted >> i & 1 else None for i in range(len(inputs)))
        return (*context.no_grads, *kept)


def _sum_of(weight: Tensor) -> Tensor | None:
    if weight.stop_gradient:
        return None
    if weight.main_grad is None:
        weight.main_grad = paddle.zeros_like(weight, "float32")
    return weight.main_grad
