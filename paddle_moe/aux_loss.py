"""The factor on the auxiliary-loss gradient that a plain call of a layer adds by itself."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .buffers import WithFixedBuffers
from .checks import require_factor, require_layer
from .compat import TENSOR_TYPES, same_in_every_mode
from .ops.precision import compute_dtype


class WithAuxLoss(WithFixedBuffers):
    """A layer that may add an auxiliary loss's gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._loss_scale_is_set = False

    def _expect_aux_loss(self) -> None:
        self._add_fixed("_loss_scale", 1, 1.0, "float32", saved=False)

    def _loss_scale_for(self, x: Tensor) -> Tensor:
        scale = self._fixed["_loss_scale"]
        return scale if self._loss_scale_is_set else _unless_float16(scale, x)


def with_gradient_of(loss: Tensor, scale: Tensor, scores: Tensor) -> Tensor:
    """Pass `scores` on, and give `loss` the gradient `scale` when they get theirs."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError(
            "the loss of your own router is added in dygraph mode only; call the layer with "
            "return_aux=True, and add that loss to yours"
        )
    # Not a PyLayer, on which a second backward pass crashes Paddle.
    link = loss.clone()
    link.register_hook(lambda grad: scale.astype(grad.dtype).reshape(grad.shape))
    never = paddle.zeros_like(scores, "bool")
    return paddle.where(never, link.sum().astype(scores.dtype), scores)


def set_aux_loss_scale(model: nn.Layer, scale: float | Tensor) -> None:
    """Set the factor on the auxiliary-loss gradient that plain `moe(x)` calls add.

    In a static program, call this before the layers. A tensor is then read at every run.

    Args:
        model: A layer; every router within it is set.
        scale: The gradient that your main loss gets: the loss scale divided by the number of
            accumulation steps. A number, or a tensor of one element.
    """
    require_layer("model", model)
    if not isinstance(scale, TENSOR_TYPES):
        scale = paddle.full([1], require_factor("scale", scale), "float32")
    elif any(size != 1 for size in scale.shape):
        raise ValueError(f"scale must have one element, got shape {list(scale.shape)}")
    value = scale.detach().astype("float32").reshape([1])
    for layer in model.sublayers(include_self=True):
        if not isinstance(layer, WithAuxLoss) or "_loss_scale" not in layer._fixed:
            continue
        if paddle.in_dynamic_mode():  # In place, for the sake of traced programs and CUDA graphs.
            layer._fixed["_loss_scale"].copy_(value, False)
        else:
            layer._fixed["_loss_scale"] = paddle.assign(value)
        layer._loss_scale_is_set = True


@same_in_every_mode
def _unless_float16(assumed_scale: Tensor, x: Tensor) -> Tensor:
    if isinstance(x, TENSOR_TYPES) and paddle.is_grad_enabled() and compute_dtype(x) == "float16":
        raise RuntimeError(
            "float16 training scales the loss, and the balance loss must be scaled alike: call "
            "paddle_moe.set_aux_loss_scale(model, scale) before each step, or call the layer with "
            "return_aux=True and add that loss to yours"
        )
    return assumed_scale
