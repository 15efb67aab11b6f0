"""This rank's tensors, under keys and in places that do not depend on the layout.

A model's keys are "model/" and its state dict's. An optimizer's are "optimizer/", a parameter's
key, "/", and the name of a slot such as "moment1".
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from ..._paddle.fleet import PipelineLayer, model_wrappers, split_axis
from ..._paddle.optimizers import create_slots, parameters_of, slots_of
from ...experts.bank import ExpertBank
from ...experts.fused import Experts
from ...experts.listed import ListedExperts
from ..topology import Topology
from .files import CheckpointError, Piece

MASTER_WEIGHT = "master_weight"


class Held(NamedTuple):
    """A tensor of this rank's, and which part of the whole it is."""

    tensor: Tensor
    piece: Piece


def model_state(model: nn.Layer, topology: Topology) -> dict[str, Held]:
    """Return what the model's state dict holds."""
    model = model_wrappers(model)[-1]
    pieces: dict[int, Piece] = {}
    tensor, renumbered = topology.tensor, {}
    for path, layer in model.named_sublayers(include_self=True):
        if isinstance(layer, ListedExperts) and layer.key_offset:
            renumbered[f"{path}.".lstrip(".")] = layer.key_offset
        for name, parameter in layer.named_parameters(include_sublayers=False):
            if isinstance(layer, Experts) and layer.placement.is_spread:
                pieces[id(parameter)] = _part(parameter, 0, layer.local_experts, layer.num_experts)
            elif not isinstance(layer, Experts) and tensor.size > 1 and parameter.is_distributed:
                axis = _split_axis(layer, name)
                size = parameter.shape[axis]
                own = range(tensor.rank * size, (tensor.rank + 1) * size)
                pieces[id(parameter)] = _part(parameter, axis, own, tensor.size * size)
    banks = [layer for layer in model.sublayers(True) if isinstance(layer, ExpertBank)]
    of_experts = {id(value) for bank in banks for value in bank.state_dict().values()}
    state = {}
    for key, value in model.state_dict().items():
        if getattr(value, "no_sync", False) and id(value) not in of_experts:
            raise CheckpointError(f"{key} differs between ranks, in a way that is not known")
        piece = pieces.get(id(value), _whole(value))
        state[f"model/{_layout_free(key, model, renumbered)}"] = Held(value, piece)
    return state


def optimizer_state(optimizer: Any, of_model: dict[str, Held]) -> dict[str, Held]:
    """Return a plain optimizer's slots, first making those that it would on its next step."""
    if paddle.in_dynamic_mode():
        trained = [p for p in parameters_of(optimizer) if not p.stop_gradient]
        if foreign := {p.name for p in trained} - {held.tensor.name for held in of_model.values()}:
            raise CheckpointError(f"optimizer trains {min(foreign)}, which is not part of model")
        create_slots(optimizer, trained)

    state = {}
    for key, (parameter, piece) in of_model.items():
        slots, master = slots_of(optimizer, parameter)
        for name, value in (slots | {MASTER_WEIGHT: master}).items():
            if value is not None:
                # Powers of beta have one element, and so may a rank's part of a parameter.
                alike = list(value.shape) == list(parameter.shape) and "_pow" not in name
                state[slot_key(key, name)] = Held(value, piece if alike else _whole(value))
    return state


def slot_key(model_key: str, slot: str) -> str:
    """Return the key of one of a parameter's slots."""
    return f"optimizer/{model_key.removeprefix('model/')}/{slot}"


def model_key(key_of_slot: str) -> str:
    """Undo `slot_key`."""
    return "model/" + key_of_slot.removeprefix("optimizer/").rpartition("/")[0]


def _whole(tensor: Tensor) -> Piece:
    return Piece(tuple(tensor.shape))


def _part(tensor: Tensor, axis: int, own: range, whole_size: int) -> Piece:
    shape = list(tensor.shape)
    shape[axis] = whole_size
    return Piece(tuple(shape), axis, own.start, own.stop)


def _split_axis(layer: nn.Layer, name: str) -> int:
    if (axis := split_axis(layer, getattr(layer, name))) is not None:
        return axis
    raise CheckpointError(
        f"{type(layer).__name__}.{name} is split among tensor ranks: set its split_axis to say how"
    )


def _layout_free(key: str, model: nn.Layer, first_experts: dict[str, int]) -> str:
    for prefix, first in first_experts.items():
        if key.startswith(prefix):
            number, _, rest = key.removeprefix(prefix).partition(".")
            key = f"{prefix}{first + int(number)}.{rest}"
    # An interleaved pipeline names a layer by its chunk's first layer and its place in the chunk.
    if isinstance(model, PipelineLayer) and model.get_num_virtual_stages() > 1:
        return re.sub(r"^(\d+)\.(\d+)", lambda match: str(int(match[1]) + int(match[2])), key)
    return key
