"""The kinds of dense feed-forward block, and how to find them in a model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from paddle import nn

from .._paddle.layers import children_of, runs_only
from ..experts.bank import ExpertBank
from ..layer import MoE
from .activations import activation_name, sample_points
from .gated import gated_activation

TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_GATED_UPS = (
    ("gate_proj", "up_proj"),
    ("up_gate_proj",),
    ("gate_up_proj",),
    ("gate_up_fused_proj",),
)


@dataclass(frozen=True)
class DenseBlock:
    """What one expert has to compute.

    Attributes:
        layer: A gated block, or the Transformer layer that has this block within it.
        ups: The first products, the gate first. Side by side, they are an expert's first.
        activation: As `Experts` names it.
    """

    layer: nn.Layer
    ups: list[nn.Linear]
    down: nn.Linear
    activation: str


def find_dense(layer: nn.Layer, name: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Yield the layers that look like a block or have one inline, under each of their names."""
    if isinstance(layer, MoE | ExpertBank) or "expert" in name.rpartition(".")[2]:
        return
    if _linears_of(layer):
        yield name, layer
    for key, child in children_of(layer).items():
        yield from find_dense(child, f"{name}.{key}" if name else key)


def read_block(layer: nn.Layer) -> DenseBlock:
    """Describe one of those, or raise ValueError with why an expert would compute another thing."""
    linears = _linears_of(layer)
    for key, linear in linears.items():
        if not runs_only(linear, nn.Linear.forward):
            raise ValueError(
                f"its {key}, a {type(linear).__name__}, is not a plain paddle.nn.Linear without "
                "hooks. Merge any adapters first; tensor-parallel blocks are not supported"
            )
    *ups, down = linears.values()
    if isinstance(layer, TRANSFORMER_LAYERS):
        return DenseBlock(layer, ups, down, _inline_activation(layer))
    if not runs_only(layer, type(layer).forward):
        raise ValueError("it has hooks or a replaced forward, which would be lost")
    own = {id(parameter) for linear in linears.values() for parameter in linear.parameters()}
    for key, parameter in layer.named_parameters():
        if id(parameter) not in own:
            raise ValueError(f"an expert has no place for its {key}")
    return DenseBlock(layer, ups, down, gated_activation(layer, ups, down))


def _linears_of(layer: nn.Layer) -> dict[str, nn.Layer]:
    """Return its products in order, or none if it is not a dense block."""
    children = children_of(layer)
    kinds = [(*ups, "down_proj") for ups in _GATED_UPS]
    if isinstance(layer, TRANSFORMER_LAYERS):
        kinds = [] if isinstance(children.get("linear1"), MoE) else [("linear1", "linear2")]
    keys = next((keys for keys in kinds if all(key in children for key in keys)), ())
    return {key: children[key] for key in keys}


def _inline_activation(layer: nn.Layer) -> str:
    if not any(type(layer).forward is kind.forward for kind in TRANSFORMER_LAYERS):
        raise ValueError(f"{type(layer).__name__} has a forward of its own")
    x = sample_points(layer.linear1.weight.shape[1])
    if (name := activation_name(layer.activation(x.clone()), x)) is None:
        shown = getattr(layer.activation, "__name__", layer.activation)
        raise ValueError(f"its activation, {shown}, is not one that Experts has")
    return name
