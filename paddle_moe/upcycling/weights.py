"""Starting every expert as a copy of a dense block."""

from __future__ import annotations

import numpy as np
from paddle import nn

from .._paddle import arrays
from .._paddle.arrays import Array
from ..experts.fused import Experts
from .blocks import DenseBlock


def copy_into(experts: Experts, block: DenseBlock) -> None:
    """Give each of this rank's experts the block's weights. A bias that it lacks is zero."""
    products = (
        (experts.up_weight, experts.up_bias, block.ups),
        (experts.down_weight, experts.down_bias, [block.down]),
    )
    for weight, bias, linears in products:
        joined = np.concatenate([arrays.read(linear.weight) for linear in linears], axis=-1)
        arrays.write(weight, np.broadcast_to(joined, weight.shape))
        if bias is not None:
            joined = np.concatenate([_bias_of(linear, joined.dtype) for linear in linears])
            arrays.write(bias, np.broadcast_to(joined, bias.shape))


def _bias_of(linear: nn.Linear, dtype: np.dtype[np.generic]) -> Array:
    if linear.bias is None:
        return np.zeros(linear.weight.shape[1], dtype)
    return arrays.read(linear.bias).astype(dtype)
