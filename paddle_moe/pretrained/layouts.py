"""Weight maps for the parts of a block, from which each family's are put together.

`out_in` is true where matrices are `[out, in]`, as in PyTorch, and false for Paddle's `[in, out]`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from .weight_map import EXPERT_ID, Columns, Stored, WeightMap

ROUTED, SHARED = "experts", "shared.expert"  # In an `MoE`.
EACH_EXPERT = f"experts.{EXPERT_ID}"  # Among the stored tensors.


def router(name: str = "gate", *, out_in: bool = True, bias: bool = False) -> WeightMap:
    """The router's linear layer."""
    weight = Stored("router.weight", f"{name}.weight", out_in)
    return WeightMap((weight, Stored("router.bias", f"{name}.bias")) if bias else (weight,))


def selection_bias(key: str, *, as_row: bool = False) -> WeightMap:
    """The bias that counts for choosing only."""
    return WeightMap((Stored("router.selection_bias", key, as_row=as_row),))


def shared_gate(name: str, *, out_in: bool = True) -> WeightMap:
    """The linear layer that weights the shared expert."""
    return WeightMap((Stored("shared.gate.weight", f"{name}.weight", out_in),))


def three_linears(
    owner: str,
    name: str,
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    out_in: bool = True,
) -> WeightMap:
    """The `ROUTED` experts or the `SHARED` one, with a gate, an up and a down projection."""
    gate, up, down = (f"{name}.{projection}.weight" for projection in projections)
    return WeightMap(
        (
            Stored(f"{owner}.up_weight", gate, out_in, Columns.GATE),
            Stored(f"{owner}.up_weight", up, out_in, Columns.UP),
            Stored(f"{owner}.down_weight", down, out_in),
        )
    )


def two_linears(owner: str, name: str) -> WeightMap:
    """The same in Paddle's models, where the gate half comes first, despite the name."""
    return WeightMap(
        (
            Stored(f"{owner}.up_weight", f"{name}.up_gate_proj.weight"),
            Stored(f"{owner}.down_weight", f"{name}.down_proj.weight"),
        )
    )


def stacked(
    up: str = "experts.gate_up_proj", down: str = "experts.down_proj", *, out_in: bool = True
) -> WeightMap:
    """All routed experts in two tensors, with the gate half first."""
    return WeightMap(
        (Stored("experts.up_weight", up, out_in), Stored("experts.down_weight", down, out_in))
    )


def stacked_interleaved_with_biases() -> WeightMap:
    """All routed experts in four tensors, `[in, out]`, with gate and up columns in turn."""
    return WeightMap(
        (
            Stored("experts.up_weight", "experts.gate_up_proj", columns=Columns.INTERLEAVED),
            Stored("experts.up_bias", "experts.gate_up_proj_bias", columns=Columns.INTERLEAVED),
            Stored("experts.down_weight", "experts.down_proj"),
            Stored("experts.down_bias", "experts.down_proj_bias"),
        )
    )


def combinations(*parts: WeightMap | Sequence[WeightMap]) -> tuple[WeightMap, ...]:
    """Return a map for every way to take one of each part's alternatives."""
    choices = ([part] if isinstance(part, WeightMap) else part for part in parts)
    return tuple(sum(chosen, WeightMap()) for chosen in itertools.product(*choices))
