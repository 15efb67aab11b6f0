"""Weights that several experts share, or that experts share with the rest of the model.

Each rank builds only its own experts, so what one process would tie has to be inferred: a weight
that is older than its expert has one name on all ranks that run the same script.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from enum import Enum, auto
from typing import NamedTuple

from paddle import Tensor, nn

from ..experts.bank import ExpertBank
from ..experts.listed import ExpertList
from .groups import Members
from .topology import Topology


class Evidence(Enum):
    """Why a weight may be shared with other ranks' experts."""

    DENSE = auto()  # The model also holds it outside the experts.
    OLDER = auto()  # It is older than its experts: several of them, or this rank's only one.
    OLDER_IN_ONE = auto()  # It is older than one of this rank's several experts.
    IN_ALL = auto()  # All of this rank's several experts hold it.


class Sharing(NamedTuple):
    """One weight of one rank's, by its Paddle name, and by the one that other ranks know."""

    name: str
    known_as: str
    bank: int
    evidence: frozenset[Evidence]


def find_sharing(model: nn.Layer, banks: list[ExpertBank]) -> list[Sharing]:
    """Return this rank's candidates."""
    dense, found = _dense_keys(model, set(map(id, banks))), []
    for index, bank in enumerate(banks):
        among_experts = _evidence_within(bank) if isinstance(bank, ExpertList) else {}
        for name in (parameter.name for parameter in bank.parameters()):
            if name in dense:
                found.append(Sharing(name, dense[name], index, frozenset({Evidence.DENSE})))
            elif evidence := among_experts.get(name):
                found.append(Sharing(name, name, index, evidence))
    return found


def holders_of_ties(
    of_stage: dict[int, list[Sharing]], replicas: list[list[Members]], topology: Topology
) -> dict[str, Members]:
    """Return the ranks that hold each weight that is tied. Raise where that cannot be told."""
    candidates: dict[str, dict[int, Sharing]] = defaultdict(dict)
    for rank, sharings in of_stage.items():
        for sharing in sharings:
            candidates[sharing.known_as][rank] = sharing
    ties = {}
    for name, holders in candidates.items():
        rank, first = next(iter(holders.items()))
        evidence = frozenset.intersection(*(sharing.evidence for sharing in holders.values()))
        spans_experts = not holders.keys() <= set(replicas[rank][first.bank])
        if Evidence.DENSE in evidence and (
            topology.tensor.size > 1 or len(holders) < len(of_stage)
        ):
            raise ValueError(
                f"{name} is also part of spread experts. That needs it in some expert of every "
                "rank, and no tensor parallelism"
            )
        if Evidence.DENSE in evidence or (spans_experts and Evidence.OLDER in evidence):
            ties[name] = tuple(holders)
        elif Evidence.IN_ALL in evidence:
            raise ValueError(
                f"all of rank {rank}'s experts share the weight {name}, and it cannot be told "
                "whether other ranks' share it too: make it an attribute of the model as well"
            )
        elif Evidence.OLDER in evidence or (spans_experts and Evidence.OLDER_IN_ONE in evidence):
            warnings.warn(
                f"rank {rank}'s experts hold a weight {name} that make_expert did not build. It is "
                "trained apart from the other ranks' experts; to tie it to theirs, make it an "
                "attribute of the model as well",
                RuntimeWarning,
                stacklevel=2,
            )
    return ties


def _dense_keys(layer: nn.Layer, banks: set[int], path: str = "") -> dict[str, str]:
    if id(layer) in banks:
        return {}
    keys = {p.name: path + key for key, p in layer.named_parameters(include_sublayers=False)}
    for key, child in layer.named_children():
        keys = _dense_keys(child, banks, f"{path}{key}.") | keys
    return keys


def _evidence_within(bank: ExpertList) -> dict[str, frozenset[Evidence]]:
    experts: list[list[Tensor]] = [expert.parameters() for expert in bank.layers()]
    holders = Counter(parameter.name for parameters in experts for parameter in parameters)
    found = {}
    for parameters in experts:
        # An expert that was built beforehand, whole, shows nothing by its age.
        partly_new = not all(map(bank.came_from_outside, parameters))
        for parameter in parameters:
            older, count = bank.came_from_outside(parameter), holders[parameter.name]
            holds = {
                Evidence.OLDER: older and (count > 1 or (partly_new and len(experts) == 1)),
                Evidence.OLDER_IN_ONE: older and partly_new,
                Evidence.IN_ALL: count == len(experts) > 1,
            }
            found[parameter.name] = frozenset(kind for kind, true in holds.items() if true)
    return found
