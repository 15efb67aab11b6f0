"""Which experts each of a bank's tensors holds, in the terms of Paddle's distributed checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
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
    return list(tensor.shape[:1]) == [len(placement.local_experts)]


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


def _share_of_stack(key: str, tensor: Tensor, placement: Placement) -> Any:
    if not is_stacked(tensor, placement):
        raise ValueError(
            f"{key} belongs to spread experts, but it is not known how it is split: its shape "
            f"{tensor.shape} does not begin with this rank's {len(placement.local_experts)} experts"
        )
    rest = tuple(tensor.shape[1:])
    offset = (placement.local_experts.start, *(0 for _ in rest))
    return dist.ShardedWeight(
        key, tensor, tuple(tensor.shape), (placement.num_experts, *rest), offset
    )
