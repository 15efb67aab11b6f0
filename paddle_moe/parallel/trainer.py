"""The prepared optimizer's part in experts that move, and in those that have copies."""

from __future__ import annotations

import weakref
import zlib
from typing import TYPE_CHECKING

from paddle import Tensor, nn

from .._paddle.optimizers import (
    parameters_of,
    slots_of,
    take_up_pending_state,
    unwrapped,
    with_inner,
)
from ..dispatch.placement import Placement
from ..experts.moving import set_trainer, summing_copies
from ..experts.stacked import StackedExperts
from ..ops.collectives import shake_hands
from ..ops.copies import Partners, pull_rows
from ..ops.ranks import ALONE
from .gradients import gradient_of
from .movable import IS_TIED, tied_parameters
from .plan import Plan
from .survey import Survey

if TYPE_CHECKING:
    from .optimizer import ExpertOptimizer


class ExpertTrainer:
    """Knows which ranks update each stacked parameter. Making it is a collective.

    Attributes:
        rules: The plain optimizer, and any within it.
    """

    def __init__(self, optimizer: ExpertOptimizer, model: nn.Layer, survey: Survey) -> None:
        self.rules, self._survey = with_inner(unwrapped(optimizer)), survey
        self._is_reduced = weakref.WeakMethod(optimizer.is_reduced)
        self._given = {parameter.name for parameter in parameters_of(optimizer)}
        layers, self._tied = model.sublayers(include_self=True), tied_parameters(model)
        stacked = (layer for layer in layers if isinstance(layer, StackedExperts))
        self._banks = [bank for bank in stacked if bank.placement.is_spread]
        self._updaters = _find_updaters(self._banks, parameters_of(self.rules[0]), optimizer.plan)
        for bank in self._banks:
            set_trainer(bank, self)

    def sum_over_copies(self, used: list[Tensor]) -> None:
        """Give each copy of an expert the gradient of all. The replicas' are in it already.

        In that order, the copies get the same bits, and so never drift apart.
        """
        names = {parameter.name for parameter in used}
        for bank in (bank for bank in self._banks if bank.placement.has_spares):
            trained = {key: p for key, p in bank.named_parameters() if p.name in names}
            _require_alike(list(trained), bank.placement)
            pulls = summing_copies(bank.placement)
            for parameter in (p for p in trained.values() if p.name in self._updaters):
                pull_rows(gradient_of(parameter), pulls, self._updaters[parameter.name])

    def before_move(self) -> None:
        """As for any `Trainer`, like the method below."""
        if (is_reduced := self._is_reduced()) and is_reduced():
            raise ValueError("grad_norm or clip_grad_norm_ has begun a step: finish that first")
        self._survey.forget_sizes()
        for rule in self.rules:
            take_up_pending_state(rule)

    def kept_for(self, parameter: Tensor) -> tuple[dict[str, Tensor], Partners]:
        if parameter.name in self._tied:  # `rebalance` may have seen only a part of the model.
            raise ValueError(f"{parameter.name} {IS_TIED}")
        if not parameter.stop_gradient and parameter.name not in self._given:
            raise ValueError(f"{parameter.name} trains, but not with the prepared optimizer")
        state: dict[str, Tensor] = {}
        for depth, rule in enumerate(self.rules if parameter.name in self._updaters else ()):
            slots, master = slots_of(rule, parameter)
            slots |= {} if master is None else {"master_weight": master}
            state |= {"inner." * depth + name: slot for name, slot in slots.items()}
        return state, self._updaters.get(parameter.name, Partners(ALONE, ()))


def _find_updaters(
    banks: list[StackedExperts], updated: list[Tensor], plan: Plan
) -> dict[str, Partners]:
    """For each parameter that this rank updates, return who updates the other ranks' parts of it.

    Under sharding that is one replica of each, and they need not share an `ep_group`.
    """
    topology, names = plan.topology, {parameter.name for parameter in updated}
    own = [
        (p, bank.placement.ranks) for bank in banks for p in bank.parameters() if p.name in names
    ]
    reports = topology.gather({(topology.stage, plan[p].key): group.rank for p, group in own})
    updaters = {}
    for parameter, group in own:
        key, members = (topology.stage, plan[parameter].key), list(group.members)
        for rank, report in enumerate(reports):
            if key in report and key not in reports[members[report[key]]]:
                members[report[key]] = rank
        is_group = tuple(members) == group.members
        ranks, places = (group, range(group.size)) if is_group else (topology.world, members)
        updaters[parameter.name] = Partners(ranks, tuple(places))
    return updaters


def _require_alike(trained: list[str], placement: Placement) -> None:
    """Ranks that differed in these would wait for each other's rows for good."""
    digest = zlib.crc32(repr((trained, placement.experts_by_rank)).encode())
    try:
        shake_hands(f"the sum over copies {digest:08x}", placement.ranks.id)
    except ValueError as error:
        raise ValueError(
            "experts with spares must have the same placement and train the same parameters on "
            f"all ranks of their ep_group. This rank trains {trained}"
        ) from error
