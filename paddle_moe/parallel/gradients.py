"""Where a parameter's gradient is kept."""

from __future__ import annotations

import paddle
from paddle import Tensor


def gradient_of(parameter: Tensor) -> Tensor:
    """Return `main_grad` or `grad`. A missing one is made of zeros, so that no rank sits out."""
    if hasattr(parameter, "main_grad"):
        if parameter.main_grad is None:
            parameter.main_grad = paddle.zeros_like(parameter, "float32")
        return parameter.main_grad
    if parameter._grad_ivar() is None:
        parameter._copy_gradient_from(paddle.zeros_like(parameter))
    return parameter._grad_ivar()
