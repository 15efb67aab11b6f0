"""Experts that are the rows of a few tensors. Such experts can move between ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle import arrays
from .._paddle.layers import WithFixedBuffers, state_of
from .._paddle.modes import same_in_every_mode
from .._paddle.state_dicts import PLACEMENT, WithSavedPlacement
from .._paddle.tensors import adopt_values, beside, dtype_name, is_given
from ..dispatch.choice import dispatcher_for
from ..dispatch.layer_plan import LayerPlan
from ..dispatch.pipeline import PipelinedDispatcher
from ..dispatch.placement import Placement
from ..ops.copies import choose_copies
from .bank import ExpertBank
from .moving import move, require_movable, trainer_of
from .plain_state import encode_placement, placement_within
from .sharded_state import require_sharded_state

_TABLE, _LOAD = "_copy_table", "_expert_load"


class StackedExperts(WithSavedPlacement, ExpertBank, WithFixedBuffers):
    """Each of its tensors has a row for each of this rank's experts, and then any free ones.

    The dispatcher knows only rows. A table on the device says which rows hold each expert, so a
    trace or a CUDA graph stays right when the experts move.
    """

    def __init__(self, placement: Placement, d_hidden: int | None) -> None:
        super().__init__(placement, d_hidden)
        self._fused_width, self._is_traced = d_hidden, False
        if placement.is_spread and paddle.in_dynamic_mode():
            self._fixed[_TABLE] = paddle.to_tensor(placement.table_of_copies())
            self._add_fixed(_LOAD, placement.num_experts, 0, "int64", saved=False)

    def addressed(self, ids: Tensor) -> Tensor:
        """Turn the experts' ids into their copies' numbers, and count them."""
        table = self._find_fixed(_TABLE)
        if not is_given(table):
            return ids
        if not paddle.in_dynamic_mode():
            self._is_traced = True
        if self.placement.has_copies and self.training:
            _require_trainer(self)
        return choose_copies(ids, table, self._fixed[_LOAD], self.placement.ranks.rank)

    def stacks(self) -> dict[str, Tensor]:
        """Return every tensor that must follow the experts, once, by its key."""
        rows = [self.placement.local_room]
        unsaved = {key: t for key, t in self.named_buffers() if t.shape[:1] == rows}
        return dict({id(t): (key, t) for key, t in (state_of(self) | unsaved).items()}.values())

    def place(self, placement: Placement) -> None:
        """Note that the rows now hold these experts."""
        self.placement, self.local_experts = placement, placement.local_experts
        arrays.write(self._fixed[_TABLE], placement.table_of_copies())
        self._mark_counted_rows()

    def add_free_rows(self, count: int) -> None:
        """Called by `add_spares`. The tensors stay the same objects."""
        for tensor in self.stacks().values():
            adopt_values(tensor, _with_more_rows(tensor, count))
        old = self.placement
        placement = Placement(old.ranks, old.experts_by_rank, [rows + count for rows in old.room])
        self._fixed[_TABLE] = beside(
            self._fixed[_TABLE], paddle.to_tensor(placement.table_of_copies())
        )
        earlier, later = self._dispatcher, dispatcher_for(placement.of_rows(), self._fused_width)
        if isinstance(earlier, PipelinedDispatcher) and isinstance(later, PipelinedDispatcher):
            later.limit_tokens(earlier.max_tokens, self._fixed[_TABLE].place)
        self._dispatcher = later
        self.place(placement)

    def is_traced(self) -> bool:
        """Say whether a program holds its tensors' shapes."""
        return self._is_traced

    def measured_load(self) -> list[int]:
        """Return how many slots this rank has sent to each expert. Empty if they cannot move."""
        return self._fixed[_LOAD].tolist() if _LOAD in self._fixed else []

    def set_measured_load(self, load: list[int]) -> None:
        """Count on from these numbers."""
        arrays.write(self._fixed[_LOAD], np.array(load))

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`."""
        super().follow_plan(plan)
        self._mark_counted_rows()

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """As for any Layer, and it says which experts this rank holds.

        Paddle can describe only one run of them. So experts that have moved first return to their
        first places, with their optimizer state, and every rank must then make this call.
        """
        require_sharded_state()
        if not self.placement.is_in_order:
            require_movable({structured_name_prefix or "the experts": self}, self.placement.ranks)
            move(self, self.placement.restored())
        return super().sharded_state_dict(structured_name_prefix)

    def _mark_counted_rows(self) -> None:
        """Tell the gradient's norm to leave out all but the first copy of each expert."""
        placement = self.placement
        for parameter in self.parameters() if placement.has_spares else ():
            parameter.counted_rows = placement.first_copies()

    def _saved_placement(self) -> Tensor | None:
        return None if self.placement.is_in_order else encode_placement(self.placement)

    def _before_load(self, incoming: Mapping[str, Any]) -> Callable[[], None] | None:
        is_plain = self.placement.is_in_order and not self.placement.has_spares
        if not incoming or (is_plain and PLACEMENT not in incoming):
            return None
        if _TABLE not in self._fixed:
            raise ValueError(
                "state_dict holds one rank's experts after a rebalance, which load only into "
                "experts that are spread alike, in dygraph mode: use parallel.save_checkpoint"
            )
        placement = placement_within(incoming, state_of(self), self.placement)
        return functools.partial(self.place, placement)


@same_in_every_mode
def _require_trainer(experts: object) -> None:
    if paddle.is_grad_enabled() and trainer_of(experts) is None:
        raise RuntimeError(
            "some of these experts have copies, whose gradients nothing would add up: train them "
            "with the optimizer that paddle_moe.parallel.prepare returns, or call model.eval()"
        )


def _with_more_rows(tensor: Tensor, count: int) -> Tensor:
    """Repeat the last, since zeros are not valid in every format."""
    values = arrays.read(tensor)
    values = np.concatenate([values, *[values[-1:]] * count])
    grown = beside(tensor, paddle.empty(values.shape, dtype_name(tensor)))
    arrays.write(grown, values)
    return grown
