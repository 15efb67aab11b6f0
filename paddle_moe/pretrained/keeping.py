"""Giving experts a checkpoint's own codes and scales, one matrix at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .._paddle.arrays import Array
from ..experts.codes import (
    FORMATS,
    LARGEST_FP8_SCALE,
    LARGEST_MXFP4_POWER,
    MXFP4_BIAS,
    MXFP4_GROUP,
    STRIP,
    TILE,
    Coded,
)
from ..experts.fused import Experts
from ..experts.quantized import MATRICES, QuantizedExperts, require_whole_tiles
from .block import Block
from .formats import QuantizedWeight
from .weight_map import Index

_NAN_BYTE = {"fp8": 0x7F, "mxfp4": 0xFF}  # Of a code without its sign, and of a scale.


def keep_stored_format(block: Block, name: str, experts: Experts) -> None:
    """Convert the part `name` of a new `MoE`, unless the files hold its matrices as floats."""
    ids = experts.placement.local_experts
    parameters = [f"{name}.{matrix}" for matrix in MATRICES]
    pieces = [p for p in block.weight_map.pieces(ids) if p.stored.parameter in parameters]
    weights = [block.weights[piece.key] for piece in pieces]
    if len({type(weight) for weight in weights}) > 1:
        raise ValueError(
            f"keep_quantized needs one format for all the matrices of {name} in {block.name}, but "
            "it has several"
        )
    if not isinstance(weights[0], QuantizedWeight):
        return
    require_whole_tiles(block.name, experts)
    format = weights[0].format

    def tiles_of(matrix: str) -> Array:
        layout = FORMATS[format]
        tiles = np.empty(layout.shape(*getattr(experts, matrix).shape), layout.dtype)
        for slot, expert in enumerate(ids):
            tiles[slot] = layout.tiles(_coded(block, f"{name}.{matrix}", [expert], format))
        return tiles

    QuantizedExperts.convert(experts, format, tiles_of)


@dataclass(frozen=True)
class _Lazy:
    read: Callable[[Index], Array]

    def __getitem__(self, row: Index) -> Array:
        return self.read(row)


def _coded(block: Block, parameter: str, expert: Sequence[int], format: str) -> Coded:
    """A scale for each weight goes through the weight map as its code does, and is then thinned."""
    keys = {piece.key for piece in block.weight_map.pieces(expert)}
    weights = {key: w for key in keys if isinstance(w := block.weights[key], QuantizedWeight)}
    codes, scales = (
        block.weight_map.to_parameter(parameter, tensors, expert)[0].T
        for tensors in (
            {key: _Lazy(weight.codes) for key, weight in weights.items()},
            {key: _Lazy(weight.scales) for key, weight in weights.items()},
        )
    )
    label = f"{parameter} of {block.name}"
    if ((codes & 0x7F if format == "fp8" else scales) == _NAN_BYTE[format]).any():
        raise ValueError(f"{label} holds NaN, which keep_quantized cannot keep")
    if format == "mxfp4":
        if scales.max() > MXFP4_BIAS + LARGEST_MXFP4_POWER:
            raise ValueError(
                f"keep_quantized needs scales up to 2**{LARGEST_MXFP4_POWER}, unlike {label}'s"
            )
        return Coded(codes, np.ascontiguousarray(scales[:, ::MXFP4_GROUP]))

    if not (np.abs(scales) <= LARGEST_FP8_SCALE).all():
        raise ValueError(f"keep_quantized needs scales up to {LARGEST_FP8_SCALE}, unlike {label}'s")
    strips = scales.reshape(-1, STRIP, scales.shape[1] // TILE, TILE)
    if (strips != strips[:, :1, :, :1]).any():
        raise ValueError(
            f"keep_quantized needs blocks that are multiples of {STRIP} outputs by {TILE} inputs, "
            f"but {label} has others: see weight_block_size"
        )
    return Coded(codes, np.ascontiguousarray(strips[:, 0, :, 0]))
