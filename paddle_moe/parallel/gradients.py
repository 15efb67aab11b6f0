"""Where a parameter's gradient is kept, and whether it has one."""

from __future__ import annotations

import functools

import paddle
from paddle import Tensor

from .._paddle.tensors import after_each_gradient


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


def counted_parts(parameter: Tensor, gradient: Tensor) -> list[Tensor]:
    """Return what the norm takes of it. Of an expert with several copies, only the first counts."""
    runs = getattr(parameter, "counted_rows", None)
    return [gradient] if runs is None else [gradient[run.start : run.stop] for run in runs]


class Usage:
    """Tells a gradient from the zeros that a fused buffer gives even an unused parameter."""

    def __init__(self, fused: list[Tensor]) -> None:
        self._fused = {parameter.name for parameter in fused}
        self._unused = set(self._fused)
        for parameter in fused:
            after_each_gradient(parameter, functools.partial(self._unused.discard, parameter.name))

    def has_gradient(self, parameter: Tensor) -> bool:
        """Say whether it would have one without such buffers."""
        if (grad := find_gradient(parameter)) is None:
            return False
        # A script, or a stage that shares the weight, may have written one.
        if parameter.name in self._unused and grad.astype("float32").abs().sum().item() != 0:
            self._unused.discard(parameter.name)
        return parameter.name not in self._unused

    def forget(self) -> None:
        """Note that all gradients have been removed."""
        self._unused.update(self._fused)
