"""The layer with `precision="fp8"` against itself in bfloat16."""

from __future__ import annotations

import numpy as np

from paddle_moe import keep_fp8_weights

from .data import decode
from .report import print_table
from .shapes import SHAPES
from .timing import Step, median_ratio
from .workload import Workload, synchronize

# Three products in a row each add about 4%, from rounding their two operands.
LEAST_ERROR, MOST_ERROR = 0.03, 0.08


def report(shapes: list[str]) -> None:
    """Print the speed-ups with the weights already cast, and with a cast in each call."""
    header = ["Shape", "Forward", "Step", "Forward with cast", "Step with cast", "Error of y"]
    header += ["Held MiB, bfloat16", "Held MiB, FP8"]
    rows = (_row(name) for name in shapes if SHAPES[name].trains)
    print_table("Speed-up of FP8 over bfloat16", header, rows)


def _row(name: str) -> list[str]:
    plain = Workload(SHAPES[name])
    fp8 = Workload(plain.shape, precision="fp8")
    error = _error_of_y(fp8, plain)
    if not LEAST_ERROR < error < MOST_ERROR:
        raise SystemExit(f"wrong FP8 results at {plain.shape}: a relative error of {error}")
    pairs = (fp8.forward, plain.forward), (fp8.step, plain.step)
    with keep_fp8_weights(fp8.moe):
        speed_ups = [_speed_up(*pair) for pair in pairs]
    speed_ups += [_speed_up(*pair) for pair in pairs]
    return [name, *speed_ups, f"{error:.3f}", f"{plain.held_mib():.0f}", f"{fp8.held_mib():.0f}"]


def _error_of_y(workload: Workload, baseline: Workload) -> float:
    y, expected = (decode(each.forward().numpy()[::64]) for each in (workload, baseline))
    return float(np.linalg.norm(y - expected) / np.linalg.norm(expected))


def _speed_up(step: Step, baseline: Step) -> str:
    # Turns must be long, or the card's clock would follow the two layers' mean power.
    return f"{1 / median_ratio(step, baseline, synchronize, turns=4, turn_ms=200):.2f}"
