"""Finds a model's MoE blocks, and replaces all of them or none."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from paddle import nn

from .._paddle.layers import runs_only
from ..checks import require_factor, require_layer
from .block import FusedBlock
from .refusals import require_known_release, require_whole_layers
from .stock import is_moe_block, routing_of

Model = TypeVar("Model", bound=nn.Layer)


def accelerate(
    model: Model, *, balance_loss: float | None = None, precision: str | None = None
) -> Model:
    """Run the MoE blocks of a PaddleFormers model on our kernels. In place; returns the model.

    The parameters stay the same objects, under the same keys. If it raises, nothing has changed.

    Args:
        model: A model, or any part of one that has MoE blocks within it.
        balance_loss: The weight of our balance loss, in place of the stock blocks' auxiliary
            losses. None keeps those.
        precision: "fp8" multiplies the routed experts in FP8, as for `Experts`.

    Raises:
        TypeError: If a block's class is unknown.
        ValueError: If there is no stock block, or a setting of one cannot be followed.
        NotImplementedError: If the model is split by tensor or pipeline parallelism, or a block
            has adapters or hooks that the kernels would skip.
    """
    require_layer("model", model)
    if balance_loss is not None:
        balance_loss = require_factor("balance_loss", balance_loss)
    blocks = {name: layer for name, layer in model.named_sublayers() if is_moe_block(layer)}
    stock = {name: block for name, block in blocks.items() if not isinstance(block, FusedBlock)}
    if blocks and not stock:
        raise ValueError("model is accelerated already")
    if not stock:
        raise ValueError(f"model, a {type(model).__name__}, has no MoE block among its sublayers")

    require_whole_layers(getattr(model, "config", None))
    fused = {name: _fused(name, block, balance_loss, precision) for name, block in stock.items()}
    require_known_release()
    layers = dict(model.named_sublayers(include_self=True))
    for name, block in fused.items():
        parent, _, attribute = name.rpartition(".")
        setattr(layers[parent], attribute, block)
    return model


def _fused(
    name: str, stock: nn.Layer, balance_loss: float | None, precision: str | None
) -> FusedBlock:
    try:
        routing = routing_of(stock)
        require_whole_layers(getattr(stock, "config", stock))
        if not runs_only(stock, type(stock).forward):
            raise NotImplementedError("it has a hook or a replaced forward, which would be lost")
        if balance_loss is not None:
            options = replace(
                routing.options, balance_loss=balance_loss, balance_over="batch", z_loss=0.0
            )
            routing = replace(routing, options=options, extra_loss=None, nominal_length=None)
        return FusedBlock(stock, routing, precision)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise type(error)(f"cannot accelerate {name}: {error}") from error
