"""Trains the model, and reports its progress, its experts' load and a sample."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.lib.stride_tricks import sliding_window_view
from paddle import Tensor
from paddle.nn import functional

from .. import RoutingMonitor, RoutingStats, parallel
from .model import CONTEXT, WIDTH, LanguageModel
from .text import VOCABULARY, Bytes, Corpus

BATCH = 16
HELD_OUT_WINDOWS = 128
PEAK_RATE = 4e-3
REPORTS = 10


def run(corpus: Corpus, steps: int, picture: Path | None) -> tuple[float, float]:
    """Train for `steps`; return the held-out losses of the model and of the bigram model.

    Several ranks share out the experts and each batch, and all make every other call alike.
    """
    ranks = dist.get_world_size()
    ep_group = dist.init_parallel_env() if ranks > 1 else None
    paddle.seed(0)
    rng = np.random.default_rng(0)
    model = LanguageModel(ep_group)
    monitor = RoutingMonitor(model)
    held_out = sliding_window_view(corpus.held_out, CONTEXT + 1)[::CONTEXT]
    held_out = held_out[:: -(-len(held_out) // HELD_OUT_WINDOWS)]
    bigram_loss = corpus.bigram_loss(held_out)

    with _precision():
        path = model.blocks[0].moe.gemm_path(paddle.zeros([1, WIDTH]))
    size = sum(int(np.prod(parameter.shape)) for parameter in model.parameters())
    print(f"{size:,} parameters on each of {ranks} rank(s), {len(corpus.train):,} bytes of text")
    print(f"{paddle.get_device()}, {'bfloat16' if _has_bfloat16() else 'float32'}, {path} kernels")
    print(f"Loss in nats per byte; a byte-bigram model gets {bigram_loss:.3f}\n")

    loss, routing = _train(model, monitor, corpus.train, held_out, steps, rng)
    print("\nExpert load over the last steps")
    for index, stats in enumerate(routing.values()):
        shares = np.divide(stats.expert_load, sum(stats.expert_load))
        print(f"  block {index}: " + " ".join(f"{share:4.0%}" for share in shares))
    if picture is not None:
        _draw(monitor, picture)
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
    model: LanguageModel,
    monitor: RoutingMonitor,
    text: Bytes,
    held_out: Bytes,
    steps: int,
    rng: np.random.Generator,
) -> tuple[float, dict[str, RoutingStats]]:
    warm_up = max(1, steps // 20)
    rate = paddle.optimizer.lr.LambdaDecay(
        PEAK_RATE, lambda step: min((step + 1) / warm_up, 1 - step / steps)
    )
    optimizer = paddle.optimizer.AdamW(rate, beta2=0.99, parameters=model.parameters())
    optimizer = parallel.prepare(model, optimizer)
    windows = sliding_window_view(text, CONTEXT + 1)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        batch = rng.integers(len(windows), size=BATCH)
        loss = _loss(model, windows[batch[dist.get_rank() :: dist.get_world_size()]])
        loss.backward()  # The MoE layers add their balance loss's gradient.
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        rate.step()
        if step % max(1, steps // REPORTS) == 0 or step == steps:
            routing = monitor.read(step)
            with paddle.no_grad():
                held_out_loss = _loss(model, held_out).item()
            print(
                f"step {step:5}/{steps}  train {loss.item():.3f}  held-out {held_out_loss:.3f}  "
                f"{time.perf_counter() - start:4.0f} s",
                flush=True,
            )
    return held_out_loss, routing


def _draw(monitor: RoutingMonitor, path: Path) -> None:
    try:
        monitor.plot(path)
    except (ImportError, OSError, ValueError) as error:  # Not worth losing the rest for.
        print(f"No picture of the routing: {error}")
    else:
        print(f"The routing is drawn in {path}")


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
