"""Which ranks hold a copy of each parameter, and whose gradients add up to its true one."""

from __future__ import annotations

from typing import NamedTuple

import paddle.distributed as dist
from paddle import Tensor, nn

from ..capacity import Senders
from ..dispatch import ExpertBank
from ..layer import MoE
from ..ops.ranks import Ranks, ranks_of
from ..router import Router
from ..tensor_split import TensorSplit
from .groups import Members, make_groups
from .topology import Position, Topology


class _Report(NamedTuple):
    position: Position
    ep_groups: list[Members]  # Of each layer whose experts are spread.


class Layout:
    """A model's place on the ranks. Building it is a collective, and sets the model's layers up.

    Attributes:
        replicas: For each parameter of experts that are spread, by name, the ranks that hold the
            same ones. Its true gradient is the sum over them, divided by the number of batches.
        split_names: The other parameters that see only this tensor rank's share of the tokens.
    """

    def __init__(self, model: nn.Layer, topology: Topology, sequence_parallel: bool) -> None:
        self.topology = topology
        layers = model.sublayers(include_self=True)
        banks = [bank for bank in layers if isinstance(bank, ExpertBank) and bank._ranks.size > 1]
        reports = topology.gather(_Report(topology.position, [b._ranks.members for b in banks]))
        _require_one_stage(reports)

        copies = [_copies_of_each(rank, reports) for rank in range(len(reports))]
        groups = make_groups((members for of_rank in copies for members in of_rank), topology)
        self.replicas: dict[str, Ranks] = {}
        for bank, members in zip(banks, copies[dist.get_rank()], strict=True):
            replicas = ranks_of("the replicas", groups[members])
            self.replicas |= {parameter.name: replicas for parameter in bank.parameters()}
            bank._awaits_prepare = False

        for name, parameter in model.named_parameters():
            if getattr(parameter, "no_sync", False) and parameter.name not in self.replicas:
                raise ValueError(f"{name} has no_sync set, but is not part of any known experts")

        self.split_names: set[str] = set()
        for layer in layers:
            if isinstance(layer, Router):
                layer._data_ranks = [topology.data, topology.sharding]
                layer._senders = _distinct(layer._senders, [report.position for report in reports])
            if isinstance(layer, MoE) and topology.tensor.size > 1:
                layer._split = TensorSplit(topology.tensor, sequence_parallel)
                parts = [part for part in (layer.experts, layer.shared) if part is not None]
                self.split_names |= {p.name for part in parts for p in part.parameters()}
        self.split_names -= self.replicas.keys()
        if topology.tensor.size > 1:
            _require_split(banks, layers)

    def is_first_copy(self, parameter: Tensor) -> bool:
        """Say whether this is the one rank that speaks for a parameter that it updates."""
        topology = self.topology
        if not getattr(parameter, "is_firstly_shared", True):  # Tied across stages.
            return False
        if parameter.name in self.replicas:
            return topology.sharding.size > 1 or self.replicas[parameter.name].rank == 0
        return topology.data.rank == 0 and (topology.tensor.rank == 0 or parameter.is_distributed)


def _require_one_stage(reports: list[_Report]) -> None:
    for rank, report in enumerate(reports):
        stage = report.position.stage
        for members in report.ep_groups:
            if any(reports[member].position.stage != stage for member in members):
                raise ValueError(
                    f"ep_group must lie within one pipeline stage, but {list(members)} does not"
                )
        for other, peer in enumerate(reports):
            sizes, peer_sizes = ([len(group) for group in r.ep_groups] for r in (report, peer))
            if peer.position.stage == stage and sizes != peer_sizes:
                raise ValueError(
                    f"the layers' ep_group sizes must be the same throughout a stage, but are "
                    f"{sizes} on rank {rank} and {peer_sizes} on rank {other}"
                )


def _copies_of_each(rank: int, reports: list[_Report]) -> list[Members]:
    own = reports[rank]
    stage = [r for r, report in enumerate(reports) if report.position.stage == own.position.stage]
    return [
        tuple(r for r in stage if reports[r].ep_groups[layer].index(r) == members.index(rank))
        for layer, members in enumerate(own.ep_groups)
    ]


def _distinct(senders: Senders, positions: list[Position]) -> Senders:
    if senders.group_size == 1:
        return senders
    batches = [positions[rank].data for rank in dist.get_group(senders.group_id).ranks]
    return Senders.of_batches(senders.group_id, batches, positions[dist.get_rank()].data)


def _require_split(banks: list[ExpertBank], layers: list[nn.Layer]) -> None:
    within_layers = {id(layer.experts) for layer in layers if isinstance(layer, MoE)}
    if any(id(bank) not in within_layers for bank in banks):
        raise ValueError(
            "under tensor parallelism, experts with an ep_group must be part of an MoE layer, "
            "which splits the tokens; pass your own router as MoE(router=...)"
        )
