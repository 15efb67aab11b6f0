"""What all kinds of experts share: a placement, and a dispatcher that brings them their tokens."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .._paddle.fleet import Group, is_handed_to_fleet
from .._paddle.layers import WithRankLocalState
from .._paddle.modes import call_eagerly_under_old_tracers, same_in_every_mode
from ..checks import require_count
from ..dispatch.choice import dispatcher_for
from ..dispatch.dispatcher import Batch, Dispatcher, DispatchingLayer
from ..dispatch.layer_plan import LayerPlan, PlannedLayer
from ..dispatch.placement import Placement
from ..ops.hardware import require_usable
from ..ops.library import native
from ..ops.ranks import ranks_of
from .sharded_state import require_sharded_state, sharded_state


def place_experts(num_experts: int, ep_group: Group | None) -> Placement:
    """Check a constructor's arguments, and spread the experts in order."""
    require_usable(paddle.get_device())
    num_experts = require_count("num_experts", num_experts, native.max_experts)
    ranks = ranks_of("ep_group", ep_group)
    if num_experts < ranks.size:
        raise ValueError(
            f"num_experts = {num_experts} leaves some of ep_group's {ranks.size} ranks without one"
        )
    return Placement.in_order(num_experts, ranks)


class ExpertBank(WithRankLocalState, PlannedLayer, DispatchingLayer):
    """This rank's experts. A subclass says how they `compute`.

    Attributes:
        num_experts: Of all ranks together.
        local_experts: The ids of those that this rank holds.
    """

    takes_fp8 = False  # Whether `compute` would round the tokens to FP8 anyway.

    def __init__(self, placement: Placement, d_hidden: int | None) -> None:
        super().__init__(differs_between_ranks=placement.is_spread)
        self.placement, self._dispatcher = placement, dispatcher_for(placement, d_hidden)
        self.num_experts, self.local_experts = placement.num_experts, placement.local_experts
        self._awaits_plan = placement.is_spread

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Return the sum of `score * expert(token)` over each token's choices.

        Every rank of the group must make this call, with any number of tokens.

        Args:
            x: `[..., d_model]`.
            ids: `[..., k]`, int32 or int64. -1, like any id out of range, marks an unused slot.
                A token may name one expert twice.
            scores: `[..., k]`, of any float type.

        Returns:
            `[..., d_model]`.
        """
        dispatcher = self.dispatcher()
        batch = Batch(x, self.addressed(ids), scores, in_fp8=self.takes_fp8)
        started = dispatcher.start(batch, self.weights())
        arrived = dispatcher.finish(started)
        return dispatcher.combine(self.compute(arrived), arrived)

    def dispatcher(self) -> Dispatcher:
        """Return what brings these experts their tokens, unless that would train them wrongly."""
        if self._awaits_plan and self.training:
            _refuse_fleet()
        return self._dispatcher

    def addressed(self, ids: Tensor) -> Tensor:
        """Return what the dispatcher knows these experts by."""
        return ids

    def compute(self, batch: Batch) -> Tensor:
        """As `forward`, for tokens that have arrived, with ids numbered within this rank."""
        raise NotImplementedError

    def weights(self) -> tuple[Tensor | None, ...]:
        """Return the tensors that `compute` is known to use, before it has run."""
        return ()

    def expert_ids(self) -> dict[str, int]:
        """Return the id of each sublayer that is one whole expert, by its key."""
        return {}

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """As for any Layer, and it says which experts this rank holds."""
        require_sharded_state()
        state = super().sharded_state_dict(structured_name_prefix)
        return sharded_state(state, structured_name_prefix, self.placement, self.expert_ids())

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`, which sees to the gradients from here on."""
        self._awaits_plan = False
        self._keep_apart()

    def _await_plan(self) -> None:
        """For when the parameters have changed, so that no earlier plan covers them."""
        self._awaits_plan = self.placement.is_spread
        self._keep_apart()


call_eagerly_under_old_tracers(ExpertBank.forward)


@same_in_every_mode
def _refuse_fleet() -> None:
    if is_handed_to_fleet():
        raise RuntimeError(
            "fleet and DataParallel would get these experts' gradients wrong. Add the line "
            "`optimizer = paddle_moe.parallel.prepare(model, optimizer)` after wrapping both"
        )
