"""The layer with `precision="fp8"` against itself in bfloat16."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial

import numpy as np

from paddle_moe import keep_fp8_weights
from paddle_moe.experts.fp8 import fp8_copies_in

from .data import decode
from .report import print_table
from .shapes import SHAPES
from .timing import Step, settled_ms
from .workload import Workload, synchronize

# Three products in a row each add about 4%, from rounding their two operands.
LEAST_ERROR, MOST_ERROR = 0.03, 0.08
TURNS = 3
WAYS = ("Kept", "Searched", "Cast")


def report(shapes: list[str]) -> None:
    """Print the speed-ups for each thing that a call may have to do with the weights."""
    header = ["Shape", "Forward ms", "Step ms"]
    header += [f"{way}: {part}" for way in WAYS for part in ("forward", "step")]
    header += ["Error of y", "Held MiB, bfloat16", "Held MiB", "Copies' MiB"]
    rows = (_row(name) for name in shapes if SHAPES[name].trains)
    print_table("Time in bfloat16, and FP8's speed-up over it", header, rows)


def _row(name: str) -> list[str]:
    plain = Workload(SHAPES[name])
    fp8 = Workload(plain.shape, precision="fp8")
    error = _error_of_y(fp8, plain)
    if not LEAST_ERROR < error < MOST_ERROR:
        raise SystemExit(f"wrong FP8 results at {plain.shape}: a relative error of {error}")
    ways = (plain, ""), *((fp8, way) for way in WAYS)
    times = np.array([[_times(*way) for way in ways] for _ in range(TURNS)])
    held = [plain.held_mib(), fp8.held_mib()]
    _forget_copies(fp8)
    held.append(fp8.held_mib() - held[-1])
    speed_ups = np.median(times[:, :1] / times[:, 1:], axis=0)
    return [
        name,
        *(f"{ms:.3f}" for ms in np.median(times[:, 0], axis=0)),
        *(f"{speed_up:.2f}" for speed_up in speed_ups.flat),
        f"{error:.3f}",
        *(f"{mib:.0f}" for mib in held),
    ]


def _times(workload: Workload, way: str) -> list[float]:
    def call(step: Step) -> None:
        if way == "Cast":  # As after an optimizer's step, which changes every block.
            _forget_copies(workload)
        step()

    with keep_fp8_weights(workload.moe) if way == "Kept" else nullcontext():
        steps = workload.forward, workload.step
        return [settled_ms(partial(call, step), synchronize) for step in steps]


def _forget_copies(workload: Workload) -> None:
    for copies in fp8_copies_in(workload.moe):
        copies.forget()


def _error_of_y(workload: Workload, baseline: Workload) -> float:
    y, expected = (decode(each.forward().numpy()[::64]) for each in (workload, baseline))
    return float(np.linalg.norm(y - expected) / np.linalg.norm(expected))
