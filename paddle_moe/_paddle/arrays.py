"""Moving a tensor's values to and from NumPy, bfloat16 included."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .tensors import adopt_values, dtype_name, has_values

Array = NDArray[Any]


def read(tensor: Tensor) -> Array:
    """Return the values; of a static program's variable, those in the global scope."""
    values = tensor.numpy() if isinstance(tensor, Tensor) else np.array(_in_scope(tensor))
    return values.view(ml_dtypes.bfloat16) if dtype_name(tensor) == "bfloat16" else values


def write(tensor: Tensor, values: Array) -> None:
    """Overwrite the values in place, rounding to the tensor's type."""
    values = values.astype(dtype_name(tensor), order="C", copy=False)
    if values.dtype == ml_dtypes.bfloat16:
        values = values.view("uint16")  # Paddle's stand-in for it.
    if not isinstance(tensor, Tensor):
        place = _in_scope(tensor)._place()
        on_gpu = place.is_gpu_place()
        _in_scope(tensor).set(
            values, paddle.CUDAPlace(place.gpu_device_id()) if on_gpu else paddle.CPUPlace()
        )
    elif has_values(tensor):
        with paddle.no_grad():
            tensor.copy_(paddle.to_tensor(values, place=tensor.place), True)
    else:  # Made under LazyGuard.
        adopt_values(tensor, paddle.to_tensor(values))


def _in_scope(variable: Tensor) -> Any:
    found = paddle.static.global_scope().find_var(variable.name)
    if found is None:
        raise RuntimeError(f"{variable.name} has no value yet: run the startup program first")
    return found.get_tensor()
