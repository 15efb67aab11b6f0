"""The layer's two fused operators. They are not public: use `Router` and `Experts`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from ..checks import require_tensors
from ..compat import autocast_dtype, dtype_name, same_in_every_mode
from .library import native, run_op

_CAST_BY_AMP = ("float32", "float16", "bfloat16")


class Routing(NamedTuple):
    """A router's decision.

    Attributes:
        ids: `[..., top_k]` int64, best first.
        scores: `[..., top_k]` float32, or float64 in a float64 layer.
        aux_loss: The weighted balance loss, a scalar of the scores' type.
    """

    ids: Tensor
    scores: Tensor
    aux_loss: Tensor


@same_in_every_mode
def route(
    x: Tensor,
    weight: Tensor,
    loss_scale: Tensor | None,
    *,
    scale_is_assumed: bool,
    detach_loss: bool,
    top_k: int,
    renormalize: bool,
    balance_weight: float,
    portable: bool,
) -> Routing:
    """Return ids, scores and the weighted balance loss.

    Given `loss_scale`, the backward pass takes that for the gradient of the loss.
    """
    require_tensors(x=x)
    if scale_is_assumed and paddle.is_grad_enabled() and _compute_dtype(x) == "float16":
        raise RuntimeError(
            "float16 training scales the loss, and the balance loss must be scaled alike: call "
            "paddle_moe.set_aux_loss_scale(model, scale) before each step, or call the layer with "
            "return_aux=True and add that loss to yours"
        )
    wanted = _wanted_grads([x], [weight])
    ids, scores, loss, *_ = run_op(
        "paddle_moe_router",
        [*_autocast([x, weight]), None if loss_scale is None else _widened(loss_scale, x)],
        [top_k, renormalize, balance_weight, portable, wanted],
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
    *,
    activation: str,
    training: bool,
    portable: bool,
) -> Tensor:
    """Return the sum of score * expert(x), given the up and down weights and then any biases."""
    require_tensors(x=x, ids=ids, scores=scores)
    wanted = _wanted_grads([x, scores], parameters)
    keep_pre_activation = training and wanted != 0 and paddle.is_grad_enabled()
    x, *parameters = _autocast([x, *parameters])
    return run_op(
        "paddle_moe_experts" if len(parameters) == 2 else "paddle_moe_biased_experts",
        [x, _widened(scores, x), *parameters, ids],
        [activation, keep_pre_activation, portable, wanted],
    )[0]


def gemm_path(x: Tensor, d_hidden: int, *, portable: bool) -> str:
    """Name the kernels that multiply `x` by the experts' weights."""
    if not x.place.is_gpu_place():
        return "blas"
    is_16_bit = _compute_dtype(x) in ("float16", "bfloat16")
    wgmma = native.uses_wgmma(x.place.gpu_device_id(), is_16_bit, x.shape[-1], d_hidden)
    return "wgmma" if wgmma and not portable else "portable"


def _compute_dtype(x: Tensor) -> str:
    name = dtype_name(x)
    return (autocast_dtype() or name) if name in _CAST_BY_AMP else name


def _widened(factors: Tensor, x: Tensor) -> Tensor:
    if factors.dtype == paddle.float32 and x.dtype != paddle.float64:
        return factors
    given, wide = dtype_name(factors), "float64" if dtype_name(x) == "float64" else "float32"
    return factors.astype(wide) if given != wide and "float" in given else factors


def _autocast(tensors: list[Tensor]) -> list[Tensor]:
    # Paddle does not cast the inputs of custom operators.
    if autocast_dtype() is None:
        return tensors
    return [
        t if dtype_name(t) == _compute_dtype(t) else t.astype(_compute_dtype(t)) for t in tensors
    ]


def _wanted_grads(activations: Sequence[Tensor], parameters: Sequence[Tensor]) -> int:
    # While a program is being built, an activation's gradient can still be asked for later.
    wanted = [not (t.stop_gradient and paddle.in_dynamic_mode()) for t in activations]
    wanted += [not t.stop_gradient for t in parameters]
    return sum(flag << position for position, flag in enumerate(wanted))
