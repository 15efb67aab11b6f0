"""`upcycle`: it checks every block, then builds every layer, and only then changes the model."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable

import paddle
from paddle import nn

from .._paddle.fleet import Group, is_pipeline_stage, model_wrappers
from .._paddle.initializers import with_defaults
from .._paddle.layers import children_of
from .._paddle.tensors import device_of, dtype_name, has_values
from ..checks import require_flag, require_layer
from ..layer import MoE
from ..routing.options import RouterOptions
from .blocks import TRANSFORMER_LAYERS, DenseBlock, find_dense, read_block
from .weights import copy_into


def upcycle(
    model: nn.Layer,
    num_experts: int,
    top_k: int,
    *,
    ep_group: Group | None = None,
    router: RouterOptions | None = None,
    where: Callable[[str], bool] | None = None,
    copy_weights: bool = True,
    d_hidden: int | None = None,
    precision: str | None = None,
) -> nn.Layer:
    """Turn a model's dense feed-forward blocks into `MoE` layers, in place.

    It knows those of `TransformerEncoderLayer` and `TransformerDecoderLayer`, and gated blocks as
    in Llama and Qwen. Call it in dygraph mode, before you make the optimizer or wrap the model.

    Args:
        model: A whole model, or one layer.
        num_experts: The number of experts in each new layer, on all ranks together.
        top_k: How many experts each token gets.
        ep_group: The ranks to spread the experts over. Each copies its own dense weights.
        router: The routers' options.
        where: Given a block's name in `model`, says whether to convert it. By default, all.
        copy_weights: Whether every expert starts as a copy of the block. The output then stays the
            same, unless `router` keeps a token's scores from summing to 1.
        d_hidden: The width of experts that are not copies. By default, the block's.
        precision: As for `Experts`. With "fp8", copies match the block only to FP8's accuracy.

    Returns:
        `model`; or, if that is itself a gated block, the new layer.

    Raises:
        ValueError: If no block is found, or one cannot be converted. The model is then unchanged.
    """
    require_layer("model", model)
    require_flag("copy_weights", copy_weights)
    if not isinstance(router, RouterOptions | None):
        raise TypeError(f"router must be a RouterOptions or None, got {router!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a block's name, or None; got {where!r}")
    if copy_weights and d_hidden is not None:
        raise ValueError("d_hidden needs copy_weights=False, since a copy has the block's width")
    if not paddle.in_dynamic_mode():
        raise ValueError("upcycle works only in dygraph mode")
    if model_wrappers(model) != [model] or any(hasattr(p, "main_grad") for p in model.parameters()):
        raise ValueError("model has been wrapped by fleet or DataParallel: call upcycle first")

    blocks = _chosen_blocks(model, where)
    options = router or RouterOptions()
    keeps_whole_score = copy_weights and top_k == 1 and options.renormalize is None
    if keeps_whole_score and options.scoring != "logits":
        options = dataclasses.replace(options, renormalize=True)

    def build(block: DenseBlock) -> MoE:
        width, d_model = block.down.weight.shape
        bias = any(linear.bias is not None for linear in (*block.ups, block.down))
        sizes = d_model, width if d_hidden is None else d_hidden, num_experts, top_k
        with with_defaults(dtype_name(block.down.weight), device_of(block.down.weight)):
            moe = MoE(*sizes, block.activation, bias, ep_group, router=options, precision=precision)
        if copy_weights:
            copy_into(moe.experts, block)
        for layer in moe.sublayers(include_self=True):
            layer.training = block.layer.training
        return moe

    layers = {id(block.layer): build(block) for block in blocks}
    _warn_of_changes(blocks, has_constant_score=keeps_whole_score and bool(options.renormalize))
    return _install(model, layers)


def _chosen_blocks(model: nn.Layer, where: Callable[[str], bool] | None) -> list[DenseBlock]:
    found = list(find_dense(model))
    chosen = {id(layer): (name, layer) for name, layer in found if where is None or where(name)}
    if not chosen and is_pipeline_stage(model):
        warnings.warn("upcycle has no block to convert in this pipeline stage", stacklevel=3)
    elif not found:
        raise ValueError(
            "model has no dense feed-forward block: no TransformerEncoderLayer or "
            "TransformerDecoderLayer with one, and no layer with gate_proj, up_proj and down_proj"
        )
    elif not chosen:
        raise ValueError(f"where chose none of the blocks, whose names are like {found[0][0]!r}")
    blocks = []
    for name, layer in chosen.values():
        try:
            with paddle.no_grad(), paddle.amp.auto_cast(False):
                blocks.append(read_block(layer))
            _require_replaceable(blocks[-1], model)
        except ValueError as error:
            advice = ". Leave it out with where=" if name else ""
            raise ValueError(f"cannot upcycle {name or 'model'}: {error}{advice}") from error
    return blocks


def _require_replaceable(block: DenseBlock, model: nn.Layer) -> None:
    linears = [*block.ups, block.down]
    weights = [parameter for linear in linears for parameter in linear.parameters()]
    if not all(map(has_values, weights)):
        raise ValueError("it was made under LazyGuard, and has no values yet")
    if len({dtype_name(linear.weight) for linear in linears}) > 1:
        raise ValueError("its weights are of different types")
    inside = {id(layer) for layer in (block.layer, *linears)}
    parts = {id(part) for part in (*linears, *weights)}
    replaced = parts if isinstance(block.layer, TRANSFORMER_LAYERS) else parts | inside
    for name, layer in model.named_sublayers(include_self=True):
        if id(layer) in inside:
            continue
        held = [*children_of(layer).values(), *layer.parameters(include_sublayers=False)]
        if not parts.isdisjoint(map(id, held)):
            raise ValueError(f"it shares weights with {name or 'the model'}")
        for key, value in vars(layer).items():  # As a PipelineLayer calls its layers.
            if isinstance(value, list | tuple) and not replaced.isdisjoint(map(id, value)):
                raise ValueError(f"{type(layer).__name__}.{key} would still hold the dense block")


def _warn_of_changes(blocks: list[DenseBlock], *, has_constant_score: bool) -> None:
    inline = (block.layer for block in blocks if isinstance(block.layer, TRANSFORMER_LAYERS))
    if any(getattr(layer.dropout, "p", 0) > 0 for layer in inline):
        warnings.warn(
            "experts have no dropout after their activation, so upcycle removes that one; "
            "act_dropout=0 avoids this warning",
            stacklevel=3,
        )
    if has_constant_score:
        warnings.warn(
            "with top_k=1, upcycle keeps the output by fixing the score at 1, so only auxiliary "
            "losses train the router; RouterOptions(renormalize=...) chooses for itself",
            stacklevel=3,
        )


def _install(model: nn.Layer, layers: dict[int, MoE]) -> nn.Layer:
    """`layers` holds the new one for each block's layer, by the id of that."""

    def converted(layer: nn.Layer) -> nn.Layer:
        return layer if isinstance(layer, TRANSFORMER_LAYERS) else layers.get(id(layer), layer)

    for layer in model.sublayers(include_self=True):
        if isinstance(layer, TRANSFORMER_LAYERS) and id(layer) in layers:
            # Its own `forward` stays, and chains these four.
            layer.linear1 = layers[id(layer)]
            layer.activation, layer.dropout, layer.linear2 = (nn.Identity() for _ in range(3))
        for key, child in children_of(layer).items():
            if converted(child) is not child:
                layer.add_sublayer(key, converted(child))
    return converted(model)
