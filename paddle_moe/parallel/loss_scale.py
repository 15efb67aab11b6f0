"""Keeping the auxiliary losses' factor equal to the loss scale over the accumulation steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from ..aux_loss import set_aux_loss_scale
from .wrappers import model_wrappers

# `scale` is among them because it may switch the scaler off, between forward and backward.
_CHANGE_THE_SCALE = ("scale", "_update", "load_state_dict", "set_init_loss_scaling")


def follow_loss_scale(
    model: nn.Layer, scaler: paddle.amp.GradScaler | None, accumulate_steps: int | None
) -> None:
    """Set the factor now, and again whenever this one scaler's scale changes."""
    steps = accumulate_steps or _pipeline_steps(model)
    applied: Any = None

    def refresh() -> None:
        nonlocal applied
        # The scaler replaces its tensor and never writes to it, so this needs no read of it.
        scale = scaler._scale if scaler is not None and scaler.is_enable() else 1.0
        if scale is not applied:
            set_aux_loss_scale(model, scale / steps)
            applied = scale

    def then_refresh(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            refresh()
            return result

        return wrapped

    refresh()
    for name in _CHANGE_THE_SCALE if scaler is not None else ():
        setattr(scaler, name, then_refresh(getattr(scaler, name)))


def _pipeline_steps(model: nn.Layer) -> int:
    for wrapper in model_wrappers(model)[:-1]:
        if hasattr(wrapper, "train_batch"):
            # With this set, it divides the gradients afterwards, ours among them.
            return 1 if getattr(wrapper, "_delay_scale_loss", False) else wrapper.accumulate_steps
    return 1
