"""This rank's tensors, under keys and in places that do not depend on the layout.

A model's keys are "model/" and its state dict's. An optimizer's are "optimizer/", a parameter's
key, "/", and the name of a slot such as "moment1".
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.base.layer_helper import LayerHelper
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.distributed.fleet.utils.hybrid_parallel_util import obtain_optimizer_parameters_list

from ..adapters.experts import LocalExperts
from ..dispatch import ExpertBank
from ..experts import Experts
from .checkpoint_files import CheckpointError, Piece
from .topology import Topology
from .wrappers import model_wrappers

MASTER_WEIGHT = "master_weight"


class Held(NamedTuple):
    """A tensor of this rank's, and which part of the whole it is."""

    tensor: Tensor
    piece: Piece


def model_state(model: nn.Layer, topology: Topology) -> dict[str, Held]:
    """Return what the model's state dict holds."""
    model = model_wrappers(model)[-1]
    cuts: dict[int, tuple[int, int, int]] = {}  # The axis, this rank's place, and how many.
    tensor, renumbered = topology.tensor, {}
    for path, layer in model.named_sublayers(include_self=True):
        if isinstance(layer, LocalExperts):
            renumbered[f"{path}.".lstrip(".")] = layer.local_experts.start
        for name, parameter in layer.named_parameters(include_sublayers=False):
            if isinstance(layer, Experts):
                cuts[id(parameter)] = (0, layer._ranks.rank, layer._ranks.size)
            elif tensor.size > 1 and parameter.is_distributed:
                cuts[id(parameter)] = (_split_axis(layer, name), tensor.rank, tensor.size)
    banks = [layer for layer in model.sublayers(True) if isinstance(layer, ExpertBank)]
    of_experts = {id(value) for bank in banks for value in bank.state_dict().values()}
    state = {}
    for key, value in model.state_dict().items():
        if getattr(value, "no_sync", False) and id(value) not in of_experts:
            raise CheckpointError(f"{key} differs between ranks, in a way that is not known")
        piece = _piece(value, *cuts.get(id(value), ()))
        state[f"model/{_layout_free(key, model, renumbered)}"] = Held(value, piece)
    return state


def optimizer_state(optimizer: Any, of_model: dict[str, Held]) -> dict[str, Held]:
    """Return a plain optimizer's slots, first making those that it would on its next step."""
    if paddle.in_dynamic_mode():
        trained = [p for p in obtain_optimizer_parameters_list(optimizer) if not p.stop_gradient]
        if foreign := {p.name for p in trained} - {held.tensor.name for held in of_model.values()}:
            raise CheckpointError(f"optimizer trains {min(foreign)}, which is not part of model")
        optimizer.helper = LayerHelper(type(optimizer).__name__)
        optimizer._create_accumulators(paddle.static.default_main_program().global_block(), trained)

    state = {}
    for key, (parameter, piece) in of_model.items():
        master = optimizer._master_weights.get(parameter.name)
        owner = parameter if master is None else master
        slots = {name: slot.get(owner.name) for name, slot in optimizer._accumulators.items()}
        for name, value in (slots | {MASTER_WEIGHT: master}).items():
            if value is not None:
                # Powers of beta have one element, and so may a rank's part of a parameter.
                alike = list(value.shape) == list(parameter.shape) and "_pow" not in name
                state[slot_key(key, name)] = Held(value, piece if alike else _piece(value))
    return state


def slot_key(model_key: str, slot: str) -> str:
    """Return the key of one of a parameter's slots."""
    return f"optimizer/{model_key.removeprefix('model/')}/{slot}"


def model_key(key_of_slot: str) -> str:
    """Undo `slot_key`."""
    return "model/" + key_of_slot.removeprefix("optimizer/").rpartition("/")[0]


def _piece(tensor: Tensor, axis: int = 0, place: int = 0, parts: int = 1) -> Piece:
    shape = list(tensor.shape)
    if parts == 1:
        return Piece(tuple(shape))
    size = shape[axis]
    shape[axis] *= parts
    return Piece(tuple(shape), axis, place * size, (place + 1) * size)


def _split_axis(layer: nn.Layer, name: str) -> int:
    parameter = getattr(layer, name)
    if hasattr(parameter, "split_axis"):
        return int(parameter.split_axis)
    if isinstance(layer, sequence_parallel_utils.ColumnSequenceParallelLinear):
        return len(parameter.shape) - 1
    if isinstance(layer, sequence_parallel_utils.RowSequenceParallelLinear):
        return 0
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
