"""The step on a card of which another stream holds some multiprocessors, as NCCL does."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator

import paddle

from .compiling import load
from .report import print_table
from .shapes import SHAPES
from .timing import Step, median_ms
from .workload import Workload

HELD = (4, 16)
TURNS = 3


class Holder:
    """The kernel of hold.cu."""

    def __init__(self) -> None:
        self._library = load("hold.cu")

    @contextlib.contextmanager
    def holding(self, multiprocessors: int) -> Iterator[None]:
        """Nothing within this may wait for the whole device."""
        if error := self._library.Hold(multiprocessors):
            raise SystemExit(f"cannot hold multiprocessors: CUDA error {error}")
        yield
        if not self._library.Release():
            raise SystemExit("the multiprocessors were not held throughout")


def report(shapes: list[str]) -> None:
    """Print the step time as a multiple of that on an idle card."""
    holder = Holder()

    def row(name: str) -> list[str]:
        step = Workload(SHAPES[name]).step
        return [name, *(f"{_slowdown(step, holder, count):.3f}" for count in HELD)]

    header = ["Shape", *(f"{count} held" for count in HELD)]
    print_table("Step time with multiprocessors held, over that without", header, map(row, shapes))


def _slowdown(step: Step, holder: Holder, multiprocessors: int) -> float:
    synchronize, ratios = paddle.device.current_stream().synchronize, []
    for _ in range(TURNS):
        idle = median_ms(step, synchronize, min_calls=3)
        with holder.holding(multiprocessors):
            ratios.append(median_ms(step, synchronize, min_calls=3) / idle)
    return statistics.median(ratios)
