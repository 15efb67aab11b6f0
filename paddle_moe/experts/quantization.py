"""Rounding a model's fused experts to 8 or 4 bits."""

from __future__ import annotations

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from paddle import Tensor, nn

from .._paddle import arrays
from .._paddle.arrays import Array
from .._paddle.tensors import has_values
from ..checks import require_choice
from .codes import FORMATS, FP8_BLOCK, LARGEST_WEIGHT, Format
from .fused import Experts
from .quantized import MATRICES, QuantizedExperts, require_whole_tiles
from .within import banks_to_change

Model = TypeVar("Model", bound=nn.Layer)


def quantize(model: Model, format: str) -> Model:
    """Replace the matrices of `model`'s fused experts by frozen codes of 8 or 4 bits.

    In place; returns the model. Shared experts are quantised too. Routers, biases and adapters stay
    as they are. Call it on every rank, before you make an optimizer or wrap the model.

    Args:
        model: A whole model, or one layer. The experts' widths must be multiples of 64. If it
            raises, nothing has changed.
        format: "fp8", "int8", "int4" or "mxfp4". docs/quantization.md compares them.
    """
    require_choice("format", format, tuple(FORMATS))
    banks = banks_to_change(model, "quantize")
    for name, bank in banks.items():
        if isinstance(bank, QuantizedExperts):
            raise ValueError(f"{name} is quantised already, to {bank.format}")
        if type(bank) is not Experts:
            raise TypeError(
                f"only paddle_moe.Experts itself can be quantised, but {name} is "
                f"{type(bank).__name__}"
            )
        if bank.takes_fp8:
            raise ValueError(
                f"{name} has precision='fp8', which is for training: load its state into a layer "
                "without that, and quantise that one"
            )
        if computed := set(MATRICES).difference(dict(bank.named_parameters())):
            raise ValueError(
                f"{name}.{min(computed)} is not a parameter: remove what computes it, such as "
                "weight_norm, before quantize"
            )
        require_whole_tiles(name, bank)

    # The host holds all the tiles until every weight has passed.
    tiles = {name: _tiles_of(name, bank, FORMATS[format]) for name, bank in banks.items()}
    for name, bank in banks.items():
        QuantizedExperts.convert(bank, format, tiles[name].pop)
    return model


def _tiles_of(name: str, experts: Experts, format: Format) -> dict[str, Array]:
    widths = experts.d_hidden, experts.d_model
    return {
        key: _rounded(f"{name}.{key}", getattr(experts, key), width, format)
        for key, width in zip(MATRICES, widths, strict=True)
    }


def _rounded(name: str, weight: Tensor, part_width: int, format: Format) -> Array:
    """No FP8 block spans a gate half and an up half."""
    shape = format.shape(*weight.shape)
    if not has_values(weight):  # Its state is still to be loaded. Until then, every scale is NaN.
        return np.full(shape, -1, "int8").view(format.dtype)
    tiles = np.empty(shape, format.dtype)
    starts = range(0, part_width, FP8_BLOCK)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for expert in range(len(tiles)):
            # Reading a view would copy all the memory behind it to the host.
            matrix = arrays.read(weight.detach()[expert].clone())
            parts = np.split(matrix, matrix.shape[1] // part_width, 1)
            bands = (part[:, start : start + FP8_BLOCK] for part in parts for start in starts)
            done = pool.map(functools.partial(_band_tiles, name, format), bands)
            tiles[expert] = np.concatenate(list(done))
    return tiles


def _band_tiles(name: str, format: Format, band: Array) -> Array:
    values = band.T.astype("float32", order="C")
    if not (largest := np.abs(values).max()) <= LARGEST_WEIGHT:
        raise ValueError(
            f"{name} holds {largest}, but only finite weights up to {LARGEST_WEIGHT} in size can "
            "be quantised"
        )
    return format.tiles(format.rounded(values))
