"""Lets the experts' backward pass add their weights' gradients straight to fleet's `main_grad`.

`clear_grad` may replace that tensor between the passes, so the operator asks for it when it runs.
"""

from __future__ import annotations

import weakref

import paddle
from paddle import Tensor

from .._paddle.modes import in_paddle_grad
from .._paddle.tensors import count_gradient_hooks, dtype_name
from .library import native
from .weights import DOWN, UP

_MAY_ADD = (UP.data, DOWN.data)
_ALIGNMENT = 16

_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_stand_ins: dict[int, Tensor] = {}  # For each open `main_grad` that the kernels cannot write to.


def main_grad_keys(
    operands: dict[str, Tensor], wanted: tuple[str, ...]
) -> tuple[tuple[str, int], ...]:
    """Return the name and a key of each operand that has a `main_grad` to add to."""
    keys: tuple[tuple[str, int], ...] = ()
    for name in _MAY_ADD:
        if name in wanted and hasattr(weight := operands[name], "main_grad"):
            _weights[id(weight)] = weight
            keys += ((name, id(weight)),)
    return keys


def _open(key: int) -> int:
    weight = _weights.get(key)
    if weight is None or not hasattr(weight, "main_grad") or in_paddle_grad():
        return 0
    if count_gradient_hooks(weight) > 1:  # One is fleet's. The others must see the gradient.
        return 0
    wide = "float64" if dtype_name(weight) == "float64" else "float32"
    if weight.main_grad is None:
        weight.main_grad = paddle.zeros_like(weight, wide)
    total = weight.main_grad
    found, expected = (
        f"{dtype} of shape {list(tensor.shape)} on {tensor.place}"
        for dtype, tensor in ((dtype_name(total), total), (wide, weight))
    )
    if found != expected:
        raise ValueError(f"main_grad must be {expected}, as its parameter needs; got {found}")
    if not total.is_contiguous() or total.data_ptr() % _ALIGNMENT:
        total = _stand_ins[key] = paddle.zeros_like(weight, wide)
    return total.data_ptr()


def _close(key: int) -> None:
    if key in _stand_ins:
        _weights[key].main_grad.add_(_stand_ins.pop(key))


native.set_main_grads(_open, _close)
