"""Starting weights that depend on the seed and the expert, but not on which rank holds it."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base import core

from .compat import dtype_name, initialize
from .ops.library import run_op


class ExpertUniform(nn.initializer.Initializer):
    """Fills `[experts, fan_in, fan_out]` as `nn.Linear` would each matrix, from `first_expert` on.

    Given a `bound`, values lie within that instead.

    It draws one number from Paddle's generator whatever the shape, so the layers that are built
    afterwards do not depend on the layout either.
    """

    def __init__(self, first_expert: int, bound: float | None = None) -> None:
        super().__init__()
        self._first_expert, self._bound = first_expert, bound
        self._seed = core.default_cpu_generator().random() >> 1

    def forward(self, parameter: Tensor, block: Any = None) -> Tensor | None:
        """Set `parameter`, as Paddle's initializers do in the current mode."""
        _, fan_in, fan_out = shape = list(parameter.shape)
        first = self._first_expert * fan_in * fan_out
        bound = self._bound or math.sqrt(6 / (fan_in + fan_out))

        def values() -> Tensor:
            like = paddle.empty([1], "float32")
            (wide,) = run_op("paddle_moe_uniform", [like], [shape, self._seed, first, bound])
            return wide if dtype_name(parameter) == "float32" else wide.astype(parameter.dtype)

        return initialize(parameter, block, values)
