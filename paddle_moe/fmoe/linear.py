"""One linear layer for each expert, as a grouped product."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor, nn

from ..checks import require_count, require_tensors
from ..experts.initializer import ExpertUniform
from ..ops.library import native
from ..ops.sorting import grouped_linear


class FMoELinear(nn.Layer):
    """Applies expert e's linear layer to the e-th run of rows.

    Args:
        num_expert: The experts on this rank.
        in_feat: The width of the input.
        out_feat: The width of the output.
        bias: Whether there is a bias.
        rank: This rank, so that under one seed its experts start unlike other ranks'.

    Attributes:
        weight: `[num_expert, out_feat, in_feat]`.
        bias: `[num_expert, out_feat]`, or None.
    """

    def __init__(
        self, num_expert: int, in_feat: int, out_feat: int, bias: bool = True, rank: int = 0
    ) -> None:
        super().__init__()
        self.num_expert = require_count("num_expert", num_expert, native.max_experts)
        self.in_feat = require_count("in_feat", in_feat, native.max_width)
        self.out_feat = require_count("out_feat", out_feat, native.max_width)
        self.rank, dtype = rank, paddle.get_default_dtype()
        start = ExpertUniform(range(rank * num_expert, (rank + 1) * num_expert), in_feat**-0.5)
        self.weight = self.create_parameter(
            [num_expert, out_feat, in_feat], None, dtype, False, start
        )
        self.bias = (
            self.create_parameter([num_expert, out_feat], None, dtype, True) if bias else None
        )

    def forward(self, inp: Tensor, fwd_expert_count: Tensor | Sequence[int]) -> Tensor:
        """Map `[rows, in_feat]` to `[rows, out_feat]`, given each expert's number of rows."""
        require_tensors(inp=inp)
        counts = fwd_expert_count
        counts = counts.tolist() if isinstance(counts, Tensor) else list(counts)
        if inp.dtype != self.weight.dtype:
            inp = inp.astype(self.weight.dtype)
        return grouped_linear(inp, self.weight.transpose([0, 2, 1]), self.bias, counts)

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return f"num_expert={self.num_expert}, in_feat={self.in_feat}, out_feat={self.out_feat}"
