"""One way of timing, for every implementation."""

import math
import statistics
import time
from collections.abc import Callable

Step = Callable[[], object]
BATCHES = 7


def median_ms(step: Step, synchronize: Step, min_calls: int = 10) -> float:
    """Return the median over batches of the time of one call. A batch lasts at least 30 ms."""

    def batch_ms(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    step()
    calls = max(min_calls, math.ceil(30 / batch_ms(min_calls)))
    return statistics.median(batch_ms(calls) for _ in range(BATCHES))
