"""The forms in which a weight is published, each with the way from its values and back."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import ml_dtypes
import numpy as np

from .._paddle.arrays import Array
from .config import Config
from .shards import Shards
from .weight_map import Index, Shape

FP8_SCALES, _FP4_BLOCKS, _FP4_SCALES = "_scale_inv", "_blocks", "_scales"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Weight:
    """Floats in one tensor. Paddle's own files give bfloat16 as U16.

    Attributes:
        key: Its name when it is not quantised.
        keys: Those of the tensors that hold it.
        shape: That of its values.
        type_name: That of its first tensor, such as "BF16".
    """

    def __init__(self, shards: Shards, key: str, keys: tuple[str, ...]) -> None:
        self._shards, self.key, self.keys = shards, key, keys
        entry = shards.entry(keys[0])
        self.shape: Shape = entry.shape
        self.type_name = entry.type_name

    def decode(self, row: Index) -> Array:
        """Return the values, or one row of a stack."""
        values = self._shards.read(self.key)[row]
        return values.view(ml_dtypes.bfloat16) if self.type_name == "U16" else values

    def encode(self, row: Index, values: Array) -> dict[str, Array]:
        """Return what each of its tensors must hold at `row` for it to have these values."""
        stored = self._shards.read(self.key).dtype
        dtype = ml_dtypes.bfloat16 if self.type_name == "U16" else stored
        return {self.key: rounded(self.key, values, dtype).view(stored)}


class QuantizedWeight(Weight):
    """Codes and scales.

    Attributes:
        format: As `quantize` names it.
    """

    format: str

    def codes(self, row: Index) -> Array:
        """Return a byte for each of the values that `decode` gives."""
        raise NotImplementedError

    def scales(self, row: Index) -> Array:
        """Return each one's scale."""
        raise NotImplementedError


class Fp8Weight(QuantizedWeight):
    """8-bit floats, with a scale for each block of a matrix."""

    format = "fp8"
    _LARGEST, _SMALLEST_SCALE = 448, 2.0**-24  # Even float16 holds that.
    # A block keeps its scale while its largest value over that lies here, so that weights which did
    # not change keep their bits. Up to the upper end, clipping is no worse than rounding.
    _FITS = (_LARGEST / 16, 464)

    def __init__(self, shards: Shards, key: str, config: Config) -> None:
        super().__init__(shards, key, (key, key + FP8_SCALES))
        self._block = _block_size(config)
        scales, is_ue8m0 = (
            shards.entry(self.keys[1]),
            config.quantization().get("scale_fmt") == "ue8m0",
        )
        self._has_exponents = scales.type_name == "F8_E8M0" or (
            is_ue8m0 and scales.type_name == "U8"
        )
        self._has_powers_of_two = is_ue8m0 or self._has_exponents
        if scales.type_name not in _FLOATS and not self._has_exponents:
            raise ValueError(
                f"{self.keys[1]} is {scales.type_name}; only float scales can be read, and bytes "
                "if scale_fmt is 'ue8m0'"
            )
        counts = (math.ceil(self.shape[axis] / self._block[axis]) for axis in (-2, -1))
        if len(self.shape) < 2 or scales.shape != (*self.shape[:-2], *counts):
            raise ValueError(
                f"{key} has {scales.shape} scales, not one for each block of {self._block}"
            )

    def decode(self, row: Index) -> Array:
        """As for `Weight`."""
        return self._shards.read(self.key)[row].astype("float32") * self.scales(row)

    def codes(self, row: Index) -> Array:
        """As for `QuantizedWeight`."""
        return self._shards.read(self.key)[row].view("uint8")

    def scales(self, row: Index) -> Array:
        """As for `QuantizedWeight`, in float32."""
        return self._spread(self._of_blocks(row))

    def encode(self, row: Index, values: Array) -> dict[str, Array]:
        """As for `Weight`, for one matrix."""
        values = _finite(self.key, values)
        largest = np.abs(values)
        for axis, step in enumerate(self._block):
            largest = np.maximum.reduceat(largest, range(0, values.shape[axis], step), axis)
        old = self._of_blocks(row)
        new = np.maximum(largest / self._LARGEST, self._SMALLEST_SCALE)
        if self._has_powers_of_two:
            new = np.exp2(np.ceil(np.log2(new)))
        low, high = (end * old.astype("float32") for end in self._FITS)
        fits = (largest == 0) | ((low <= largest) & (largest <= high))
        scales = np.where(fits, old, rounded(self.keys[1], new, old.dtype))
        spread = self._spread(scales)
        scaled = np.divide(values, spread, out=np.zeros_like(values), where=spread != 0)
        narrow = scaled.clip(-self._LARGEST, self._LARGEST).astype(ml_dtypes.float8_e4m3fn)
        stored = scales.view(self._shards.read(self.keys[1]).dtype)
        return dict(zip(self.keys, (narrow, stored), strict=True))

    def _of_blocks(self, row: Index) -> Array:
        scales = self._shards.read(self.keys[1])[row]
        return scales.view(ml_dtypes.float8_e8m0fnu) if self._has_exponents else scales

    def _spread(self, scales: Array) -> Array:
        rows, columns = (np.arange(self.shape[axis]) // self._block[axis] for axis in (-2, -1))
        return scales.astype("float32")[..., rows, :][..., columns]


class Mxfp4Weight(QuantizedWeight):
    """A stack of `[in, out]` matrices as `[out, in / 32, 16]` pairs of 4-bit floats, the low half
    first, with a power of two for each 32."""

    format = "mxfp4"
    _BIAS = 127
    # Values up to here are clipped to the largest, 6. That costs no more than rounding does, where
    # the next power of two would coarsen the whole block.
    _FITS = 7

    def __init__(self, shards: Shards, key: str) -> None:
        super().__init__(shards, key, (key + _FP4_BLOCKS, key + _FP4_SCALES))
        blocks, scales = map(shards.entry, self.keys)
        is_bytes = blocks.type_name == scales.type_name == "U8"
        if not is_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
            raise ValueError(
                f"{key} is not MXFP4: its blocks are {blocks.type_name} {list(blocks.shape)}, and "
                f"its scales {scales.type_name} {list(scales.shape)}"
            )
        count, d_out, num_blocks = scales.shape
        self.shape = (count, 32 * num_blocks, d_out)

    def decode(self, row: Index) -> Array:
        """As for `Weight`."""
        numbers = np.arange(16, dtype="uint8").view(ml_dtypes.float4_e2m1fn).astype("float32")
        return np.ldexp(numbers[self.codes(row)], self.scales(row).astype("int32") - self._BIAS)

    def codes(self, row: Index) -> Array:
        """As for `QuantizedWeight`."""
        blocks = self._shards.read(self.keys[0])[row]
        codes = np.stack([blocks & 15, blocks >> 4], -1)
        return codes.reshape(*blocks.shape[:-2], -1).swapaxes(-1, -2)

    def scales(self, row: Index) -> Array:
        """As for `QuantizedWeight`, as biased exponents."""
        return self._shards.read(self.keys[1])[row].repeat(32, -1).swapaxes(-1, -2)

    def encode(self, row: Index, values: Array) -> dict[str, Array]:
        """As for `Weight`, for one matrix."""
        values = _finite(self.key, values).T.reshape(self.shape[-1], -1, 32)
        _, powers = np.frexp(np.abs(values).max(-1) / self._FITS)
        powers = powers.clip(-self._BIAS, self._BIAS)
        scaled = np.ldexp(values, -powers[..., None]).clip(-6, 6)
        codes = scaled.astype(ml_dtypes.float4_e2m1fn).view("uint8")
        blocks = codes[..., ::2] | codes[..., 1::2] << 4
        return dict(zip(self.keys, (blocks, (powers + self._BIAS).astype("uint8")), strict=True))


def require_readable(config: Config) -> None:
    """Raise ValueError if the model is quantised by a method that is not known here."""
    method = config.quantization().get("quant_method")
    if config.quantization() and method not in ("fp8", "mxfp4"):
        raise ValueError(
            f"{config.name} says it is quantised by {method!r}; only block-wise FP8 and MXFP4 can "
            "be read"
        )


def weight_key(key: str, keys: Container[str]) -> str:
    """Return the name of the weight that the tensor `key`, one of `keys`, is part of."""
    if key.endswith(FP8_SCALES):
        return key.removesuffix(FP8_SCALES)
    stem = key.rpartition("_")[0]
    pair = (stem + _FP4_BLOCKS, stem + _FP4_SCALES)
    return stem if key in pair and all(part in keys for part in pair) else key


def open_quantized(shards: Shards, key: str, config: Config) -> Weight | None:
    """Return the weight of this name, or None if it is stored in neither FP8 nor MXFP4."""
    if key not in shards.shard_of:
        is_packed = all(key + part in shards.shard_of for part in (_FP4_BLOCKS, _FP4_SCALES))
        return Mxfp4Weight(shards, key) if is_packed else None
    if shards.entry(key).type_name != "F8_E4M3":
        return None
    if key + FP8_SCALES not in shards.shard_of:
        raise ValueError(f"{key} is quantised as F8_E4M3, but there is no {key}{FP8_SCALES}")
    return Fp8Weight(shards, key, config)


def open_weight(shards: Shards, key: str, config: Config) -> Weight | None:
    """Return the weight of this name in any form, or None if it is not there."""
    quantized = open_quantized(shards, key, config)
    if quantized is not None or key not in shards.shard_of:
        return quantized
    weight = Weight(shards, key, (key,))
    if weight.type_name not in (*_FLOATS, "U16"):
        raise ValueError(f"{key} is quantised as {weight.type_name}, which cannot be read")
    if key + FP8_SCALES in shards.shard_of:
        raise ValueError(
            f"{key} is {weight.type_name} but has FP8 scales, which may or may not apply to it. "
            "Transformers saves a matrix so if it is not made of whole blocks: quantise the model "
            "again, with that layer in modules_to_not_convert"
        )
    return weight


def rounded(key: str, values: Array, dtype: Any) -> Array:
    """Cast, or raise ValueError if a value is too large for the type."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(dtype)
    if (is_infinite := np.isinf(result)).any() and np.isfinite(values[is_infinite]).any():
        raise ValueError(f"{key} has values that are too large for {result.dtype}")
    return result


def _finite(key: str, values: Array) -> Array:
    values = values.astype("float32")
    if not np.isfinite(values).all():
        raise ValueError(f"{key} has values that are not finite, so it cannot be quantised")
    return values


def _block_size(config: Config) -> tuple[int, int]:
    match config.quantization().get("weight_block_size") or [128, 128]:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise ValueError(
                f"weight_block_size in {config.name} must be two positive integers, got {other!r}"
            )
