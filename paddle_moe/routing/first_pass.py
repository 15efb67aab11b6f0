"""What a call under `recompute` knew in its first pass, kept for its repeat.

Between the two, any number of other calls may be made, and repeated in any order.
"""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from .._paddle.recompute import Recomputation

Value = TypeVar("Value")


class _Calls(Generic[Value]):
    """The values of one router's calls within one recomputed function."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._num_repeated = 0

    def next(self) -> Value:
        self._num_repeated += 1
        # With `retain_graph`, the function is repeated more than once.
        return self.values[(self._num_repeated - 1) % len(self.values)]


class FirstPass(Generic[Value]):
    """Keeps a value for each of one router's calls. `within` is what `recomputations` gives.

    Attributes:
        num_pending: How many recomputed functions may still ask for one.
    """

    def __init__(self) -> None:
        self.num_pending = 0

    def keep(self, value: Value, within: list[Recomputation]) -> None:
        """Leave it with each function that is in its first pass."""
        for notes, is_repeat in within:
            if is_repeat:
                return
            if self not in notes:
                notes[self] = _Calls()
                self.num_pending += 1
                weakref.finalize(notes[self], self._release)
            notes[self].values.append(value)

    def has(self, within: list[Recomputation]) -> bool:
        """Say whether this call repeats one that kept a value."""
        return self._calls(within) is not None

    def recall(self, within: list[Recomputation]) -> Value | None:
        """Return that value, or None. Call it once in a call."""
        if (calls := self._calls(within)) is None:
            return None
        value = calls.next()
        self.keep(value, within)  # A `recompute` within the repeat has its own first pass.
        return value

    def _calls(self, within: list[Recomputation]) -> _Calls[Value] | None:
        return next((notes.get(self) for notes, is_repeat in within if is_repeat), None)

    def _release(self) -> None:
        self.num_pending -= 1
