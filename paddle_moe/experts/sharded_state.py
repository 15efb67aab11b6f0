"""Which experts each of a bank's tensors holds, in the terms of Paddle's distributed checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..dispatch.placement import Placement

Value = TypeVar("Value")


def outside_experts(state: Mapping[str, Value], expert_ids: Mapping[str, int]) -> dict[str, Value]:
    """Return the entries of a bank's state that do not lie within one of its listed experts."""
    return {key: value for key, value in state.items() if key.partition(".")[0] not in expert_ids}


def is_stacked(tensor: Tensor, placement: Placement) -> bool:
    """Say whether the first axis of such an entry runs over this rank's experts."""
    return list(tensor.shape[:1]) == [placement.local_room]


def sharded_state(
    state: Mapping[str, Any], prefix: str, placement: Placement, expert_ids: Mapping[str, int]
) -> dict[str, Any]:
    """Correct a bank's sharded state dict, in which Paddle takes each tensor for a full copy."""
    state = {key.removeprefix(prefix): weight for key, weight in state.items()}
    of_bank, result = outside_experts(state, expert_ids), {}
    for key, weight in state.items():
        if key not in of_bank:
            name, _, rest = key.partition(".")
            weight.key = f"{prefix}{expert_ids[name]}.{rest}"
        elif placement.is_spread:
            weight = _share_of_stack(prefix + key, weight.local_tensor, placement)
        result[weight.key] = weight
    return result


def require_sharded_state() -> None:
    """Raise unless this Paddle's layers have `sharded_state_dict`."""
    if not hasattr(paddle.nn.Layer, "sharded_state_dict"):
        raise NotImplementedError(
            f"Paddle {paddle.__version__} has no sharded state dicts: use "
            "paddle_moe.parallel.save_checkpoint"
        )


def derived_state(
    derive: Callable[[dict[str, Any]], dict[str, Any]], of_model: Mapping[str, Any]
) -> dict[str, Any]:
    """Return an optimizer's sharded state dict. It wants the parameters' free rows to be seen."""
    wholes = {key: w.with_free_rows for key, w in of_model.items() if hasattr(w, "with_free_rows")}
    state = derive({**of_model, **wholes})
    for key, weight in state.items():
        owner = key.rpartition(".")[0]
        if owner in wholes and weight.local_shape == wholes[owner].local_shape:
            state[key] = _first_rows(weight, of_model[owner].local_shape[0])
    return state


def _share_of_stack(key: str, tensor: Tensor, placement: Placement) -> Any:
    if not is_stacked(tensor, placement):
        raise ValueError(
            f"{key} belongs to spread experts, but it is not known how it is split: its shape "
            f"{tensor.shape} does not begin with this rank's {placement.local_room} experts"
        )
    rest = tuple(tensor.shape[1:])
    offset = (placement.local_experts[0], *(0 for _ in rest))
    whole = dist.ShardedWeight(
        key, tensor, tuple(tensor.shape), (placement.num_experts, *rest), offset
    )
    return _first_rows(whole, len(placement.local_experts)) if placement.has_spares else whole


def _first_rows(whole: Any, count: int) -> Any:
    """Describe a view, so that a load reaches the tensor itself."""
    view = whole.local_tensor.detach()[:count]
    view.name = whole.local_tensor.name
    part = dist.ShardedWeight(
        whole.key, view, tuple(view.shape), whole.global_shape, whole.global_offset
    )
    part.with_free_rows = whole
    return part
