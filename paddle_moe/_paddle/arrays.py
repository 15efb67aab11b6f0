"""Moving a tensor's values to and from NumPy, bfloat16 and float8 included."""

from __future__ import annotations

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy these types' names.
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .modes import IS_PADDLE_3
from .tensors import adopt_values, dtype_name, has_values

Array = NDArray[Any]

# What Paddle's arrays hold in place of the types that NumPy lacks.
_STAND_INS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def read(tensor: Tensor) -> Array:
    """Return the values, in C order; of a static program's variable, those in the global scope."""
    values = tensor.numpy() if isinstance(tensor, Tensor) else np.array(_in_scope(tensor))
    return np.asarray(values, order="C").view(dtype_name(tensor))


def write(tensor: Tensor, values: Array) -> None:
    """Overwrite the values in place, rounding to the tensor's type."""
    dtype = dtype_name(tensor)
    values = values.astype(dtype, order="C", copy=False).view(_STAND_INS.get(dtype, dtype))
    if not isinstance(tensor, Tensor):
        place = _in_scope(tensor)._place()
        on_gpu = place.is_gpu_place()
        _in_scope(tensor).set(
            values, paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
        )
        return
    is_lazy = not has_values(tensor)
    # Paddle 2.6's `copy_` ignores the strides, and so overwrites other parts of a view's base.
    is_strided = not (is_lazy or IS_PADDLE_3 or tensor.is_contiguous())
    source = paddle.to_tensor(values, place=None if is_lazy else tensor.place)
    source = source.view(dtype) if dtype.startswith("float8") else source
    with paddle.no_grad():
        if is_lazy:
            adopt_values(tensor, source)
        elif is_strided:
            tensor[...] = source
        else:
            tensor.copy_(source, True)


def require_started(tensor: Tensor) -> None:
    """Raise RuntimeError for a static program's variable that `write` would not find."""
    if not isinstance(tensor, Tensor):
        _in_scope(tensor)


def _in_scope(variable: Tensor) -> Any:
    found = paddle.static.global_scope().find_var(variable.name)
    if found is None:
        raise RuntimeError(f"{variable.name} has no value yet: run the startup program first")
    return found.get_tensor()
