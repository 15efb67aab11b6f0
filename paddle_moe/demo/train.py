"""Trains the model, and reports its progress, its experts' load and a sample."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager

import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view
from paddle import Tensor
from paddle.nn import functional

from .. import ops
from .model import CONTEXT, NUM_EXPERTS, WIDTH, LanguageModel
from .text import VOCABULARY, Bytes, Corpus

BATCH = 16
HELD_OUT_WINDOWS = 128
PEAK_RATE = 4e-3
REPORTS = 10


def run(corpus: Corpus, steps: int) -> tuple[float, float]:
    """Train for `steps`; return the held-out losses of the model and of the bigram model."""
    paddle.seed(0)
    rng = np.random.default_rng(0)
    model = LanguageModel()
    held_out = sliding_window_view(corpus.held_out, CONTEXT + 1)[::CONTEXT]
    held_out = held_out[:: -(-len(held_out) // HELD_OUT_WINDOWS)]
    bigram_loss = corpus.bigram_loss(held_out)

    with _precision():
        path = model.blocks[0].moe.gemm_path(paddle.zeros([1, WIDTH]))
    size = sum(int(np.prod(parameter.shape)) for parameter in model.parameters())
    print(f"{size:,} parameters, {len(corpus.train):,} bytes of training text")
    print(f"{paddle.get_device()}, {'bfloat16' if _has_bfloat16() else 'float32'}, {path} kernels")
    print(f"Loss in nats per byte; a byte-bigram model gets {bigram_loss:.3f}\n")

    loss = _train(model, corpus.train, held_out, steps, rng)
    print("\nExpert load on held-out text")
    for index, shares in enumerate(_expert_load(model, held_out)):
        print(f"  block {index}: " + " ".join(f"{share:4.0%}" for share in shares))
    print(f"\nSample\n{_sample(model, bytes(corpus.held_out[:24]), rng)}\n")
    return loss, bigram_loss


def _has_bfloat16() -> bool:
    return paddle.get_device() != "cpu" and paddle.device.cuda.get_device_capability() >= (8, 0)


def _precision() -> AbstractContextManager[None]:
    return paddle.amp.auto_cast(_has_bfloat16(), dtype="bfloat16")


def _loss(model: LanguageModel, windows: Bytes) -> Tensor:
    text = windows.astype("int64")
    with _precision():
        logits = model(paddle.to_tensor(text[:, :-1]))
    return functional.cross_entropy(logits, paddle.to_tensor(text[:, 1:]))


def _train(
    model: LanguageModel, text: Bytes, held_out: Bytes, steps: int, rng: np.random.Generator
) -> float:
    warm_up = max(1, steps // 20)
    rate = paddle.optimizer.lr.LambdaDecay(
        PEAK_RATE, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )
    optimizer = paddle.optimizer.AdamW(rate, beta2=0.99, parameters=model.parameters())
    windows = sliding_window_view(text, CONTEXT + 1)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        loss = _loss(model, windows[rng.integers(len(windows), size=BATCH)])
        loss.backward()  # The MoE layers add their balance loss's gradient.
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        rate.step()
        if step % max(1, steps // REPORTS) == 0 or step == steps:
            with paddle.no_grad():
                held_out_loss = _loss(model, held_out).item()
            print(
                f"step {step:5}/{steps}  train {loss.item():.3f}  held-out {held_out_loss:.3f}  "
                f"{time.perf_counter() - start:4.0f} s",
                flush=True,
            )
    return held_out_loss


def _expert_load(model: LanguageModel, windows: Bytes) -> list[list[float]]:
    counts = []

    def count(_router: object, _inputs: object, routing: tuple[Tensor, ...]) -> None:
        counts.append(ops.number_count(routing[0], NUM_EXPERTS).numpy())

    hooks = [block.moe.router.register_forward_post_hook(count) for block in model.blocks]
    with paddle.no_grad():
        _loss(model, windows)
    for hook in hooks:
        hook.remove()
    return [(layer / layer.sum()).tolist() for layer in counts]


def _sample(model: LanguageModel, prompt: bytes, rng: np.random.Generator) -> str:
    length, temperature = 300, 0.7
    text = list(prompt)
    for _ in range(length):
        with paddle.no_grad(), _precision():
            logits = model(paddle.to_tensor([text[-CONTEXT:]])).numpy()[0, -1]
        text.append(int(np.argmax(logits / temperature + rng.gumbel(size=VOCABULARY))))
    # Control characters would drive the terminal.
    decoded = bytes(text).decode(errors="replace")
    return "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in decoded)
