"""The router's operator. It is not public: use `Router`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.modes import in_backward, same_in_every_mode
from .._paddle.operators import keepable
from .._paddle.tensors import dtype_name
from ..checks import require_tensors
from .library import native
from .operator import Operator
from .precision import autocast, widened
from .weights import ROUTER, Weights

_PLAIN, _BIASED = Operator("router"), Operator("biased_router")


class Routing(NamedTuple):
    """A router's decision. It unpacks into these three.

    Attributes:
        ids: `[..., top_k]` int64, best first; -1 for padding and where a capacity dropped the slot.
        scores: `[..., top_k]` float32, or float64 in a float64 layer.
        aux_loss: The sum of the weighted auxiliary losses, a scalar of the scores' type.
    """

    ids: Tensor
    scores: Tensor
    aux_loss: Tensor

    @property
    def logits(self) -> Tensor | None:
        """With the option `return_logits`, `[..., num_experts]` of the scores' type; else None."""
        return None


class RouterSettings:
    """The fields of custom_ops/bindings/router_settings.h, and two that stay in Python.

    Attributes:
        num_experts: A trace may leave the weight's shape open.
        in_float32: Whether to multiply in that type.
    """

    def __init__(self, num_experts: int, *, in_float32: bool, **fields: Any) -> None:
        self.num_experts, self.in_float32 = num_experts, in_float32
        self.jitters = fields["jitter"] > 0
        self._fields = fields
        self._encoded: dict[int, list[float]] = {}
        self._variants: dict[tuple[tuple[str, Any], ...], RouterSettings] = {}

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def factor(self, name: str) -> float:
        """Return a number as the operator gets it: rounded to float32."""
        return float(np.float32(self._fields[name]))

    def replaced(self, **changes: Any) -> RouterSettings:
        """Return settings that differ in these fields."""
        if (key := tuple(changes.items())) not in self._variants:
            fields = self._fields | changes
            self._variants[key] = RouterSettings(
                self.num_experts, in_float32=self.in_float32, **fields
            )
        return self._variants[key]

    def encoded(self, wanted_grads: int = 0) -> list[float]:
        """Return them as the operator takes them."""
        if wanted_grads not in self._encoded:
            fields = self._fields | {
                "scoring": getattr(native.Scoring, self._fields["scoring"]),
                "gemm": getattr(native.GemmBackend, self._fields["gemm"]),
                "wanted_grads": wanted_grads,
            }
            self._encoded[wanted_grads] = native.encode_router_settings(**fields)
        return self._encoded[wanted_grads]


class RouterArguments(NamedTuple):
    """All that a router brings to a call.

    Attributes:
        loss_scale: If given, the backward pass takes it for the gradient of the auxiliary loss.
        tally: Running sums that the call adds to.
        seed: Of the jitter. By default each call draws its own.
    """

    weights: Weights
    settings: RouterSettings
    loss_scale: Tensor | None = None
    selection_bias: Tensor | None = None
    tally: Tensor | None = None
    seed: Tensor | None = None


@same_in_every_mode
def route(
    x: Tensor, router: RouterArguments, mask: Tensor | None = None, detach_loss: bool = False
) -> Routing:
    """Choose each token's experts."""
    require_tensors(x=x)
    operands = {"X": x, **router.weights.named(ROUTER)}
    if router.settings.in_float32:
        operands = {name: widened(tensor, x) for name, tensor in operands.items()}
    else:
        operands = autocast(operands)
    operator = _PLAIN if router.weights.bias is None else _BIASED
    kept = kept_inputs(x, router)
    outputs = operator(
        **operands,
        LossScale=keepable(kept.get("LossScale")),
        Seed=keepable(kept.get("Seed")),
        **forward_inputs(router, mask),
        settings=router.settings.encoded(operator.wanted_grads(operands, ("X",))),
    )
    outputs["Ids"].stop_gradient = True
    if detach_loss:
        outputs["Loss"].stop_gradient = True
    return Routing(outputs["Ids"], outputs["Scores"], outputs["Loss"])


def kept_inputs(x: Tensor, router: RouterArguments) -> dict[str, Tensor]:
    """Return those of the optional inputs that the backward pass reads too."""
    inputs = {}
    if router.loss_scale is not None:
        inputs["LossScale"] = widened(router.loss_scale, x)
    if router.settings.jitters:
        inputs["Seed"] = with_seed(router).seed
    return inputs


def with_seed(router: RouterArguments) -> RouterArguments:
    """Return arguments with which several calls get the same jitter."""
    if router.seed is not None or not router.settings.jitters:
        return router
    # From the device's generator, which `recompute` rewinds.
    return router._replace(seed=paddle.randint(0, 2**31 - 1, [1]))


def forward_inputs(router: RouterArguments, mask: Tensor | None) -> dict[str, Tensor]:
    """Return the others."""
    inputs = {}
    if router.selection_bias is not None:
        inputs["SelectionBias"] = router.selection_bias
    if mask is not None:
        require_tensors(mask=mask)
        inputs["Mask"] = mask if dtype_name(mask) == "bool" else mask.detach().astype("bool")
    if router.tally is not None:
        # `recompute` may be repeating a call that was counted. Without any tally, the operator
        # would keep smaller tensors than it did then.
        inputs["Tally"] = paddle.zeros_like(router.tally) if in_backward() else router.tally
    return inputs
