"""Tunes the decoder's experts with LoRA."""

from __future__ import annotations

import time

import numpy as np
import paddle
from comparison import Evaluation
from corpus import Corpus, Windows
from decoder import Decoder
from paddle import Tensor
from paddle.nn import functional

import paddle_moe

RANK = 8


def evaluate(model: Decoder, windows: Windows) -> Evaluation:
    """Run the model without training it."""
    model.eval()
    with paddle.no_grad():
        loss, logits = _loss_and_logits(model, windows)
    return Evaluation(loss.item(), np.array(logits[0].numpy()))


def tune(model: Decoder, corpus: Corpus, peak_rate: float) -> None:
    """Take a step for each batch. All but the adapters stay as they are."""
    paddle_moe.add_lora(model, rank=RANK)
    adapters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    print(f"Tuning {sum(int(np.prod(a.shape)) for a in adapters):,} parameters of rank {RANK}")

    steps = len(corpus.batches)
    rate = paddle.optimizer.lr.LambdaDecay(peak_rate, lambda step: 1 - step / steps)
    optimizer = paddle.optimizer.Adam(rate, parameters=adapters)
    model.train()
    start = time.perf_counter()
    for step, windows in enumerate(corpus.batches, 1):
        loss = _loss_and_logits(model, windows)[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        rate.step()
        seconds = time.perf_counter() - start
        print(f"step {step:3}/{steps}  loss {loss.item():.3f}  {seconds:4.0f} s", flush=True)


def _loss_and_logits(model: Decoder, windows: Windows) -> tuple[Tensor, Tensor]:
    logits = model(paddle.to_tensor(windows[:, :-1]))
    return functional.cross_entropy(logits, paddle.to_tensor(windows[:, 1:])), logits
