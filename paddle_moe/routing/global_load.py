"""The experts' load in the global batch: on all data ranks, in the step's calls so far."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._paddle.modes import in_backward
from .._paddle.recompute import recomputations
from ..ops.collectives import shake_hands, sum_over_ranks
from ..ops.ranks import Ranks
from .first_pass import FirstPass


class Load(NamedTuple):
    """What a call's balance loss is measured against.

    Attributes:
        counts: `[experts]` float64 slots.
        num_slots: The call's, as a mean over the data ranks. Dividing by this, and not by its own,
            makes the ranks' mean loss that of their joined batches.
    """

    counts: Tensor
    num_slots: Tensor


class GlobalLoad:
    """One router's running sum."""

    def __init__(self) -> None:
        self._data_groups: tuple[Ranks, ...] | None = None
        self._counts: Tensor | None = None
        self._first_pass = FirstPass[Load]()

    def __deepcopy__(self, memo: dict[int, Any]) -> GlobalLoad:
        return GlobalLoad()  # No optimizer would ever reset a copy's.

    def sum_over(self, data_groups: tuple[Ranks, ...]) -> None:
        """Called once there is an optimizer that will `reset` it."""
        self._data_groups = tuple(ranks for ranks in data_groups if ranks.size > 1)

    def reset(self) -> None:
        """Begin the next global batch."""
        self._counts = None

    def add(self, counts: Tensor) -> Load:
        """Add a call's float64 counts, on every data rank. A repeat gets its first pass's load."""
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "balance_over='global' trains in dygraph mode only, since a static program or a "
                "trace cannot keep its sum"
            )
        if self._data_groups is None:
            raise RuntimeError(
                "balance_over='global' must know where a batch ends: pass the model and the "
                "optimizer through paddle_moe.parallel.prepare, also in one process"
            )
        within = recomputations()
        if in_backward():
            if (recalled := self._first_pass.recall(within)) is None:
                raise RuntimeError(
                    "balance_over='global' cannot find the first pass of this call in a backward "
                    "pass: recompute only with fleet's functions or a PyLayer"
                )
            return recalled
        for ranks in self._data_groups:
            shake_hands("the global batch's load", ranks.id, counts)
            counts = sum_over_ranks(counts, ranks.id)
        self._counts = counts if self._counts is None else self._counts + counts
        num_ranks = paddle.full([], math.prod(ranks.size for ranks in self._data_groups), "float64")
        load = Load(self._counts, counts.sum() / num_ranks)
        self._first_pass.keep(load, within)
        return load
