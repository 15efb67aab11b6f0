"""Timing calls on one rank, or on several in step."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from numpy.typing import NDArray

from ..ops.collectives import gather_objects
from ..ops.ranks import Ranks

Call = Callable[[], object]

_BATCH_SECONDS = 0.2


def seconds(calls: Sequence[Call], ranks: Ranks, rounds: int = 5) -> NDArray[np.float64]:
    """Return what each call takes on the slowest rank, as `[calls, rounds]`.

    A round has a batch of each call, so that a drift in the machine's speed affects all alike.
    """
    for call in calls:
        _batch(call, 1, ranks)
    counts = [max(1, round(_BATCH_SECONDS / _batch(call, 1, ranks))) for call in calls]
    batches = list(zip(calls, counts, strict=True))
    return np.transpose([[_batch(*batch, ranks) for batch in batches] for _ in range(rounds)])


def _batch(call: Call, count: int, ranks: Ranks) -> float:
    """All ranks get the same result, and so agree on the counts and start each batch together."""
    start = timeit.default_timer()
    for _ in range(count):
        call()
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    return max(gather_objects(timeit.default_timer() - start, ranks)) / count
