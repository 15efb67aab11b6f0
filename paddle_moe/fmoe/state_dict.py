"""Loading what FastMoE saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from paddle import nn

from .._paddle import arrays
from .._paddle.arrays import Array
from ..checks import require_layer
from ..experts import Experts
from .layers import FMoE

State = Mapping[str, Any]

_MLP_KEYS = {
    "up_weight": "htoh4.weight",
    "up_bias": "htoh4.bias",
    "down_weight": "h4toh.weight",
    "down_bias": "h4toh.bias",
}


def load_fastmoe_state_dict(model: nn.Layer, state_dicts: State | Sequence[State]) -> None:
    """Load FastMoE's weights into a model whose layers have the same names.

    The weights of linear layers are transposed, as Paddle needs. Nothing is changed if any tensor
    is missing or has the wrong shape.

    Args:
        model: An `FMoE`, or a model that holds some.
        state_dicts: Of arrays or CPU tensors. Give this rank's, or all ranks' in order: their
            experts are then spread over the present ranks, however many those are.
    """
    require_layer("model", model)
    states = [state_dicts] if isinstance(state_dicts, Mapping) else list(state_dicts)
    layers = {f"{path}.".lstrip("."): layer for path, layer in model.named_sublayers("", True)}
    values = {}
    for key, tensor in model.state_dict().items():
        prefix = max((p for p in layers if key.startswith(p)), key=len)
        owners = (p for p, layer in layers.items() if isinstance(layer, FMoE))
        moe = next((p for p in owners if key.startswith(f"{p}experts.")), None)
        if moe is None:
            value = _array(states[0], key)
        else:
            value = _of_experts(layers[moe], f"{moe}experts.", key, states)
        if isinstance(layers[prefix], nn.Linear | Experts) and key.endswith("weight"):
            value = value.swapaxes(-1, -2)
        if list(value.shape) != list(tensor.shape):
            raise ValueError(f"{key} has shape {list(tensor.shape)}, but gets {list(value.shape)}")
        values[key] = value
    for key, tensor in model.state_dict().items():
        arrays.write(tensor, values[key])


def _of_experts(moe: FMoE, prefix: str, key: str, states: list[State]) -> Array:
    placement = getattr(moe.experts, "placement", moe.placement)
    if placement.has_spares or not placement.is_in_order:
        raise ValueError(f"{prefix[:-1]} have spares or have moved: load the model before that")
    name = key.removeprefix(prefix)
    index, _, rest = name.partition(".")
    is_listed = index.isdigit()
    name = rest if is_listed else _MLP_KEYS.get(name, name)

    saved: list[tuple[State, str, int | None]] = []  # Where each expert's value is.
    for state in states:
        if prefix + name in state:
            saved += [(state, prefix + name, row) for row in range(len(state[prefix + name]))]
        else:
            listed = {
                k.removeprefix(prefix).partition(".")[0] for k in state if k.startswith(prefix)
            }
            saved += [(state, f"{prefix}{i}.{name}", None) for i in range(len(listed))]
    if len(saved) not in (moe.num_expert, moe.num_expert * moe.world_size):
        raise ValueError(
            f"state_dicts hold {len(saved)} experts under {prefix!r}, but the layer has "
            f"{moe.num_expert} on each of {moe.world_size} rank(s)"
        )
    first = moe.placement.local_experts[0] if len(saved) > moe.num_expert else 0

    def of_one(local: int) -> Array:
        state, saved_key, row = saved[first + local]
        return _array(state, saved_key)[slice(None) if row is None else slice(row, row + 1)]

    return (
        of_one(int(index)) if is_listed else np.concatenate([*map(of_one, range(moe.num_expert))])
    )


def _array(state: State, key: str) -> Array:
    if key not in state:
        raise ValueError(f"state_dicts lack {key!r}")
    value = state[key]
    return np.asarray(
        value.float() if "bfloat16" in str(value.dtype) and hasattr(value, "float") else value
    )
