"""Our part in each of the Trainer's steps. This module imports PaddleFormers."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import paddle
from paddleformers.trainer import MoECorrectionBiasAdjustCallback, TrainerCallback

from ..experts.fp8 import keep_fp8_weights
from ..routing.aux_loss import set_aux_loss_scale
from ..routing.monitor import RoutingMonitor
from ..routing.router import update_selection_bias
from .gate import Gate


class RoutingCallback(TrainerCallback):
    """Scales the auxiliary loss, keeps FP8 weights, moves the selection bias and logs routing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._micro_batches = ExitStack()

    @contextmanager
    def around_training(self) -> Iterator[None]:
        """End a step that an exception cuts short, for which the Trainer has no event."""
        with self._micro_batches:
            yield

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Start counting."""
        model, rate = self._trainer.model, self._bias_update_rate()
        for gate in model.sublayers():
            if isinstance(gate, Gate) and gate.options.selection_bias:
                is_frozen = gate.weight.stop_gradient or args.freeze_training
                gate.options = replace(gate.options, bias_update_rate=0.0 if is_frozen else rate)
        self._monitor = RoutingMonitor(model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Follow the loss scale. The Trainer divides by the accumulation steps afterwards."""
        self._micro_batches.close()  # `Trainer.train(trainer)` passes by `around_training`.
        self._micro_batches.enter_context(keep_fp8_weights(self._trainer.model))
        if self._trainer.do_grad_scaling:
            set_aux_loss_scale(self._trainer.model, self._trainer.scaler.scale(paddle.ones([1])))

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Stop keeping the FP8 weights, which are about to change."""
        self._micro_batches.close()

    def on_optimizer_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Move the selection bias."""
        update_selection_bias(self._trainer.model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Add to a log that is due. From `on_log`, it would come too late for the reporters."""
        self._micro_batches.close()  # An epoch may end within a step.
        if not control.should_log:
            return
        layers = self._monitor.read(state.global_step).values()
        self._trainer.global_training_logs.update(
            routing_imbalance=max(layer.imbalance for layer in layers),
            routing_dead_experts=sum(layer.dead_experts for layer in layers),
            routing_entropy=statistics.fmean(layer.entropy for layer in layers),
        )

    on_epoch_end = on_step_end

    def _bias_update_rate(self) -> float:
        # The stock callback does not find our gates, so its work falls to us.
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, MoECorrectionBiasAdjustCallback):
                return callback.update_lr
        return self._trainer.args.moe_router_bias_update_rate
