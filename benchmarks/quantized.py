"""The layer after `quantize` against itself in bfloat16, at the decode shape's widths."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import Tensor
from paddle.device.cuda.graphs import CUDAGraph

from paddle_moe import MoE, quantize
from paddle_moe._paddle.tensors import adopt_values

from .data import Array, decode, random_layer
from .report import print_table
from .shapes import SHAPES, Shape
from .timing import BATCH_MS, Step, median_ratio
from .workload import NextLayer, synchronize, time_ms

SHAPE = SHAPES["decode"]
TOKENS = (64, 1, 512, 4096)
DISTINCT_EXPERTS = 3  # The others repeat these, since rounding runs on the host.
# The error of y lies between these, from rounding the weights of three matrices.
ERRORS = {"fp8": (0.03, 0.06), "int8": (0.007, 0.02), "int4": (0.1, 0.2), "mxfp4": (0.15, 0.25)}


def report() -> None:
    """Print the forward pass's speed-ups from CUDA graphs, and those with an input gradient."""
    header = ["Format", "Weights MiB", "Tokens", "Pass", "ms", "Speed-up", "Error of y"]
    title = f"Quantised experts on {paddle.device.cuda.get_device_name()}"
    print_table(title, header, _rows())


def _rows() -> Iterator[list[str]]:
    values = random_layer(SHAPE._replace(tokens=max(TOKENS)), "bfloat16", DISTINCT_EXPERTS)
    plain, plain_mib = _measured_layer(values, None)
    for format in (None, *ERRORS):
        moe, mib = _measured_layer(values, format) if format else (plain, plain_mib)
        labels = [format or "bfloat16", f"{mib:.0f}"]
        for tokens in TOKENS:
            x = paddle.to_tensor(values["x"][:tokens])
            with _replayed(moe, x) as (step, y), _replayed(plain, x) as (baseline, expected):
                figures = _figures(step, baseline if format else None, tokens)
                error = _error(y, expected)
            if format and not ERRORS[format][0] < error < ERRORS[format][1]:
                raise SystemExit(f"wrong {format} results at {tokens} tokens: an error of {error}")
            yield [*labels, str(tokens), "forward", *figures, f"{error:.3f}"]
        step, baseline = (_with_input_gradient(each, values) for each in (moe, plain))
        figures = _figures(step, baseline if format else None, max(TOKENS))
        yield [*labels, str(max(TOKENS)), "with x's gradient", *figures, ""]


def _measured_layer(values: dict[str, Array], format: str | None) -> tuple[MoE, float]:
    """Return a frozen layer, and the MiB that it takes on the card."""
    few = _empty_layer(SHAPE._replace(experts=DISTINCT_EXPERTS, top_k=1)).experts
    for name, weight in few.named_parameters():
        adopt_values(weight, paddle.to_tensor(values[name]))
    if format:
        quantize(few, format)
    before = paddle.device.cuda.memory_allocated()
    moe = _empty_layer(SHAPE)
    adopt_values(moe.router.weight, paddle.to_tensor(values["router"]))
    if format:
        quantize(moe, format)
    for all_, some in zip(moe.experts.matrices(), few.matrices(), strict=True):
        adopt_values(all_, paddle.to_tensor(np.resize(some.numpy(), all_.shape)))
    for parameter in moe.parameters():
        parameter.stop_gradient = True
    return moe, (paddle.device.cuda.memory_allocated() - before) / 2**20


def _empty_layer(shape: Shape) -> MoE:
    paddle.set_default_dtype("bfloat16")
    with paddle.LazyGuard():
        moe = MoE(*shape[1:5])
    paddle.set_default_dtype("float32")
    return moe


@contextmanager
def _replayed(moe: MoE, x: Tensor) -> Iterator[tuple[Step, Tensor]]:
    graph = CUDAGraph()
    with paddle.no_grad():
        moe(x)
        graph.capture_begin()
        y = moe(x)
        graph.capture_end()
    graph.replay()  # A capture computes nothing.
    yield graph.replay, y
    graph.reset()


def _with_input_gradient(moe: MoE, values: dict[str, Array]) -> Step:
    x = paddle.to_tensor(values["x"], stop_gradient=False)
    y_grad = paddle.to_tensor(values["y_grad"])
    unit = paddle.to_tensor([1.0], place=paddle.CPUPlace())

    def step() -> None:
        paddle.autograd.backward([NextLayer.apply(moe(x), y_grad, unit)], [unit])
        x.clear_gradient(False)

    return step


def _figures(step: Step, baseline: Step | None, tokens: int) -> list[str]:
    # A large batch draws so much power that the card's clock falls, and needs time to settle.
    turn_ms = 100 if tokens == max(TOKENS) else BATCH_MS
    ratio = median_ratio(step, baseline, synchronize, 4, turn_ms) if baseline else 1
    return [f"{time_ms(step):.4f}", f"{1 / ratio:.2f}"]


def _error(y: Tensor, expected: Tensor) -> float:
    actual, wanted = (decode(each.numpy()) for each in (y, expected))
    return float(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))
