"""Finding the ranks that hold the same expert tensors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import paddle.distributed as dist
from paddle import Tensor, nn

from .._paddle.layers import state_of
from ..experts.bank import ExpertBank
from ..ops.ranks import Ranks, ranks_of
from .groups import Members, make_groups
from .ties import Sharing, find_sharing, holders_of_ties
from .topology import Topology


class Copies(NamedTuple):
    """The ranks that hold a tensor of spread experts.

    Attributes:
        members: Their global ranks.
        tie: If different experts share the tensor, what all those ranks know it by.
    """

    members: Members
    ranks: Ranks
    tie: str | None = None


class _Report(NamedTuple):
    stage: int
    ep_groups: list[Members]  # Of each layer whose experts are spread.
    sharing: list[Sharing]


def handle_of(tensor: Tensor) -> Hashable:
    """Return what tells a tensor from all others. Only a parameter's name is sure to be unique."""
    return (
        tensor.name
        if hasattr(tensor, "trainable") or not isinstance(tensor, Tensor)
        else id(tensor)
    )


def find_replicas(
    model: nn.Layer, banks: list[ExpertBank], topology: Topology
) -> dict[Hashable, Copies]:
    """Return those of each of the banks' tensors, by its handle. All ranks must call this."""
    ep_groups = [bank.placement.ranks.members for bank in banks]
    reports = topology.gather(_Report(topology.stage, ep_groups, find_sharing(model, banks)))
    _require_one_stage(reports)
    stages = [[r for r, peer in enumerate(reports) if peer.stage == own.stage] for own in reports]
    replicas = [_replicas_of_each(rank, stage, reports) for rank, stage in enumerate(stages)]
    ties = {
        tuple(stage): holders_of_ties({r: reports[r].sharing for r in stage}, replicas, topology)
        for stage in stages
    }
    wanted = [
        *(m for own in replicas for m in own),
        *(m for t in ties.values() for m in t.values()),
    ]
    groups = make_groups(wanted, topology)

    def copies(members: Members, tie: str | None = None) -> Copies:
        return Copies(members, ranks_of("the replicas", groups[members]), tie)

    rank = dist.get_rank()
    found = {
        handle_of(tensor): copies(members)
        for bank, members in zip(banks, replicas[rank], strict=True)
        for tensor in state_of(bank).values()
    }
    for sharing in reports[rank].sharing:
        if holders := ties[tuple(stages[rank])].get(sharing.known_as):
            found[sharing.name] = copies(holders, sharing.known_as)
    return found


def _require_one_stage(reports: list[_Report]) -> None:
    for rank, report in enumerate(reports):
        for members in report.ep_groups:
            if any(reports[member].stage != report.stage for member in members):
                raise ValueError(
                    f"ep_group must lie within one pipeline stage, but {list(members)} does not"
                )
        for other, peer in enumerate(reports):
            sizes, peer_sizes = ([len(group) for group in r.ep_groups] for r in (report, peer))
            if peer.stage == report.stage and sizes != peer_sizes:
                raise ValueError(
                    f"the layers' ep_group sizes must be the same throughout a stage, but are "
                    f"{sizes} on rank {rank} and {peer_sizes} on rank {other}"
                )


def _replicas_of_each(rank: int, stage: list[int], reports: list[_Report]) -> list[Members]:
    return [
        tuple(r for r in stage if reports[r].ep_groups[layer].index(r) == members.index(rank))
        for layer, members in enumerate(reports[rank].ep_groups)
    ]
