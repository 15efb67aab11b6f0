"""Building an `MoE` from one block of an open model."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TypeVar

import paddle
from paddle import nn

from .._paddle import arrays
from .._paddle.arrays import Array
from .._paddle.fleet import Group
from .._paddle.initializers import with_defaults
from .._paddle.layers import state_of
from .._paddle.tensors import dtype_name
from ..checks import require_choice, require_flag
from ..experts.bank import place_experts
from ..experts.fused import Experts
from ..experts.shared import SharedExpertOptions
from .block import Block
from .files import ModelFiles
from .formats import Weight, rounded
from .keeping import keep_stored_format
from .weight_map import Index

Layer = TypeVar("Layer", bound=nn.Layer)


def load_block(
    kind: type[Layer],
    folder_or_hub_name: str | os.PathLike[str],
    layer: int,
    dtype: str,
    ep_group: Group | None,
    keep_quantized: bool,
    precision: str | None,
) -> Layer:
    """See `MoE.from_pretrained`."""
    require_choice("dtype", dtype, ("float16", "bfloat16", "float32", "float64"))
    require_flag("keep_quantized", keep_quantized)
    if keep_quantized and precision is not None:
        raise ValueError(f"precision={precision!r} needs float weights, but keep_quantized is True")
    files = ModelFiles("folder_or_hub_name", folder_or_hub_name)
    block = Block(files, layer, lambda count: place_experts(count, ep_group).local_experts)
    moe = _without_values(kind, block, dtype, ep_group, precision)
    block.require_shapes(state_of(moe))
    for name, part in moe.named_sublayers() if keep_quantized else ():
        if isinstance(part, Experts):
            keep_stored_format(block, name, part)
    parameters, experts = state_of(moe), moe.experts.placement.local_experts
    for name in (name for name in block.weight_map.parameters if name in parameters):
        dtype = dtype_name(parameters[name])
        tensors = {key: _ReadAs(dtype, weight) for key, weight in block.weights.items()}
        arrays.write(parameters[name], block.weight_map.to_parameter(name, tensors, experts))
    return moe


@dataclass(frozen=True)
class _ReadAs:
    """Casts as it reads, so that all experts are never held in a wider type at once."""

    dtype: str
    weight: Weight

    def __getitem__(self, row: Index) -> Array:
        return rounded(self.weight.key, self.weight.decode(row), self.dtype)


def _without_values(
    kind: type[Layer], block: Block, dtype: str, ep_group: Group | None, precision: str | None
) -> Layer:
    sizes, arithmetic, shared = block.sizes, block.arithmetic, None
    if sizes.d_shared:
        has_gate = "shared.gate.weight" in block.weight_map.parameters
        shared = SharedExpertOptions(sizes.d_shared, has_gate)
    with with_defaults(dtype), paddle.LazyGuard():
        return kind(
            *(sizes.d_model, sizes.d_hidden, sizes.num_experts),
            *(arithmetic.top_k, arithmetic.activation),
            bias=arithmetic.bias,
            ep_group=ep_group,
            router=arithmetic.router,
            shared=shared,
            precision=precision,
        )
