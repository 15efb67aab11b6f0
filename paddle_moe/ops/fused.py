"""The layer's fused operators. They are not public: use `Router` and `Experts`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..checks import require_tensors
from ..compat import dtype_name, in_backward, keepable, same_in_every_mode
from .library import native, run_op
from .main_grad import ExpertsIntoMainGrad, has_main_grad
from .precision import autocast, compute_dtype, widened

# Plain tuples, which every tracer can follow.
# `route`'s, from `parameters` to `tally`.
RouterArguments = tuple[
    list[Tensor], list[float], "Tensor | None", "Tensor | None", "Tensor | None"
]
# `run_experts`'s, from `parameters` to `portable`.
ExpertArguments = tuple[list[Tensor], str, bool, bool]


class Routing(NamedTuple):
    """A router's decision.

    Attributes:
        ids: `[..., top_k]` int64, best first; -1 for padding and where a capacity dropped the slot.
        scores: `[..., top_k]` float32, or float64 in a float64 layer.
        aux_loss: The sum of the weighted auxiliary losses, a scalar of the scores' type.
    """

    ids: Tensor
    scores: Tensor
    aux_loss: Tensor


@same_in_every_mode
def route(
    x: Tensor,
    parameters: list[Tensor],
    settings: list[float],
    loss_scale: Tensor | None = None,
    selection_bias: Tensor | None = None,
    tally: Tensor | None = None,
    mask: Tensor | None = None,
    detach_loss: bool = False,
) -> Routing:
    """Route `x`, given the weight and then any bias. `settings` end with the jitter and `portable`.

    Given `loss_scale`, the backward pass takes that for the gradient of the loss.
    """
    require_tensors(x=x)
    ids, scores, loss, *_ = run_op(
        "paddle_moe_router" if len(parameters) == 1 else "paddle_moe_biased_router",
        [
            *autocast([x, *parameters]),
            *_optional_inputs(x, settings, loss_scale, selection_bias, tally, mask),
        ],
        [[*settings, float(_wanted_grads([x], parameters))]],
    )
    ids.stop_gradient = True
    if detach_loss:
        loss.stop_gradient = True
    return Routing(ids, scores, loss)


@same_in_every_mode
def run_experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    parameters: list[Tensor],
    activation: str,
    training: bool,
    portable: bool,
    counts: Tensor | None = None,
) -> Tensor:
    """Return the sum of score * expert(x), given the up and down weights and then any biases.

    `counts`, on the host, are each expert's slots. They spare the memory for unused ones.
    """
    require_tensors(x=x, ids=ids, scores=scores)
    wanted = _wanted_grads([x, scores], parameters)
    records = wanted != 0 and paddle.is_grad_enabled()
    x, *parameters = autocast([x, *parameters])
    name = "paddle_moe_experts" if len(parameters) == 2 else "paddle_moe_biased_experts"
    inputs = [x, widened(scores, x), *parameters]
    attributes = [activation, training and records, portable, wanted]
    if records and has_main_grad(parameters[:2]):
        return ExpertsIntoMainGrad.apply(name, attributes, ids, counts, *inputs)
    return run_op(name, [*inputs, ids, counts], attributes)[0]


@same_in_every_mode
def run_layer(
    x: Tensor, mask: Tensor | None, of_router: RouterArguments, of_experts: ExpertArguments
) -> Tensor:
    """Return what `route` and then `run_experts` give. In dygraph that is one operator."""
    router_parameters, settings, loss_scale, selection_bias, tally = of_router
    parameters, activation, training, portable = of_experts
    if not paddle.in_dynamic_mode() or has_main_grad(parameters[:2]):
        ids, scores, _ = route(x, *of_router, mask, True)
        return run_experts(x, ids, scores, *of_experts)

    require_tensors(x=x)
    inputs = [x, *router_parameters, *parameters]
    wanted = _wanted_grads([], inputs)
    keeps = training and wanted != 0 and paddle.is_grad_enabled()
    optional = _optional_inputs(x, settings, loss_scale, selection_bias, tally, mask)
    attributes = [settings, activation, keeps, portable, wanted]
    return run_op("paddle_moe_layer", [autocast(inputs), *optional], attributes)[0]


def gemm_path(x: Tensor, d_hidden: int, *, portable: bool) -> str:
    """Name the kernels that multiply `x` by the experts' weights."""
    if not x.place.is_gpu_place():
        return "blas"
    is_16_bit = compute_dtype(x) in ("float16", "bfloat16")
    wgmma = native.uses_wgmma(x.place.gpu_device_id(), is_16_bit, x.shape[-1], d_hidden)
    return "wgmma" if wgmma and not portable else "portable"


def _optional_inputs(
    x: Tensor,
    settings: list[float],
    loss_scale: Tensor | None,
    selection_bias: Tensor | None,
    tally: Tensor | None,
    mask: Tensor | None,
) -> list[Tensor | None]:
    # From the device's generator, which `recompute` rewinds.
    seed = paddle.randint(0, 2**31 - 1, [1]) if settings[-2] else None
    if tally is not None and in_backward():  # `recompute` is repeating a call that was counted.
        tally = None
    if mask is not None:
        require_tensors(mask=mask)
        mask = mask if dtype_name(mask) == "bool" else mask.detach().astype("bool")
    if loss_scale is not None:
        loss_scale = widened(loss_scale, x)
    return [keepable(loss_scale), keepable(seed), selection_bias, mask, tally]


def _wanted_grads(activations: Sequence[Tensor], parameters: Sequence[Tensor]) -> int:
    # While a program is being built, an activation's gradient can still be asked for later.
    always, wanted = not paddle.in_dynamic_mode(), 0
    for parameter in reversed(parameters):
        wanted = 2 * wanted + (not parameter.stop_gradient)
    for activation in reversed(activations):
        wanted = 2 * wanted + (always or not activation.stop_gradient)
    return wanted
