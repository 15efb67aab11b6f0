"""Moving experts between ranks, with all that belongs to them.

Rows go straight from one rank to another, a tensor at a time, and every tensor keeps its memory.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from paddle import Tensor

from .._paddle.state_dicts import PLACEMENT
from .._paddle.tensors import dtype_name, has_values, mark_as_changed
from ..dispatch.placement import Copy, Placement
from ..ops.collectives import gather_objects, together
from ..ops.copies import Partners, Pulls, pull_rows
from ..ops.ranks import Ranks

if TYPE_CHECKING:
    from .stacked import StackedExperts


class Trainer(Protocol):
    """What keeps the optimizer's state of some experts."""

    def before_move(self) -> None:
        """Get ready, or raise ValueError."""

    def kept_for(self, parameter: Tensor) -> tuple[dict[str, Tensor], Partners]:
        """Return this rank's state by name, and who keeps that of the other ranks' experts."""


# Kept apart from the experts, so that a copy of a model has none.
_trainers: weakref.WeakKeyDictionary[object, weakref.ref[Trainer]] = weakref.WeakKeyDictionary()


def set_trainer(experts: StackedExperts, trainer: Trainer) -> None:
    """For as long as that lives."""
    _trainers[experts] = weakref.ref(trainer)


def trainer_of(experts: object) -> Trainer | None:
    """Return it, if there is one."""
    return _trainers[experts]() if experts in _trainers else None


def require_movable(banks: Mapping[str, StackedExperts], ranks: Ranks) -> None:
    """Raise ValueError on all of `ranks` unless each one's `banks` can `move`. A collective."""
    try:
        own = together(lambda: {name: _manifest(name, bank) for name, bank in banks.items()}, ranks)
    except ValueError as error:
        raise ValueError(f"the experts cannot move: {error}") from error
    for mismatch in _mismatches(dict(zip(ranks.members, gather_objects(own, ranks), strict=True))):
        raise ValueError(f"the experts cannot move: {mismatch}")


def move(experts: StackedExperts, placement: Placement) -> None:
    """Bring them to their new rows. All ranks that hold them or their replicas must call this."""
    old = experts.placement
    if placement == old:
        return
    pulls, summing = _pulls_between(old, placement), summing_copies(old)
    repeats = sorted(set(range(placement.local_room)).difference(*placement.first_copies()))
    for tensor, peers, axis, is_gradient in _cargo("", experts).values():
        if is_gradient:  # Each copy has a part of it. One will have it all.
            pull_rows(tensor, summing, peers)
        pull_rows(tensor, pulls._replace(cleared=repeats if is_gradient else ()), peers, axis)
    for tensor in experts.stacks().values():
        mark_as_changed(tensor)  # So that the backward pass of an earlier call raises.
    experts.place(placement)


def summing_copies(placement: Placement) -> Pulls:
    """Give every copy of an expert the sum of all, added up in one order."""
    rows = sorted((expert, row) for row, expert in enumerate(placement.local_experts))
    copied = [(placement.copies[e], row) for e, row in rows if len(placement.copies[e]) > 1]
    pairs = [(copy.rank, row) for copies, row in copied for copy in copies]
    return Pulls(pairs, pairs)


def _pulls_between(old: Placement, new: Placement) -> Pulls:
    here, sent, received = old.ranks.rank, [], []
    for sources, targets in zip(old.copies, new.copies, strict=True):
        for turn, target in enumerate(target for target in targets if target not in sources):
            source = _nearest(sources, target, turn)
            sent += [(target.rank, source.row)] * (source.rank == here)
            received += [(source.rank, target.row)] * (target.rank == here)
    return Pulls(sent, received)


def _nearest(sources: list[Copy], target: Copy, turn: int) -> Copy:
    return next((s for s in sources if s.rank == target.rank), sources[turn % len(sources)])


class _Cargo(NamedTuple):
    tensor: Tensor
    peers: Partners
    axis: int = 0  # The one that runs over the experts.
    is_gradient: bool = False


def _cargo(name: str, experts: StackedExperts) -> dict[str, _Cargo]:
    """Return what this rank holds of them, in an order that all ranks share."""
    ranks = experts.placement.ranks
    group, trainer, cargo = Partners(ranks, tuple(range(ranks.size))), trainer_of(experts), {}
    for key, tensor in experts.stacks().items():
        if not has_values(tensor):
            raise ValueError(f"{name}.{key} was made under LazyGuard, and has no values yet")
        if tensor.shape[:1] != [experts.placement.local_room]:
            raise ValueError(
                f"{name}.{key} has shape {list(tensor.shape)}, not one row for each expert"
            )
        cargo[key] = _Cargo(tensor, group)
        for kind in ("grad", "main_grad"):
            if (gradient := getattr(tensor, kind, None)) is not None and has_values(gradient):
                cargo[f"{key}.{kind}"] = _Cargo(gradient, group, is_gradient=True)
        state, keepers = trainer.kept_for(tensor) if trainer else ({}, group)
        for kind, kept in sorted(state.items()):
            axis = kept.ndim - tensor.ndim  # ASGD keeps several gradients.
            if kept.shape[axis:] == tensor.shape and str(kept.place) == str(tensor.place):
                cargo[f"{key}.{kind}"] = _Cargo(kept, keepers, axis)
            elif math.prod(kept.shape) > 1:  # Otherwise it counts steps, alike on all ranks.
                raise ValueError(
                    f"the optimizer's {kind} has shape {list(kept.shape)} on {kept.place}, unlike "
                    f"{name}.{key}, which has {list(tensor.shape)} on {tensor.place}"
                )
    return cargo


class _Entry(NamedTuple):
    """What must be equal on the ranks that exchange rows of a tensor."""

    holders: tuple[int, ...]
    description: object


def _manifest(name: str, experts: StackedExperts) -> dict[str, _Entry]:
    if not experts.measured_load():
        raise ValueError(f"{name} was built for a static program")
    if trainer := trainer_of(experts):
        trainer.before_move()
    placement = experts.placement
    entries = {PLACEMENT: _Entry(placement.ranks.members, placement.experts_by_rank)}
    for key, (tensor, (ranks, places), axis, _) in _cargo(name, experts).items():
        row = tensor.shape[:axis], tensor.shape[axis + 1 :], dtype_name(tensor)
        entries[key] = _Entry(tuple(ranks.members[place] for place in places), row)
    return entries


def _mismatches(by_rank: Mapping[int, Mapping[str, Mapping[str, _Entry]]]) -> Iterator[str]:
    for rank, banks in by_rank.items():
        for name, entries in banks.items():
            for key, entry in entries.items():
                for peer in (peer for peer in entry.holders if peer in by_rank):
                    if by_rank[peer].get(name, {}).get(key) != entry:
                        yield f"{name}.{key} of rank {rank} has no match on rank {peer}"
