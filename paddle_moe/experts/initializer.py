"""Starting weights that depend on the seed and the expert, but not on which rank holds it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle.initializers import draw_seed, initialize, seed_lazy_start
from .._paddle.tensors import dtype_name
from ..ops.operator import Operator

_UNIFORM = Operator("uniform")


class ExpertUniform(nn.initializer.Initializer):
    """Fills `[rows, fan_in, fan_out]` as `nn.Linear` would each matrix, by the ids of `experts`.

    Given a `bound`, values lie within that instead.

    It draws one number from Paddle's generator whatever the shape, so the layers that are built
    afterwards do not depend on the layout either.
    """

    def __init__(self, experts: Sequence[int], bound: float | None = None) -> None:
        super().__init__()
        self._experts, self._bound = experts, bound
        self._seed = draw_seed() >> 1

    def forward(self, parameter: Tensor, block: Any = None) -> Tensor | None:
        """Set `parameter`, as Paddle's initializers do in the current mode."""
        (rows, fan_in, fan_out), experts = parameter.shape, self._experts
        bound = self._bound or math.sqrt(6 / (fan_in + fan_out))

        def run_from(expert: int, count: int) -> Tensor:
            like, shape = paddle.empty([1], "float32"), [count, fan_in, fan_out]
            first = expert * fan_in * fan_out
            outputs = _UNIFORM(Like=like, shape=shape, seed=self._seed, first=first, bound=bound)
            return outputs["Values"]

        def values() -> Tensor:
            if isinstance(experts, range):
                wide = run_from(experts.start, rows)
            else:  # Any values do for the free rows that follow.
                wide = paddle.concat([run_from(experts[r % len(experts)], 1) for r in range(rows)])
            return wide if dtype_name(parameter) == "float32" else wide.astype(parameter.dtype)

        return initialize(parameter, block, values)


def built_in_turn(make_expert: Callable[[int], Any], expert_ids: Iterable[int]) -> dict[int, Any]:
    """Build each with Paddle's generators seeded by its id, and leave them as on all ranks."""
    seed, experts = draw_seed() >> 2, {}
    for expert_id in expert_ids:
        paddle.seed(own_seed := seed + 1 + expert_id)
        expert = experts[expert_id] = make_expert(expert_id)
        for index, parameter in enumerate(
            expert.parameters() if isinstance(expert, nn.Layer) else []
        ):
            seed_lazy_start(parameter, own_seed + (index << 32))
    paddle.seed(seed)
    return experts
