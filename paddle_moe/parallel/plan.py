"""Which ranks hold a copy of each tensor, and how its gradient becomes the true one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from paddle import Tensor, nn

from .._paddle.fleet import model_wrappers, tied_to_an_earlier_stage
from .._paddle.layers import state_of
from ..dispatch.layer_plan import LayerPlan
from ..dispatch.token_split import split_among
from ..experts.bank import ExpertBank
from ..layer import MoE
from ..ops.ranks import ALONE, Ranks
from .replicas import Copies, find_replicas, handle_of
from .topology import Topology


@dataclass(frozen=True)
class TensorPlan:
    """What becomes of one parameter or buffer.

    Attributes:
        key: Its name in the model.
        index: Its number among the distinct tensors of all ranks.
        copies: The groups within which it must stay alike.
        is_expert: Whether it belongs to spread experts, whose gradients are wholly ours to reduce.
            The others' are also averaged over the batches, and summed over the segments.
        summed_over: The ranks whose gradients we add up.
        scale: The factor on those.
        counts_in_norm: Whether this is the one rank that speaks for it, if it updates it.
    """

    key: str
    index: int
    copies: tuple[Ranks, ...]
    is_expert: bool
    summed_over: Ranks
    scale: float
    counts_in_norm: bool


@dataclass(frozen=True)
class Plan:
    """A model's place on the ranks.

    Attributes:
        tensors: By their handles.
        num_copies: For each of the distinct tensors of all ranks, how many ranks hold it.
        ep_groups: Those of this rank's spread experts, in the order of the layers.
        has_spread_experts: On any rank.
    """

    topology: Topology
    for_layers: LayerPlan
    tensors: Mapping[Hashable, TensorPlan]
    num_copies: tuple[int, ...]
    ep_groups: tuple[Ranks, ...]
    has_spread_experts: bool

    def __getitem__(self, tensor: Tensor) -> TensorPlan:
        return self.tensors[handle_of(tensor)]

    def in_order(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return each once, in an order that all ranks share."""
        return sorted({handle_of(t): t for t in tensors}.values(), key=lambda t: self[t].index)


def make_plan(
    model: nn.Layer, trained: list[Tensor], topology: Topology, *, sequence_parallel: bool
) -> Plan:
    """Plan for the model as it stands, and any further tensors that train. A collective."""
    model = model_wrappers(model)[-1]
    layers = model.sublayers(include_self=True)
    banks = [bank for bank in layers if isinstance(bank, ExpertBank) and bank.placement.is_spread]
    replicas = find_replicas(model, banks, topology)
    state = _each_once(state_of(model) | {f"optimizer[{i}]": t for i, t in enumerate(trained)})
    for key, tensor in state.items():
        if getattr(tensor, "no_sync", False) and handle_of(tensor) not in replicas:
            raise ValueError(f"{key} has no_sync set, but is not part of any known experts")
    if topology.tensor.size > 1:
        _require_split(banks, layers)

    identities = {
        key: _identity(key, tensor, replicas.get(handle_of(tensor)), topology)
        for key, tensor in state.items()
    }
    reports = topology.gather((topology.position.data, list(identities.values()), bool(banks)))
    holders = Counter(identity for _, held, _ in reports for identity in held)
    numbers = {identity: index for index, identity in enumerate(holders)}
    sees_a_share = {handle_of(p) for part in _after_token_split(layers) for p in part.parameters()}
    spoken_for = {handle_of(tensor) for tensor in tied_to_an_earlier_stage(model)}

    def plan_for(key: str, tensor: Tensor) -> TensorPlan:
        numbering = key, numbers[identities[key]]
        speaks = handle_of(tensor) not in spoken_for
        if handle_of(tensor) in replicas:
            ranks = replicas[handle_of(tensor)].ranks
            # With sharding, only the one replica that updates it is asked.
            speaks &= topology.sharding.size > 1 or ranks.rank == 0
            return TensorPlan(*numbering, (ranks,), True, ranks, 1 / topology.num_batches, speaks)
        alike = ALONE if _is_cut(tensor) else topology.tensor
        speaks &= topology.data.rank == topology.segments.rank == alike.rank == 0
        summed_over = topology.tensor if handle_of(tensor) in sees_a_share else ALONE
        copies = (alike, topology.segments, topology.sharding, topology.data)
        return TensorPlan(*numbering, copies, False, summed_over, 1.0, speaks)

    return Plan(
        topology,
        LayerPlan(
            split_among(topology.tensor, sequence_parallel=sequence_parallel),
            data_groups=(topology.data, topology.sharding),
            batch_of_rank=tuple(batch for batch, _, _ in reports),
            context=topology.context,
            averages_context=topology.context != topology.segments,
        ),
        MappingProxyType(
            {handle_of(tensor): plan_for(key, tensor) for key, tensor in state.items()}
        ),
        num_copies=tuple(holders.values()),
        ep_groups=tuple(dict.fromkeys(bank.placement.ranks for bank in banks)),
        has_spread_experts=any(has_banks for _, _, has_banks in reports),
    )


def _each_once(state: dict[str, Tensor]) -> dict[str, Tensor]:
    first_keys = {handle_of(tensor): key for key, tensor in reversed(state.items())}
    return {key: tensor for key, tensor in state.items() if first_keys[handle_of(tensor)] == key}


def _is_cut(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "is_distributed", False))


def _identity(key: str, tensor: Tensor, copies: Copies | None, topology: Topology) -> Hashable:
    """Return what is equal on the ranks that hold copies of the tensor, and on no others."""
    if copies is not None:
        return copies.members, copies.tie or key
    return topology.stage, key, topology.tensor.rank if _is_cut(tensor) else None


def _after_token_split(layers: list[nn.Layer]) -> list[nn.Layer]:
    blocks = [layer for layer in layers if isinstance(layer, MoE)]
    return [part for moe in blocks for part in (moe.experts, moe.shared) if part is not None]


def _require_split(banks: list[ExpertBank], layers: list[nn.Layer]) -> None:
    within_layers = set(map(id, _after_token_split(layers)))
    if any(id(bank) not in within_layers for bank in banks):
        raise ValueError(
            "under tensor parallelism, experts with an ep_group must be part of an MoE layer, "
            "which splits the tokens; pass your own router as MoE(router=...)"
        )
