"""The quantised formats: rounding a matrix to codes and scales, and laying those out as tiles.

custom_ops/kernels/quantized.h defines the tiles. Saved models hold them, so they can never change.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .._paddle.arrays import Array
from ..ops.library import native

TILE, STRIP = native.code_tile, native.strip_outputs
FP8_BLOCK, MXFP4_GROUP, MXFP4_BIAS = 128, 32, 127
_LARGEST_FP8, _LARGEST_FP4 = 448, 6
# The kernels fold a power of two into these formats' scales, which overflows beyond this.
LARGEST_FP8_SCALE, LARGEST_MXFP4_POWER = 128, 15
LARGEST_WEIGHT = _LARGEST_FP8 * LARGEST_FP8_SCALE


class Coded(NamedTuple):
    """A matrix whose weights are codes times scales.

    Attributes:
        codes: uint8 `[out, in]`.
        scales: For FP8, float32 `[out / 16, in / 64]`; for integers, bfloat16 `[out, in / 64]`; for
            MXFP4, uint8 `[out, in / 32]`.
    """

    codes: Array
    scales: Array


class Format(NamedTuple):
    """One way to store weights. The operators tell it by the tiles' type and size."""

    dtype: str
    bits: int
    tile_bytes: int
    rounded: Callable[[Array], Coded]  # From float32 `[out, in]`.

    def shape(self, count: int, fan_in: int, fan_out: int) -> list[int]:
        """Return that of the tiles of `count` matrices."""
        return [count, fan_out // TILE, fan_in // TILE, self.tile_bytes]

    def tiles(self, matrix: Coded) -> Array:
        """Return `[out / 64, in / 64, bytes of a tile]`."""
        grid = [size // TILE for size in matrix.codes.shape]
        parts = _laid_out_codes(matrix.codes, self.bits), _laid_out_scales(matrix.scales, *grid)
        as_bytes = [np.ascontiguousarray(part).reshape(*grid, -1).view("uint8") for part in parts]
        return np.concatenate(as_bytes, -1).view(self.dtype)


def _laid_out_codes(codes: Array, bits: int) -> Array:
    # An output is (O, strip s, lower l, g), and an input is (I, v, w, further f, t, odd o).
    axes = codes.reshape(-1, 4, 2, 8, codes.shape[1] // TILE, 2, 2, 2, 4, 2)
    if bits == 8:
        return np.einsum("OslgIvwfto->OIsvgtwfol", axes)
    return np.einsum("OsgIvwfto->OIsgtvwof", axes[:, :, 0] & 15 | axes[:, :, 1] << 4)


def _laid_out_scales(scales: Array, output_tiles: int, input_tiles: int) -> Array:
    if scales.dtype == np.float32:
        return scales.reshape(output_tiles, 4, input_tiles).swapaxes(1, 2)
    axes = scales.view("uint8").reshape(output_tiles, 4, 2, 8, input_tiles, 2)
    return np.einsum("OslgIb->OIgslb", axes)


def _to_fp8(values: Array) -> Coded:
    largest = np.abs(values)
    for axis in (1, 0):
        largest = np.maximum.reduceat(largest, range(0, values.shape[axis], FP8_BLOCK), axis)
    strips, tiles = values.shape[0] // STRIP, values.shape[1] // TILE
    scales = (largest / np.float32(_LARGEST_FP8)).repeat(FP8_BLOCK // STRIP, 0)[:strips]
    scales = scales.repeat(FP8_BLOCK // TILE, 1)[:, :tiles]
    scaled = _over(values.reshape(strips, STRIP, tiles, TILE), scales[:, None, :, None])
    codes = scaled.clip(-_LARGEST_FP8, _LARGEST_FP8).astype(ml_dtypes.float8_e4m3fn)
    return Coded(codes.view("uint8").reshape(values.shape), scales)


def _to_integers(bits: int, reaches: tuple[float, ...], values: Array) -> Coded:
    """The scale has the sign that sends a group's extreme to the longer, negative side."""
    groups = values.reshape(-1, TILE)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    extreme = np.where(high > -low, high, low)
    choices = [(extreme / np.float32(-reach)).astype(ml_dtypes.bfloat16) for reach in reaches]
    half = 2 ** (bits - 1)
    codes, scales = _closest(groups, choices, lambda scaled: np.rint(scaled).clip(-half, half - 1))
    return Coded(
        codes.astype("int8").view("uint8").reshape(values.shape), scales.reshape(len(values), -1)
    )


def _to_mxfp4(values: Array) -> Coded:
    """The scale is the smallest that clips nothing, or half of that."""
    groups = values.reshape(-1, MXFP4_GROUP)
    _, powers = np.frexp(np.abs(groups).max(-1, keepdims=True) / np.float32(_LARGEST_FP4))
    choices = [np.ldexp(np.float32(1), np.maximum(powers - less, -126)) for less in (0, 1)]
    numbers, scales = _closest(groups, choices, _nearest_fp4)
    codes = numbers.astype(ml_dtypes.float4_e2m1fn).view("uint8").reshape(values.shape)
    return Coded(codes, (scales.view("uint32") >> 23).astype("uint8").reshape(len(values), -1))


def _nearest_fp4(values: Array) -> Array:
    sizes = np.abs(values)
    steps = np.float32(0.5) * (1 + (sizes >= 2).view("uint8") + 2 * (sizes >= 4).view("uint8"))
    return (np.rint(values / steps) * steps).clip(-_LARGEST_FP4, _LARGEST_FP4)


def _closest(
    groups: Array, choices: list[Array], nearest: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Return each group's codes and scale, by the choice that leaves the least squared error."""

    def error(choice: Array) -> Array:
        scales = choice.astype("float32")
        misses = nearest(_over(groups, scales)) * scales - groups
        return np.einsum("gi,gi->g", misses, misses)

    scales = choices[0]
    if choices[1:]:
        best = np.argmin([error(choice) for choice in choices], 0)
        scales = np.stack(choices)[best, np.arange(len(groups))]
    return nearest(_over(groups, scales.astype("float32"))), scales


def _over(values: Array, scales: Array) -> Array:
    return values / np.where(scales == 0, np.float32(1), scales)


_ROUNDINGS: dict[str, Callable[[Array], Coded]] = {
    "fp8": _to_fp8,
    "int8": partial(_to_integers, 8, (127.0,)),
    "int4": partial(_to_integers, 4, (8.0, 7.0, 7.5, 8.5, 9.0)),
    "mxfp4": _to_mxfp4,
}
FORMATS = {
    name: Format(**stored, rounded=_ROUNDINGS[name])
    for name, stored in native.describe_formats().items()
}
