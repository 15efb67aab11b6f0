"""This rank's part of the model, under keys and in places that do not depend on the layout."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn

from ..._paddle.fleet import PipelineLayer, model_wrappers, split_axis
from ..._paddle.layers import state_of
from ..._paddle.state_dicts import PLACEMENT
from ...dispatch.placement import Placement
from ...experts.bank import ExpertBank
from ...experts.sharded_state import is_stacked, outside_experts
from ..topology import Topology
from .errors import CheckpointError
from .pieces import Piece

MODEL = "model/"


class Held(NamedTuple):
    """A tensor of this rank's, and which part of the whole it is.

    Attributes:
        may_differ: Whether nothing keeps the ranks' copies alike, so that a save must compare them.
        elements: For a slot under `split_param`, those of the flat piece that its last axis holds.
        experts: If experts have moved or have spares, the id of each along the piece's axis. Free
            rows may follow. The piece then gives only the shapes.
    """

    tensor: Tensor
    piece: Piece
    may_differ: bool = False
    elements: range | None = None
    experts: Sequence[int] | None = None

    def pieces(self) -> list[tuple[Piece, tuple[slice, ...]]]:
        """Return the parts of the whole that it holds, each with its index into the tensor."""
        if self.experts is None:
            return [(self.piece, ())]
        leading = (slice(None),) * self.piece.axis
        return [
            (self.piece._replace(start=expert, stop=expert + 1), (*leading, slice(row, row + 1)))
            for row, expert in enumerate(self.experts)
        ]

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.piece.own_shape())

    @property
    def is_frozen(self) -> bool:
        """Whether it is a dygraph parameter that does not train."""
        return isinstance(self.tensor, Tensor) and not getattr(self.tensor, "trainable", True)


def model_state(model: nn.Layer, topology: Topology) -> dict[str, Held]:
    """Return what the model's state dict holds."""
    model = model_wrappers(model)[-1]
    if type(model).__name__.startswith("GroupSharded"):
        raise CheckpointError("model is wrapped for sharding stage 2 or 3, which is not supported")
    layers = model.sublayers(include_self=True)
    banks = [layer for layer in layers if isinstance(layer, ExpertBank)]
    stacks = _stacks(banks)
    pieces = _tensor_parallel_pieces(layers, topology)
    is_spread = {id(t): b.placement.is_spread for b in banks for t in state_of(b).values()}
    state = {}
    for key, tensor in _live_state(model, banks).items():
        if isinstance(tensor, Tensor) and tensor.is_dist():
            raise CheckpointError(f"{key} is an auto-parallel tensor, which is not supported")
        if getattr(tensor, "no_sync", False) and id(tensor) not in is_spread:
            raise CheckpointError(f"{key} differs between ranks, in a way that is not known")
        stored_key, names_an_expert = _with_expert_ids(key, model)
        is_placed = names_an_expert or id(tensor) in pieces
        state[MODEL + _without_chunks(stored_key, model)] = stacks.get(id(tensor)) or Held(
            tensor,
            pieces.get(id(tensor), Piece(tuple(tensor.shape))),
            may_differ=is_spread.get(id(tensor), False) and not is_placed,
        )
    return state


def _live_state(model: nn.Layer, banks: list[ExpertBank]) -> dict[str, Tensor]:
    """Return its state dict, but with the tensors themselves where a hook has put copies."""
    live, state = state_of(model), dict(model.state_dict())
    known = set(map(id, (*live.values(), *model.parameters(), *model.buffers())))
    has_moved = not all(bank.placement.is_in_order for bank in banks)
    for key in [key for key, value in state.items() if id(value) not in known]:
        if key not in live and key.rpartition(".")[2] == PLACEMENT and has_moved:
            del state[key]  # A checkpoint holds the experts by their ids.
            continue
        if key not in live:
            raise CheckpointError(
                f"the state dict's {key} is no parameter or buffer, so it could not be loaded"
            )
        state[key] = live[key]
    return state


def _stacks(banks: list[ExpertBank]) -> dict[int, Held]:
    return {
        id(tensor): _stack(tensor, bank.placement)
        for bank in banks
        for tensor in outside_experts(state_of(bank), bank.expert_ids()).values()
        if bank.placement.is_spread and is_stacked(tensor, bank.placement)
    }


def _stack(tensor: Tensor, placement: Placement) -> Held:
    experts, count = placement.local_experts, placement.num_experts
    if isinstance(experts, range) and len(experts) == placement.local_room:
        return Held(tensor, _part(tensor, 0, experts, count))
    return Held(tensor, _part(tensor, 0, range(placement.local_room), count), experts=experts)


def _tensor_parallel_pieces(layers: list[nn.Layer], topology: Topology) -> dict[int, Piece]:
    ranks, pieces = topology.tensor, {}
    for layer in layers if ranks.size > 1 else ():
        for name, parameter in layer.named_parameters(include_sublayers=False):
            if parameter.is_distributed and not isinstance(layer, ExpertBank):
                axis = _split_axis(layer, name)
                size = parameter.shape[axis]
                own = range(ranks.rank * size, (ranks.rank + 1) * size)
                pieces[id(parameter)] = _part(parameter, axis, own, ranks.size * size)
    return pieces


def _part(tensor: Tensor, axis: int, own: range, whole_size: int) -> Piece:
    shape = list(tensor.shape)
    shape[axis] = whole_size
    return Piece(tuple(shape), axis % len(shape), own.start, own.stop)


def _split_axis(layer: nn.Layer, name: str) -> int:
    if (axis := split_axis(layer, getattr(layer, name))) is not None:
        return axis
    raise CheckpointError(
        f"{type(layer).__name__}.{name} is split among tensor ranks: set its split_axis to say how"
    )


def _with_expert_ids(key: str, model: nn.Layer) -> tuple[str, bool]:
    """Name each listed expert on the key's path by its id, and say whether there was one."""
    layer: Any = model
    names, found = key.split("."), False
    for index, name in enumerate(key.split(".")[:-1]):
        if isinstance(layer, ExpertBank) and name in (ids := layer.expert_ids()):
            names[index], found = str(ids[name]), True
        layer = getattr(layer, name, None)
    return ".".join(names), found


def _without_chunks(key: str, model: nn.Layer) -> str:
    # An interleaved pipeline names a layer by its chunk's first layer and its place in the chunk.
    if isinstance(model, PipelineLayer) and model.get_num_virtual_stages() > 1:
        return re.sub(r"^(\d+)\.(\d+)", lambda match: str(int(match[1]) + int(match[2])), key)
    return key
