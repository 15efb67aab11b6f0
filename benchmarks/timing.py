"""One way of timing, for every implementation."""

import math
import statistics
import time
from collections.abc import Callable

Step = Callable[[], object]
BATCHES = 7
BATCH_MS = 30  # At least.


def median_ms(step: Step, synchronize: Step, min_calls: int = 10) -> float:
    """Return the median over batches of the time of one call."""
    calls = _calls_per_batch(step, synchronize, min_calls, BATCH_MS)
    return statistics.median(_batch_ms(step, synchronize, calls) for _ in range(BATCHES))


def median_ratio(
    step: Step, baseline: Step, synchronize: Step, turns: int = 60, turn_ms: int = BATCH_MS
) -> float:
    """Return the median ratio over turns, since a card's clock drifts by several percent."""
    calls, ratios = _calls_per_batch(step, synchronize, 4, turn_ms), []
    for turn in range(turns):
        order = 1 if turn % 2 else -1
        first, second = (_batch_ms(each, synchronize, calls) for each in (step, baseline)[::order])
        ratios.append((first / second) ** order)
    return statistics.median(ratios)


def long_turn_ratio(step: Step, baseline: Step, synchronize: Step) -> float:
    """Likewise, in turns long enough for the card's clock to follow each one's power draw."""
    return median_ratio(step, baseline, synchronize, turns=6, turn_ms=250)


def settled_ms(step: Step, synchronize: Step) -> float:
    """Return the time of one call, once the card's clock has had a while to follow its power."""
    calls = _calls_per_batch(step, synchronize, 2, 60)
    _batch_ms(step, synchronize, calls)
    return _batch_ms(step, synchronize, 2 * calls)


def _calls_per_batch(step: Step, synchronize: Step, min_calls: int, min_ms: int) -> int:
    step()
    return max(min_calls, math.ceil(min_ms / _batch_ms(step, synchronize, min_calls)))


def _batch_ms(step: Step, synchronize: Step, calls: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / calls
