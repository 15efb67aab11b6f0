"""Reading a weight, or one expert's part of it, whatever form it was published in."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from .._paddle.arrays import Array
from .files import ModelFiles

_READABLE = ("fp8", "mxfp4")
_FP4_VALUES = np.array(
    [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "float32"
)


def require_readable(files: ModelFiles) -> None:
    """Raise ValueError if the model is quantised by a method that is not known here."""
    method = (files.config.get("quantization_config") or {}).get("quant_method")
    if files.config.get("quantization_config") and method not in _READABLE:
        raise ValueError(
            f"{files.name} is quantised by {method!r}; only block-wise FP8 and MXFP4 can be read"
        )


def has_weight(files: ModelFiles, key: str) -> bool:
    """Say whether the weight is there, in any form."""
    return key in files or f"{key}_blocks" in files


def read_weight(files: ModelFiles, key: str, expert: int | None = None) -> Array:
    """Return the values, or those of one expert of a stack, as they would be unquantised."""
    part = ... if expert is None else expert
    if f"{key}_blocks" in files:
        return _from_mxfp4(files[f"{key}_blocks"][part], files[f"{key}_scales"][part]).T
    values = files[key][part]
    if values.dtype == ml_dtypes.float8_e4m3fn and f"{key}_scale_inv" in files:
        block = files.config.get("quantization_config", {}).get("weight_block_size") or (128, 128)
        return _from_fp8(key, values, files[f"{key}_scale_inv"][part], block)
    if values.itemsize == 1:
        raise ValueError(f"{key} is quantised as {values.dtype} in a way that cannot be read")
    return values


def _from_fp8(key: str, values: Array, scales: Array, block: tuple[int, int]) -> Array:
    rows, columns = (
        np.arange(size) // step for size, step in zip(values.shape, block, strict=True)
    )
    if scales.shape != (rows[-1] + 1, columns[-1] + 1):
        raise ValueError(f"{key} has {scales.shape} scales, not one for each block of {block}")
    return values.astype("float32") * scales.astype("float32")[rows][:, columns]


def _from_mxfp4(blocks: Array, exponents: Array) -> Array:
    """Map `[out, in / 32, 16]` pairs of 4-bit numbers, the low half first, to `[out, in]`."""
    values = _FP4_VALUES[np.stack([blocks & 15, blocks >> 4], -1)]
    return np.ldexp(values, exponents.astype("int32")[..., None, None] - 127).reshape(
        len(blocks), -1
    )
