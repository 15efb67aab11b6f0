"""The routing operators on many ids, against a device copy of those ids."""

from __future__ import annotations

import numpy as np
import paddle
from paddle.device.cuda.graphs import CUDAGraph

from paddle_moe import ops
from paddle_moe.ops.operator import Operator

from .report import print_table
from .timing import Step
from .workload import time_ms

NUM_IDS, NUM_EXPERTS = 2**22, 256
ASSIGN_POS = Operator("assign_pos")  # It can leave out its wait.


def report() -> None:
    """Print each operator's time as a multiple of the copy's."""
    header = [
        "Ids",
        "Copy us",
        "number_count",
        "assign_pos",
        "with its wait",
        "limit_by_capacity",
        "prune_gate",
        "random_routing",
    ]
    rows = (_row(dtype, spread) for dtype in ("int64", "int32") for spread in (NUM_EXPERTS, 1))
    print_table(f"{NUM_IDS:,} ids, {NUM_EXPERTS} experts: time / copy", header, rows)


def _row(dtype: str, spread: int) -> list[str]:
    rng = np.random.default_rng(0)
    values = rng.integers(0, spread, (NUM_IDS // 2, 2)).astype(dtype)
    counts = np.bincount(values.flat, minlength=NUM_EXPERTS).astype(dtype)
    arrays = (values, counts.cumsum(dtype=dtype), counts // 2)
    ids, cum_count, quotas = map(paddle.to_tensor, arrays)
    scores, draws = (paddle.to_tensor(rng.random(s, "float32")) for s in (ids.shape, len(values)))

    copy_ms = _device_ms(lambda: paddle.assign(ids))
    times = [
        _device_ms(lambda: ops.number_count(ids, NUM_EXPERTS)),
        _device_ms(lambda: ASSIGN_POS(X=ids, CumCount=cum_count, trims=False)),
        time_ms(lambda: ops.assign_pos(ids, cum_count)),
        _device_ms(lambda: ops.limit_by_capacity(cum_count, quotas, 1)),
        _device_ms(lambda: ops.prune_gate_by_capacity(ids, quotas, NUM_EXPERTS, 1)),
        _device_ms(lambda: ops.random_routing(ids, scores, draws)),
    ]
    label = f"{dtype}, {'random' if spread > 1 else 'all equal'}"
    return [label, f"{copy_ms * 1e3:.1f}", *(f"{ms / copy_ms:.1f}" for ms in times)]


def _device_ms(call: Step, calls: int = 10) -> float:
    # Python takes longer over these than the device does.
    graph = CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    milliseconds = time_ms(graph.replay) / calls
    graph.reset()
    return milliseconds
