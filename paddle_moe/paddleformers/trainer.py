"""Joins an accelerated model to the stock Trainer."""

from __future__ import annotations

from typing import Any

from .._paddle.fleet import hybrid_group
from .block import FusedBlock
from .refusals import require_supported
from .spreading import mend_moe_optimizer


def attach(trainer: Any) -> None:
    """Add what a Trainer omits for an accelerated model. Call it on every rank, before `train`.

    It spreads the experts by `expert_model_parallel_size`, moves the selection bias by
    `moe_router_bias_update_rate`, scales the auxiliary loss with a float16 loss, and logs routing
    statistics. If it raises, nothing has changed.

    Raises:
        ValueError: If the model is not accelerated, or this comes too late or a second time.
        NotImplementedError: If the Trainer's arguments ask for a layout that is not supported.
    """
    from paddleformers.trainer import Trainer

    from .callback import RoutingCallback

    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a PaddleFormers Trainer, got {type(trainer).__name__}")
    blocks = [layer for layer in trainer.model.sublayers() if isinstance(layer, FusedBlock)]
    if not blocks:
        raise ValueError("trainer's model is not accelerated: call accelerate(model) first")
    if any(isinstance(other, RoutingCallback) for other in trainer.callback_handler.callbacks):
        raise ValueError("trainer is attached already")
    require_supported(trainer.args, blocks)

    if trainer.args.expert_model_parallel_size > 1:
        if trainer.optimizer is not None:
            raise ValueError("trainer has an optimizer already, so its experts cannot be spread")
        mend_moe_optimizer()
        ep_group = hybrid_group().get_expert_parallel_group()
        replicas = hybrid_group().get_moe_sharding_parallel_group()
        for block in blocks:
            block.spread(ep_group, replicas)
    trainer.add_callback(callback := RoutingCallback(trainer))
    trainer.train = callback.around_training()(trainer.train)
