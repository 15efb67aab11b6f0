"""What a tensor is and holds, in any mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeGuard

import paddle
from paddle import Tensor
from paddle.base import framework
from paddle.base.data_feeder import convert_dtype
from paddle.nn.clip import _squared_l2_norm

from .modes import IS_PADDLE_3

TENSOR_TYPES = (
    Tensor,
    framework.Variable,
    paddle.pir.Value if IS_PADDLE_3 else paddle.pir.OpResult,
)


def is_given(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Use this in traced code: the bytecode tracer ends its graph at `if tensor is not None`."""
    return tensor is not None


def dtype_name(tensor: Tensor) -> str:
    """Return "float32", "bfloat16" and so on."""
    name = convert_dtype(tensor.dtype)
    return "bfloat16" if name == "uint16" else name


def contiguous(tensor: Tensor) -> Tensor:
    """Return it, or a detached copy. Paddle's method of this name cuts a view off from its base."""
    # Before 3.2, Paddle crashes on asking a cleared tensor, or cannot join one without elements.
    if not has_values(tensor) or tensor.is_contiguous() or 0 in tensor.shape:
        return tensor
    with paddle.amp.auto_cast(False):
        return paddle.concat([tensor.detach()])


def sizes_of(tensor: Tensor, axes: Iterable[int]) -> list[int | Tensor]:
    """Return numbers where they are known. A trace may leave even a weight's sizes open."""
    return [tensor.shape[a] if tensor.shape[a] >= 0 else paddle.shape(tensor)[a] for a in axes]


def has_values(tensor: Tensor) -> bool:
    """Say whether a dygraph tensor has memory, which one made under `LazyGuard` does not."""
    return bool(tensor._is_initialized())


def is_sliced(parameter: Tensor) -> bool:
    """Say whether sharding stage 3 makes it whole only while it is in use."""
    return hasattr(parameter, "fw_storage")


def adopt_values(tensor: Tensor, values: Tensor) -> None:
    """Make a dygraph tensor hold the memory of `values`, with no copy."""
    values._share_underline_tensor_to(tensor)


def mark_as_changed(tensor: Tensor) -> None:
    """Tell Paddle of a write that went past it, as one of its own in-place operators would."""
    tensor._bump_inplace_version()


def device_of(tensor: Tensor) -> str:
    """Name a dygraph tensor's device as `paddle.set_device` does."""
    return f"gpu:{tensor.place.gpu_device_id()}" if tensor.place.is_gpu_place() else "cpu"


def stream_for(tensor: Tensor) -> tuple[int, int] | None:
    """Identify a dygraph tensor's card and the current stream there. None on a CPU."""
    if not tensor.place.is_gpu_place():
        return None
    card = tensor.place.gpu_device_id()
    return card, paddle.device.current_stream(paddle.CUDAPlace(card)).stream_base.cuda_stream


def beside(other: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` on the device of `other`, in dygraph. 2.6's `to` takes no place."""
    place = other.place
    return tensor.cuda(place.gpu_device_id()) if place.is_gpu_place() else tensor.cpu()


def squared_norm(tensor: Tensor) -> Tensor:
    """Return the sum of the squares, from the kernel that Paddle's own clipping uses."""
    return _squared_l2_norm(tensor)


def after_each_gradient(parameter: Tensor, callback: Callable[[], None]) -> None:
    """Call back whenever a backward pass has added to the parameter's gradient."""
    parameter._register_backward_hook(callback)


def count_gradient_hooks(parameter: Tensor) -> int:
    """Return how many it has ever been given. Paddle shows that only in the next one's number."""
    number = parameter._register_grad_hook(lambda grad: grad)
    parameter._remove_grad_hook(number)
    return number - discount_gradient_hook(parameter)


def discount_gradient_hook(parameter: Tensor) -> int:
    """Leave one that does nothing out of that count. Return how many were left out before."""
    idle: int = getattr(parameter, "paddle_moe_idle_hooks", 0)
    parameter.paddle_moe_idle_hooks = idle + 1
    return idle
