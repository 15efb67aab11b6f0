"""One rank of eight over a simulated link, against the one-GPU layer with as much work."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from unittest import mock

import numpy as np
import paddle

from paddle_moe._paddle.fleet import Group
from paddle_moe.dispatch import pipeline
from paddle_moe.ops.library import native

from .compiling import load
from .data import decode
from .report import print_table
from .shapes import SHAPES, Shape
from .timing import long_turn_ratio
from .workload import TOLERANCES, Workload, synchronize

RANKS = 8
SPEEDS = (300, 50)  # GB/s each way.
# Of all ranks together. The deepseek shape is one rank's part of the model.
EXPERTS = {"qwen3": 128, "deepseek": 256}
_GROUP_ID = 10**6


class SimulatedLink:
    """The transport of mirror.cc, and a group that uses it."""

    def __init__(self, ranks: int = RANKS) -> None:
        self._library, self._ranks = load("mirror.cc", "paced_copy.cu"), ranks
        self.group = mock.Mock(Group, id=_GROUP_ID, rank=0, ranks=range(ranks), backend="mirror")
        opener = ctypes.cast(self._library.OpenMirror, ctypes.c_void_p)
        native.set_transport(_GROUP_ID, opener.value)

    @contextlib.contextmanager
    def running_at(self, gigabytes_per_second: float) -> Iterator[None]:
        """Layers that are spread over `group` work within this."""
        self._library.SetLink(self._ranks, ctypes.c_float(gigabytes_per_second))
        with mock.patch.object(paddle.distributed, "get_group", return_value=self.group):
            yield


def in_series() -> contextlib.AbstractContextManager[object]:
    """Return a context in which layers exchange as traced ones do, with no overlap."""
    return mock.patch.object(pipeline, "is_traced", return_value=True)


def report() -> None:
    """Print the step time as a multiple of the one-GPU layer's."""
    link = SimulatedLink()
    header = ["Shape", "GB/s", "Pipelined", "In series", "Held MiB", "The same in series"]
    rows = (row for name in EXPERTS for row in _rows(name, link))
    print_table(f"One rank of {RANKS}, simulated: step time over the one-GPU layer's", header, rows)


def check(spread: Workload, local: Workload) -> None:
    """Exit unless the results are those of `local`, which must have this rank's experts."""
    routing = spread.moe.router(spread.x)
    ids, scores = routing.ids.numpy(), routing.scores.detach()

    def results(workload: Workload) -> list[np.typing.NDArray[np.float64]]:
        experts = workload.moe.experts
        y = experts(workload.x, paddle.to_tensor(ids % experts.num_experts), scores)
        paddle.autograd.backward([y], [workload.y_grad])
        leaves = workload.x, experts.up_weight, experts.down_weight
        x_grad, *of_weights = (leaf.grad.numpy() for leaf in leaves)
        for leaf in leaves:
            leaf.clear_gradient(False)
        return [decode(a) for a in (y.numpy(), x_grad, *(grad[:, :8] for grad in of_weights))]

    for ours, expected in zip(results(spread), results(local), strict=True):
        if not np.linalg.norm(ours - expected) <= TOLERANCES[spread.dtype] * np.linalg.norm(
            expected
        ):
            raise SystemExit(f"wrong results over the simulated link at {spread.shape}")


def _rows(name: str, link: SimulatedLink) -> Iterator[list[object]]:
    alone = Workload(SHAPES[name])
    spread = Workload(alone.shape._replace(experts=EXPERTS[name]), ep_group=link.group)
    own_part: Shape = alone.shape._replace(experts=EXPERTS[name] // RANKS)
    with link.running_at(max(SPEEDS)):
        check(spread, alone if own_part == alone.shape else Workload(own_part))
    for speed in SPEEDS:
        with link.running_at(speed):
            ratio, held = long_turn_ratio(spread.step, alone.step, synchronize), spread.held_mib()
            with in_series():
                serial = long_turn_ratio(spread.step, alone.step, synchronize), spread.held_mib()
        yield [name, speed, f"{ratio:.2f}", f"{serial[0]:.2f}", f"{held:.0f}", f"{serial[1]:.0f}"]
