"""The factor on the auxiliary-loss gradient that a plain call of a layer adds by itself."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .._paddle.layers import WithFixedBuffers
from .._paddle.modes import same_in_every_mode
from .._paddle.tensors import TENSOR_TYPES
from ..checks import require_factor, require_layer
from ..ops.precision import compute_dtype


class WithAuxLoss(WithFixedBuffers):
    """A layer that may add an auxiliary loss's gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._loss_scale_is_set = False

    def scale_aux_loss(self, scale: Tensor) -> None:
        """Called by `set_aux_loss_scale`, with one float32 element."""
        if "_loss_scale" not in self._fixed:
            return
        if paddle.in_dynamic_mode():  # In place, for the sake of traced programs and CUDA graphs.
            self._fixed["_loss_scale"].copy_(scale, False)
        else:
            self._fixed["_loss_scale"] = paddle.assign(scale)
        self._loss_scale_is_set = True

    def _expect_aux_loss(self) -> None:
        self._add_fixed("_loss_scale", 1, 1.0, "float32", saved=False)

    def _loss_scale_for(self, x: Tensor) -> Tensor:
        scale = self._fixed["_loss_scale"]
        return scale if self._loss_scale_is_set else _unless_float16(scale, x)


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
        if isinstance(layer, WithAuxLoss):
            layer.scale_aux_loss(value)


@same_in_every_mode
def _unless_float16(assumed_scale: Tensor, x: Tensor) -> Tensor:
    if isinstance(x, TENSOR_TYPES) and paddle.is_grad_enabled() and compute_dtype(x) == "float16":
        raise RuntimeError(
            "float16 training scales the loss, and the balance loss must be scaled alike: call "
            "paddle_moe.set_aux_loss_scale(model, scale) before each step, or call the layer with "
            "return_aux=True and add that loss to yours"
        )
    return assumed_scale
