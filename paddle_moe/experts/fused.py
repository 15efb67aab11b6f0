"""The experts: two-layer feed-forward networks, stored together and run as grouped products."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.fleet import Group
from .._paddle.layers import parameter, sublayer
from ..checks import require_choice, require_count, require_flag, require_tensors
from ..dispatch.dispatcher import Batch
from ..ops.experts import ExpertArguments, gemm_path, run_experts
from ..ops.fp8 import copies_for
from ..ops.library import GEMM_CHOICES, native
from ..ops.weights import Weights
from .adapter import LoraAdapter
from .bank import place_experts
from .codes import FORMATS
from .initializer import ExpertUniform
from .stacked import StackedExperts

_GATED = ("swiglu", "geglu", "geglu_tanh", "clamped_swiglu")
_PLAIN = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
_MATRIX_KEY = re.compile(f"(up|down)_weight(_({'|'.join(FORMATS)}))?")


class Experts(StackedExperts):
    """`num_experts` feed-forward networks, called with ids and scores from any router.

    Args:
        d_model: The width of a token.
        d_hidden: The width of an expert.
        num_experts: The number of experts, on all ranks together.
        activation: Gated: "swiglu", "geglu", "geglu_tanh" or "clamped_swiglu". Plain: "silu",
            "gelu", "gelu_tanh", "relu" or "relu2", the squared ReLU.
        bias: Whether both products have a bias.
        ep_group: The ranks that the experts are spread over; None keeps them all here.
        gemm: "portable" skips the Hopper kernels.
        precision: "fp8" multiplies in FP8, and keeps the parameters' type. Both widths must be
            multiples of 128. On a GPU it needs Hopper and bfloat16.

    Attributes:
        up_weight: `[local experts, d_model, d_hidden]`; for a gated activation twice as wide,
            with the gate half first.
        down_weight: `[local experts, d_hidden, d_model]`.
        up_bias: `[local experts, width of up_weight]`, or None.
        down_bias: `[local experts, d_model]`, or None.
        up_lora: What `add_lora` has added to the first product, or None.
        down_lora: Likewise for the second.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        activation: str = "swiglu",
        bias: bool = False,
        *,
        ep_group: Group | None = None,
        gemm: str = "auto",
        precision: str | None = None,
    ) -> None:
        d_model = require_count("d_model", d_model, native.max_width)
        d_hidden = require_count("d_hidden", d_hidden, native.max_width)
        is_fused = type(self).compute is Experts.compute
        super().__init__(place_experts(num_experts, ep_group), d_hidden if is_fused else None)
        self.d_model, self.d_hidden = d_model, d_hidden
        self.activation = require_choice("activation", activation, _GATED + _PLAIN)
        self._gemm = require_choice("gemm", gemm, GEMM_CHOICES)
        require_flag("bias", bias)
        self.fp8_copies = copies_for(precision, d_model, d_hidden)
        self.takes_fp8 = precision is not None
        if self.takes_fp8 and gemm == "portable":
            raise ValueError(
                "precision='fp8' needs the Hopper kernels, which gemm='portable' skips"
            )

        d_up = 2 * d_hidden if activation in _GATED else d_hidden
        if (count := len(self.local_experts)) * (widest := max(d_model, d_up)) >= 2**31:
            raise ValueError(
                f"a rank's experts * the widest layer must be below 2**31, got {count} * {widest}"
            )
        self.up_weight = self._new_weight(d_model, d_up)
        self.down_weight = self._new_weight(d_hidden, d_model)
        self.up_bias = self._new_bias(d_up) if bias else None
        self.down_bias = self._new_bias(d_model) if bias else None
        self.up_lora: LoraAdapter | None = None
        self.down_lora: LoraAdapter | None = None
        self._is_in_a_program = False
        self._keep_apart()

    def compute(self, batch: Batch) -> Tensor:
        """Run the grouped products."""
        return run_experts(batch.x, batch.ids, batch.scores, self.arguments(), batch.arrival)

    def arguments(self) -> ExpertArguments:
        """Return what the operators need of these experts."""
        up_matrices, down_matrices = self.matrices()
        up = Weights(up_matrices, parameter(self, "up_bias"))
        down = Weights(down_matrices, parameter(self, "down_bias"))
        up_lora = sublayer(self, "up_lora")
        if up_lora is not None:
            up, down = up_lora.added_to(up), sublayer(self, "down_lora").added_to(down)
        if not paddle.in_dynamic_mode():
            self._is_in_a_program = True
        return ExpertArguments(
            up, down, self.activation, self.training, self._gemm, self.fp8_copies
        )

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return what holds the up and the down matrices."""
        return parameter(self, "up_weight"), parameter(self, "down_weight")

    def weights(self) -> tuple[Tensor | None, ...]:
        """Return the parameters."""
        own = *self.matrices(), self.up_bias, self.down_bias
        if self.up_lora is None or self.down_lora is None:
            return own
        return *own, self.up_lora.a, self.up_lora.b, self.down_lora.a, self.down_lora.b

    def set_adapters(self, up: LoraAdapter | None, down: LoraAdapter | None) -> None:
        """Called by `add_lora` and `merge_lora`."""
        self.warn_if_traced("adapters come or go")
        del self.up_lora, self.down_lora
        self.up_lora, self.down_lora = up, down
        self._await_plan()

    def warn_if_traced(self, change: str) -> None:
        """Called before the parameters change."""
        if self._is_in_a_program:
            warnings.warn(
                f"these experts are part of a full_graph trace, which does not see {change}: trace "
                "the model again",
                stacklevel=4,
            )

    def gemm_path(self, x: Tensor) -> str:
        """Name the kernels that a dygraph call on `x` gets: "wgmma", "portable" or "blas"."""
        require_tensors(x=x)
        rank = 0 if self.up_lora is None else self.up_lora.a.shape[-1]
        return gemm_path(x, self.d_hidden, rank, self._gemm)

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return (
            f"d_model={self.d_model}, d_hidden={self.d_hidden}, num_experts={self.num_experts}, "
            f"activation={self.activation}, bias={self.up_bias is not None}"
            + (", precision=fp8" if self.takes_fp8 else "")
        )

    def _before_load(self, incoming: Mapping[str, Any]) -> Callable[[], None] | None:
        # Paddle would only warn, and leave these experts with the weights that they had.
        for key in incoming:
            if _MATRIX_KEY.fullmatch(key) and key not in self._fixed and not hasattr(self, key):
                raise ValueError(
                    f"state_dict holds {key}, but these experts have their weights in another "
                    "format: both must be unquantised, or quantised alike"
                )
        if self.fp8_copies is not None:
            self.fp8_copies.forget()
        return super()._before_load(incoming)

    def _new_weight(self, fan_in: int, fan_out: int) -> Tensor:
        return self.create_parameter(
            [len(self.local_experts), fan_in, fan_out],
            dtype=paddle.get_default_dtype(),
            default_initializer=ExpertUniform(self.local_experts),
        )

    def _new_bias(self, width: int) -> Tensor:
        return self.create_parameter(
            [len(self.local_experts), width], dtype=paddle.get_default_dtype(), is_bias=True
        )
