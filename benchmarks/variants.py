"""Our layer against itself: other kernels, another type, more tokens, uneven routing."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle

from .data import Array
from .report import print_table, run_peers
from .shapes import SHAPES
from .timing import long_turn_ratio
from .workload import Workload, synchronize, time_ms


def report(shapes: list[str], routing: Path | None, with_dense: bool) -> None:
    """Print one table for each comparison."""
    of_dense = run_peers("float16", *shapes) if with_dense else []
    dense = {row["shape"]: f"{row['ratio']:.2f}" for row in of_dense}
    header = ["Shape", "float16 / bfloat16", "The same for dense", "Portable / default", "Host ms"]
    rows = (_settings(name, dense.get(name, "")) for name in shapes)
    print_table("Step time with other settings", header, rows)
    print_table("The fine shape with more tokens", ["Tokens", "Step ms", "Held MiB"], _scaling())
    if routing:
        header = ["Layer", "Busiest expert / mean", "Step / even routing"]
        print_table("The granite shape's experts on recorded routing", header, _skew(routing))


def _settings(name: str, dense_ratio: str) -> list[str]:
    default = Workload(SHAPES[name])
    float16, portable = (
        long_turn_ratio(Workload(default.shape, dtype, gemm).step, default.step, synchronize)
        for dtype, gemm in (("float16", "auto"), ("bfloat16", "portable"))
    )
    return [name, f"{float16:.2f}", dense_ratio, f"{portable:.2f}", f"{default.host_ms():.3f}"]


def _scaling() -> Iterator[list[object]]:
    fine = SHAPES["fine"]
    for tokens in (fine.tokens, 10 * fine.tokens):
        figures = Workload(fine._replace(tokens=tokens)).measure()
        yield [tokens, f"{figures['step_ms']:.2f}", f"{figures['held_mib']:.0f}"]


def _skew(path: Path) -> Iterator[list[object]]:
    shape = SHAPES["granite"]
    workload, size = Workload(shape), (shape.tokens, shape.top_k)

    def step_ms(choices: Array) -> float:
        ids = paddle.to_tensor(np.resize(choices, size).astype("int64"))
        scores = paddle.to_tensor(np.full(size, 1 / shape.top_k, "float32"), stop_gradient=False)

        def step() -> None:
            workload.backward(workload.moe.experts(workload.x, ids, scores))
            scores.clear_gradient(False)

        return time_ms(step)

    layers = np.load(path)["expert_ids"]
    peaks = [np.bincount(ids.flat).max() * shape.experts / ids.size for ids in layers]
    # Each run of a few tokens gets every expert once.
    every_expert = np.tile(np.arange(shape.experts), (shape.tokens, 1))
    even = np.random.default_rng(0).permuted(every_expert, axis=1)
    for layer in np.argsort(peaks)[[0, len(peaks) // 2, -1]]:
        yield [layer, f"{peaks[layer]:.1f}", f"{step_ms(layers[layer]) / step_ms(even):.2f}"]
