"""The layer with `precision="fp8"` against itself in bfloat16."""

from __future__ import annotations

from contextlib import nullcontext

import numpy as np

from paddle_moe import keep_fp8_weights

from .data import decode
from .report import print_table
from .shapes import SHAPES
from .timing import settled_ms
from .workload import Workload, synchronize

# Three products in a row each add about 4%, from rounding their two operands.
LEAST_ERROR, MOST_ERROR = 0.03, 0.08
TURNS = 3


def report(shapes: list[str]) -> None:
    """Print the speed-ups with the weights already cast, and with a cast in each call."""
    header = ["Shape", "Forward ms", "Step ms", "Forward", "Step", "Forward with cast"]
    header += ["Step with cast", "Error of y", "Held MiB, bfloat16", "Held MiB, kept", "Held MiB"]
    rows = (_row(name) for name in shapes if SHAPES[name].trains)
    print_table("Time in bfloat16, and FP8's speed-up over it", header, rows)


def _row(name: str) -> list[str]:
    plain = Workload(SHAPES[name])
    fp8 = Workload(plain.shape, precision="fp8")
    error = _error_of_y(fp8, plain)
    if not LEAST_ERROR < error < MOST_ERROR:
        raise SystemExit(f"wrong FP8 results at {plain.shape}: a relative error of {error}")
    ways = (plain, False), (fp8, True), (fp8, False)
    turns = np.array([[_figures(*way) for way in ways] for _ in range(TURNS)])
    times, held = turns[..., :2], turns[-1, :, 2]
    speed_ups = np.median(times[:, :1] / times[:, 1:], axis=0)
    return [
        name,
        *(f"{ms:.3f}" for ms in np.median(times[:, 0], axis=0)),
        *(f"{speed_up:.2f}" for speed_up in speed_ups.flat),
        f"{error:.3f}",
        *(f"{mib:.0f}" for mib in held),
    ]


def _figures(workload: Workload, keeps: bool) -> list[float]:
    with keep_fp8_weights(workload.moe) if keeps else nullcontext():
        times = [settled_ms(step, synchronize) for step in (workload.forward, workload.step)]
        return [*times, workload.held_mib()]


def _error_of_y(workload: Workload, baseline: Workload) -> float:
    y, expected = (decode(each.forward().numpy()[::64]) for each in (workload, baseline))
    return float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
