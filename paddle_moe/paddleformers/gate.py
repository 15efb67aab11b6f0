"""Our router, on the parameters of a stock gate."""

from __future__ import annotations

import math
from dataclasses import replace

import paddle
from paddle import Tensor, nn

from .._paddle.layers import runs_only
from ..ops.link import with_gradient_of
from ..ops.router import RouterArguments, Routing
from ..ops.weights import Weights
from ..routing.router import Router
from .stock import StockRouting, class_path

_SELECTION_BIAS = "e_score_correction_bias"


class Gate(Router):
    """Stands in for a block's gate, with the same tensors under the same names and layouts."""

    def __init__(self, block: nn.Layer, routing: StockRouting) -> None:
        stock = getattr(block, routing.gate_name)
        _require_plain(routing.gate_name, stock)
        d_model, num_experts = stock.weight.shape[:: -1 if routing.out_in else 1]
        unbiased = replace(routing.options, selection_bias=False)
        super().__init__(d_model, num_experts, routing.top_k, options=unbiased)
        self._out_in, self._extra_loss = routing.out_in, routing.extra_loss
        self._nominal_length = routing.nominal_length

        for name, parameter in stock.named_parameters():
            setattr(self, name, parameter)
        for name, buffer in stock.named_buffers():
            if name == _SELECTION_BIAS:
                self.register_buffer(name, buffer)
        # In a tuple, or it would become a sublayer and be saved twice.
        holder = getattr(block, routing.bias_holder, None)
        self._bias_holder = (self if holder is stock else holder,)
        self.options = routing.options

    @property
    def selection_bias(self) -> Tensor | None:
        """The stock block's own, `[experts]` or `[1, experts]`; or None."""
        if not self.options.selection_bias:
            return None
        return getattr(self._bias_holder[0], _SELECTION_BIAS)

    def forward(self, x: Tensor, return_aux: bool = False, mask: Tensor | None = None) -> Routing:
        """As for any `Router`. The backward pass adds the extra loss's gradient."""
        routing = super().forward(x, return_aux, mask)
        if self._extra_loss is None or not self.training or routing.scores.stop_gradient:
            return routing
        loss = self._extra_loss.of(x, self.weight, self.top_k)
        scores = with_gradient_of(loss, self._loss_scale_for(x), routing.scores)
        return routing._replace(scores=scores)

    def arguments(self, x: Tensor, return_aux: bool) -> RouterArguments:
        """Return the stock tensors as the operators take them."""
        bias, selection_bias = self.bias, self.selection_bias
        with paddle.amp.auto_cast(False):  # O2 might round what is kept in float32.
            weight = self.weight.T.contiguous() if self._out_in else self.weight
            # Qwen's gate is built in float32, whatever the model's type.
            if not self.options.keep_float32:
                weight, bias = (
                    weight.astype(x.dtype),
                    None if bias is None else bias.astype(x.dtype),
                )
            if selection_bias is not None:
                selection_bias = selection_bias.reshape([-1]).astype("float32")
        arguments = super().arguments(x, return_aux)
        return arguments._replace(weights=Weights(weight, bias), selection_bias=selection_bias)

    def _loss_scale_for(self, x: Tensor) -> Tensor:
        scale = super()._loss_scale_for(x)
        if self._nominal_length is None:
            return scale
        by_sequence = self.options.balance_over == "sequence"
        length = x.shape[-2] if by_sequence else math.prod(x.shape[:-1])
        return scale * (length / self._nominal_length) ** 2


def _require_plain(name: str, gate: nn.Layer) -> None:
    is_altered_linear = isinstance(gate, nn.Linear) and type(gate) is not nn.Linear
    if is_altered_linear or not runs_only(gate, type(gate).forward):
        raise NotImplementedError(
            f"{name} ({class_path(gate)}) has an adapter or a hook, which the fused router would "
            "skip"
        )
