"""Where a parameter's gradient is kept."""

from __future__ import annotations

import paddle
from paddle import Tensor


def find_gradient(parameter: Tensor) -> Tensor | None:
    """Return `main_grad` or `grad`, if there is one."""
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad


def gradient_of(parameter: Tensor) -> Tensor:
    """The same, but a missing one is made of zeros, so that this rank need not sit out."""
    if find_gradient(parameter) is None:
        if hasattr(parameter, "main_grad"):
            parameter.main_grad = paddle.zeros_like(parameter, "float32")
        else:
            parameter.grad = paddle.zeros_like(parameter)
    return find_gradient(parameter)
