"""Edges in the backward graph that no value of the forward pass follows."""

from __future__ import annotations

from collections.abc import Iterable

import paddle
from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from .operator import Operator

_LINK, _ATTACH_LOSS = Operator("link"), Operator("attach_loss")


@same_in_every_mode
def with_gradient_of(loss: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    """Return `x`, and give `loss` the gradient `scale`, one float32, when that gets its own."""
    return _ATTACH_LOSS(X=x, Loss=loss.sum().astype("float32").reshape([1]), Scale=scale)["Y"]


def linked(x: Tensor, others: Iterable[Tensor]) -> Tensor:
    """Return `x`, through a node that gives the others zero gradients if any of them trains."""
    trained = [other for other in others if not other.stop_gradient]
    if not trained or not paddle.is_grad_enabled():
        return x
    return _LINK(X=x, Others=trained, refusal="")["Y"]


def refusing_gradients(x: Tensor, reason: str) -> Tensor:
    """Return `x` such that a backward pass that reaches it raises RuntimeError."""
    x = recorded(x.detach())
    with paddle.enable_grad():
        return _LINK(X=x, Others=[x], refusal=reason)["Y"]


def recorded(x: Tensor) -> Tensor:
    """Return `x` such that whatever is computed from it gets a backward pass."""
    if x.stop_gradient:
        x = x.detach()
        x.stop_gradient = False
    return x
