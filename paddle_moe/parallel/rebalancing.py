"""Moving experts so that the ranks get equal work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from .._paddle.optimizers import unwrapped
from ..checks import require_factor
from ..dispatch.placement import Placement
from ..dispatch.planner import DEFAULT_MIN_GAIN, replanned
from ..experts.moving import move, require_movable, trainer_of
from ..experts.stacked import StackedExperts
from ..ops.collectives import together
from .checkpoint.counters import other_state
from .movable import NONE_SPREAD, movable_experts
from .topology import Topology
from .trainer import ExpertTrainer


class Rebalanced(NamedTuple):
    """What `rebalance` did to one layer.

    Attributes:
        before: The busiest rank's share of the measured load over the mean; 1 is even.
        after: The same load's, in the new placement.
        moved: How many experts came to a rank that did not hold them.
    """

    before: float
    after: float
    moved: int


def rebalance(
    model: nn.Layer, optimizer: Any, *, min_gain: float = DEFAULT_MIN_GAIN
) -> dict[str, Rebalanced]:
    """Move experts between ranks to even out the load that they have had, and fill any spares.

    Call it on every rank, between steps. The model computes and learns the same as before. If it
    raises, it does so on every rank, and nothing has changed. In one process it does nothing.

    Args:
        model: A whole model, wrapped or not, or a part of one.
        optimizer: What `prepare` returned; or None for a model that does not train.
        min_gain: It makes no moves that would lower the busiest rank's load by less than this
            share of the mean.

    Returns:
        `(before, after, moved)` for each of this rank's layers, by the name of its experts. The
        first two are the busiest rank's load over the mean, and the last counts experts.
    """
    if not paddle.in_dynamic_mode():
        raise RuntimeError("rebalance needs dygraph mode; a to_static trace follows its moves")
    topology = Topology.current()
    banks, reports = _agreed(topology, model, optimizer, min_gain)
    require_movable(banks, topology.world)

    stage = [rank for rank, report in enumerate(reports) if report.stage == topology.stage]
    loads = {name: np.sum([reports[rank].loads[name] for rank in stage], 0) for name in banks}
    # The ranks take turns to plan, which is quicker, and safe from differences in their rounding.
    turn = stage.index(topology.world.rank)

    def plan_own() -> dict[str, Any]:
        own = list(banks)[turn :: len(stage)]
        return {n: replanned(banks[n].placement, loads[n], min_gain).experts_by_rank for n in own}

    plans = topology.gather(together(plan_own, topology.world))
    planned = {name: by_rank for rank in stage for name, by_rank in plans[rank].items()}

    outcomes = {}
    for name, bank in banks.items():
        old, load = bank.placement, loads[name].tolist()
        move(bank, new := Placement(old.ranks, planned[name], old.room))
        outcomes[name] = Rebalanced(old.imbalance(load), new.imbalance(load), new.arrivals(old))
        # Older steps count for less and less. One rank keeps the sum, however the ranks change.
        bank.set_measured_load((loads[name] // 2 * (turn == 0)).tolist())
    return outcomes


class _Report(NamedTuple):
    stage: int
    loads: Mapping[str, list[int]]
    settings: object  # Equal throughout a stage.


def _agreed(
    topology: Topology, model: nn.Layer, optimizer: Any, min_gain: float
) -> tuple[dict[str, StackedExperts], list[_Report]]:
    """Return this rank's experts and every rank's report, or raise on all ranks."""

    def inspect() -> tuple[dict[str, StackedExperts], _Report]:
        gain, banks = require_factor("min_gain", min_gain), movable_experts(model)
        for name, bank in banks.items():
            _require_own_optimizer(name or "model", bank, optimizer)
        loads = {name: bank.measured_load() for name, bank in banks.items()}
        placements = [(n, b.placement.experts_by_rank, b.placement.room) for n, b in banks.items()]
        return banks, _Report(topology.stage, loads, (gain, placements))

    banks, own = together(inspect, topology.world)
    reports = topology.gather(own)
    for rank, report in enumerate(reports):
        first = next(r for r, other in enumerate(reports) if other.stage == report.stage)
        if report.settings != reports[first].settings:
            raise ValueError(
                f"min_gain, the layers of model or their placement differ between rank {first} and "
                f"rank {rank}"
            )
    if topology.world.size > 1 and not any(report.loads for report in reports):
        raise ValueError(NONE_SPREAD)
    return banks, reports


def _require_own_optimizer(name: str, bank: StackedExperts, optimizer: Any) -> None:
    """Any state that stayed behind would be applied to other experts."""
    trainer = trainer_of(bank)
    if optimizer is None:
        if trainer or (bank.training and not all(p.stop_gradient for p in bank.parameters())):
            raise ValueError(
                f"optimizer is None, but {name} trains: pass what prepare returned, or, for a "
                "model without an optimizer, call model.eval()"
            )
        return
    plain = unwrapped(optimizer)
    if not isinstance(trainer, ExpertTrainer) or trainer.rules[0] is not plain:
        raise ValueError(f"optimizer must be what parallel.prepare returned for {name}")
    for attribute in filter(None, map(other_state, trainer.rules)):
        raise ValueError(
            f"{attribute} holds state outside the optimizer's accumulators, which could not follow "
            "the experts"
        )
