"""LoRA's parameters for one product of fused experts."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor, nn

from .._paddle.tensors import device_of, dtype_name
from ..ops.weights import Weights, is_quantized
from .codes import TILE
from .initializer import ExpertUniform


class LoraAdapter(nn.Layer):
    """Adds `scale * a @ b` to each expert's matrix. It is float32 beside 16-bit weights.

    Attributes:
        a: `[local experts, in, rank]`.
        b: `[local experts, rank, out]`, at first zero.
        scale: `[local experts, 1, 1]`. A buffer, so that a saved adapter brings its own.
    """

    def __init__(self, weight: Tensor, experts: Sequence[int], rank: int, scale: float) -> None:
        super().__init__()
        count, fan_in, fan_out = weight.shape[:3]
        if is_quantized(weight):
            fan_in, fan_out = TILE * fan_out, TILE * fan_in
        dtype = _wide_dtype(weight)
        # `set_global_initializer` would override a default initializer, but not these.
        uniform = paddle.ParamAttr(initializer=ExpertUniform(experts, bound=1 / math.sqrt(fan_in)))
        zeros = paddle.ParamAttr(initializer=nn.initializer.Constant(0))
        self.a = self.create_parameter([count, fan_in, rank], uniform, dtype)
        self.b = self.create_parameter([count, rank, fan_out], zeros, dtype)
        self.register_buffer("scale", paddle.full([count, 1, 1], scale, dtype))
        self.to(device=device_of(weight))

    def added_to(self, weights: Weights) -> Weights:
        """Return the product's operands with this adapter's."""
        dtype, wide = dtype_name(weights.data), _wide_dtype(weights.data)
        if is_quantized(weights.data):  # The call casts these to its input's type.
            dtype = wide = _wide_dtype(self.a)
        scaled = _cast(self.b, wide) * _cast(self.scale, wide)
        return Weights(weights.data, weights.bias, _cast(self.a, dtype), _cast(scaled, dtype))

    @paddle.no_grad()
    def merge_into(self, weight: Tensor) -> None:
        """Add the update in place, an expert at a time, rounding once."""
        wide = _wide_dtype(weight)
        a, scaled = self.a.astype(wide), self.b.astype(wide) * self.scale.astype(wide)
        for expert in range(weight.shape[0]):
            merged = weight[expert].astype(wide) + a[expert] @ scaled[expert]
            weight[expert] = merged.astype(weight.dtype)


def _cast(tensor: Tensor, dtype: str) -> Tensor:
    """`astype` copies a tensor that has the type already."""
    return tensor if dtype_name(tensor) == dtype else tensor.astype(dtype)


def _wide_dtype(weight: Tensor) -> str:
    return "float64" if dtype_name(weight) == "float64" else "float32"
