"""The router: chooses each token's experts, and owns the loss that keeps their load even."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from .checks import require_choice, require_count, require_factor, require_flag
from .compat import TENSOR_TYPES
from .experts import GEMM_CHOICES
from .ops import fused
from .ops.fused import Routing
from .ops.library import native


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """How tokens are routed.

    Attributes:
        balance_loss: The weight of the balance loss; 0.01 is usual.
        renormalize: Whether a token's scores are scaled to sum to 1. By default they are, unless
            `top_k` is 1, where a constant score would give the router nothing to learn from.
    """

    balance_loss: float = 0.0
    renormalize: bool | None = None

    def __post_init__(self) -> None:
        require_factor("balance_loss", self.balance_loss)
        if self.renormalize is not None:
            require_flag("renormalize", self.renormalize)


class Router(nn.Layer):
    """Softmax top-k routing.

    Args:
        d_model: The width of a token.
        num_experts: The number of experts.
        top_k: How many experts each token gets.
        options: See `RouterOptions`.
        gemm: "portable" passes over the Hopper kernels.

    Attributes:
        weight: `[d_model, num_experts]`.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        options: RouterOptions | None = None,
        gemm: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(options, RouterOptions | None):
            raise TypeError(f"router options must be a RouterOptions, got {options!r}")
        self.d_model = require_count("d_model", d_model, native.max_width)
        self.num_experts = require_count("num_experts", num_experts, native.max_experts)
        self.top_k = require_count("top_k", top_k, self.num_experts)
        self.options = options or RouterOptions()
        self._portable = require_choice("gemm", gemm, GEMM_CHOICES) == "portable"
        self.weight = self.create_parameter(
            [self.d_model, self.num_experts], dtype=paddle.get_default_dtype()
        )
        self._loss_scale = paddle.full([1], 1.0, "float32")  # In dygraph, an unsaved buffer.
        self._loss_scale_is_set = False

    def forward(self, x: Tensor, return_aux: bool = False) -> Routing:
        """Route `x`, of shape `[..., d_model]`.

        With `return_aux`, the result's `aux_loss` is differentiable, for the caller to add to the
        loss. Without, it is detached, and in training mode the backward pass adds its gradient.
        """
        balance_weight = float(self.options.balance_loss)
        adds_gradient = self.training and balance_weight > 0 and not return_aux
        renormalize = self.options.renormalize
        return fused.route(
            x,
            self.weight,
            self._loss_scale if adds_gradient else None,
            scale_is_assumed=adds_gradient and not self._loss_scale_is_set,
            detach_loss=not return_aux,
            top_k=self.top_k,
            renormalize=self.top_k > 1 if renormalize is None else renormalize,
            balance_weight=balance_weight,
            portable=self._portable,
        )

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return f"d_model={self.d_model}, num_experts={self.num_experts}, top_k={self.top_k}"

    def _apply(self, func: Callable[..., Tensor], device: Any, *args: Any, **kwargs: Any) -> None:
        # The scale moves with the layer but stays float32: 65536 does not fit float16.
        scale = self._buffers.pop("_loss_scale")
        try:
            super()._apply(func, device, *args, **kwargs)
        finally:
            self._buffers["_loss_scale"] = scale
        if device is not None:
            self._buffers["_loss_scale"] = func(scale, device, None, True)


def set_aux_loss_scale(model: nn.Layer, scale: float | Tensor) -> None:
    """Set the factor on the balance-loss gradient that plain `moe(x)` calls add.

    In a static program, call this before the layers. A tensor is then read at every run.

    Args:
        model: A layer; every router within it is set.
        scale: The gradient that your main loss gets: the loss scale divided by the number of
            accumulation steps. A number, or a tensor of one element.
    """
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    if not isinstance(scale, TENSOR_TYPES):
        scale = paddle.full([1], require_factor("scale", scale), "float32")
    elif any(size != 1 for size in scale.shape):
        raise ValueError(f"scale must have one element, got shape {list(scale.shape)}")
    value = scale.detach().astype("float32").reshape([1])
    for router in model.sublayers(include_self=True):
        if not isinstance(router, Router):
            continue
        # Paddle 2.6's `Layer.astype` casts buffers without going through `_apply`.
        if paddle.in_dynamic_mode() and router._loss_scale.dtype == value.dtype:
            # In place, for the sake of traced programs and CUDA graphs.
            router._loss_scale.copy_(value, False)
        else:
            router._loss_scale = paddle.assign(value)
        router._loss_scale_is_set = True
