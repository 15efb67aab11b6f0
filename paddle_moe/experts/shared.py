"""The expert that every token gets."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from .._paddle.tensors import is_given
from ..checks import require_count, require_flag
from ..ops.library import native
from ..routing.options import RouterOptions
from ..routing.router import Router
from .fused import Experts


@dataclass(frozen=True)
class SharedExpertOptions:
    """An expert that every token gets, besides those it is routed to.

    Attributes:
        d_hidden: Its width. Several shared experts are one as wide as all of them.
        gate: Whether its output is weighted by the sigmoid of a linear function of the token.
    """

    d_hidden: int
    gate: bool = False

    def __post_init__(self) -> None:
        require_count("the shared expert's d_hidden", self.d_hidden, native.max_width)
        require_flag("gate", self.gate)


class SharedExpert(nn.Layer):
    """A mixture of one, so that it runs on the same kernels.

    Attributes:
        expert: `Experts`, of which there is one.
        gate: A `Router` over that one, or None.
    """

    def __init__(
        self, d_model: int, options: SharedExpertOptions, activation: str, bias: bool, gemm: str
    ) -> None:
        super().__init__()
        self.expert = Experts(d_model, options.d_hidden, 1, activation, bias, gemm=gemm)
        self.gate = None
        if options.gate:
            self.gate = Router(d_model, 1, 1, options=RouterOptions(scoring="sigmoid"), gemm=gemm)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Map `[..., d_model]` to the same shape, with zeros where the bool `mask` is false."""
        if self.gate is not None:
            ids, scores, _ = self.gate(x, False, mask)
            return self.expert(x, ids, scores)
        ones = paddle.ones_like(x[..., :1], "float32")
        ones.stop_gradient = True
        if is_given(mask):
            return self.expert(x, mask.astype("int32").unsqueeze(-1) - 1, ones)
        return self.expert(x, paddle.zeros_like(ones, "int32"), ones)
