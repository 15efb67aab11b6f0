"""The experts: two-layer feed-forward networks, stored together and run as grouped products."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor, nn

from .checks import require_choice, require_count, require_flag, require_tensors
from .ops import fused
from .ops.library import native

GEMM_CHOICES = ("auto", "portable")
_UP_PARTS = {"swiglu": 2, "geglu": 2, "gelu": 1, "relu": 1, "silu": 1}


class Experts(nn.Layer):
    """`num_experts` feed-forward networks, called with ids and scores from any router.

    Args:
        d_model: The width of a token.
        d_hidden: The width of an expert.
        num_experts: The number of experts.
        activation: "swiglu", "geglu", "gelu", "relu" or "silu".
        bias: Whether both products have a bias.
        gemm: "portable" passes over the Hopper kernels.

    Attributes:
        up_weight: `[num_experts, d_model, d_hidden]`; for a gated activation twice as wide, with
            the gate half first.
        down_weight: `[num_experts, d_hidden, d_model]`.
        up_bias: `[num_experts, width of up_weight]`, or None.
        down_bias: `[num_experts, d_model]`, or None.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        activation: str = "swiglu",
        bias: bool = False,
        *,
        gemm: str = "auto",
    ) -> None:
        super().__init__()
        self.d_model = d_model = require_count("d_model", d_model, native.max_width)
        self.d_hidden = d_hidden = require_count("d_hidden", d_hidden, native.max_width)
        self.num_experts = require_count("num_experts", num_experts, native.max_experts)
        self.activation = require_choice("activation", activation, _UP_PARTS)
        self._portable = require_choice("gemm", gemm, GEMM_CHOICES) == "portable"
        require_flag("bias", bias)

        d_up = _UP_PARTS[activation] * d_hidden
        self.up_weight = self._new_weight(d_model, d_up)
        self.down_weight = self._new_weight(d_hidden, d_model)
        self.up_bias = self._new_bias(d_up) if bias else None
        self.down_bias = self._new_bias(d_model) if bias else None

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Return the sum of `score * expert(token)` over each token's choices.

        Args:
            x: `[..., d_model]`.
            ids: `[..., k]`, int32 or int64. -1, like any id out of range, marks an unused slot.
                A token may name one expert twice.
            scores: `[..., k]`, of any float type.

        Returns:
            `[..., d_model]`.
        """
        parameters = [self.up_weight, self.down_weight, self.up_bias, self.down_bias]
        return fused.run_experts(
            x,
            ids,
            scores,
            [parameter for parameter in parameters if parameter is not None],
            activation=self.activation,
            training=self.training,
            portable=self._portable,
        )

    def gemm_path(self, x: Tensor) -> str:
        """Name the kernels that a dygraph call on `x` gets: "wgmma", "portable" or "blas"."""
        require_tensors(x=x)
        return fused.gemm_path(x, self.d_hidden, portable=self._portable)

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return (
            f"d_model={self.d_model}, d_hidden={self.d_hidden}, num_experts={self.num_experts}, "
            f"activation={self.activation}, bias={self.up_bias is not None}"
        )

    def _new_weight(self, fan_in: int, fan_out: int) -> Tensor:
        # As nn.Linear starts. Paddle's own rule would take three dimensions for a convolution.
        bound = math.sqrt(6 / (fan_in + fan_out))
        return self.create_parameter(
            [self.num_experts, fan_in, fan_out],
            dtype=paddle.get_default_dtype(),
            default_initializer=nn.initializer.Uniform(-bound, bound),
        )

    def _new_bias(self, width: int) -> Tensor:
        return self.create_parameter(
            [self.num_experts, width], dtype=paddle.get_default_dtype(), is_bias=True
        )
