"""The gradients' norm between the backward pass and the step, as one process would find it."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from ..checks import require_factor
from .clip import global_norm, scaled
from .optimizer import ExpertOptimizer


def grad_norm(optimizer: Any) -> Tensor:
    """Return the 2-norm of the whole model's gradient, as a float32 scalar, the same on all ranks.

    Call it on every rank, after the last backward pass of a step, and after `scaler.unscale_`. It
    reduces the gradients, which `step` then does not repeat.

    Args:
        optimizer: What `prepare` returned.
    """
    if not isinstance(optimizer, ExpertOptimizer):
        raise TypeError(
            "optimizer must be what paddle_moe.parallel.prepare returned in dygraph mode, got "
            f"{type(optimizer).__name__}"
        )
    plan = optimizer.plan
    counted = [(p, grad) for p, grad in optimizer.true_gradients() if plan[p].counts_in_norm]
    with paddle.no_grad():
        return global_norm(counted, plan.topology.world).astype("float32").reshape([])


def clip_grad_norm_(optimizer: Any, max_norm: float) -> Tensor:
    """Scale the gradients as `paddle.nn.utils.clip_grad_norm_` would in one process.

    Call it as you would `grad_norm`.

    Args:
        optimizer: What `prepare` returned.
        max_norm: The largest 2-norm to leave them with.

    Returns:
        Their norm before the scaling.
    """
    max_norm = require_factor("max_norm", max_norm)
    norm = grad_norm(optimizer)
    with paddle.no_grad():
        factor = (max_norm / (norm + 1e-6)).clip(max=1.0)
        for _, grad in optimizer.true_gradients():
            scaled(grad, factor)
    return norm
