"""Switching a model's spread layers to the fixed-size exchange, and back."""

from __future__ import annotations

from collections import defaultdict

import paddle
from paddle import nn

from .._paddle.tensors import dtype_name
from ..checks import require_count, require_layer
from ..dispatch.dispatcher import LOCAL, DispatchingLayer
from ..dispatch.pipeline import PipelinedDispatcher
from ..ops.collectives import gather_objects
from ..ops.ranks import Ranks
from ..routing.router import Router

_MOST_TOKENS = 2**20


def limit_tokens(model: nn.Layer, max_tokens: int | None) -> None:
    """Give the spread layers an exchange of fixed size, with which they never wait for the device.

    After one call, in which the ranks compare their tokens' type and `top_k`, they can be captured
    in a CUDA graph. Every rank of their groups must make this call. Layers that are not spread have
    no exchange, and stay as they are. A capacity and the global balance loss still wait.

    Args:
        model: A whole model, or one layer.
        max_tokens: The most tokens that a rank may pass to a layer in one call. More raise
            `ValueError`. None goes back to exchanging the counts.

    Raises:
        ValueError: If the ranks differ in the limit or in their layers, or if spread experts are
            your own.
    """
    require_layer("model", model)
    if max_tokens is not None:
        max_tokens = require_count("max_tokens", max_tokens, _MOST_TOKENS)
    layers = dict(model.named_sublayers(include_self=True))
    top_ks = {layer.top_k for layer in layers.values() if isinstance(layer, Router)}
    dispatchers: list[PipelinedDispatcher] = []
    settings: dict[Ranks, dict[str, object]] = defaultdict(
        lambda: {"max_tokens": max_tokens, "top_k": sorted(top_ks)}
    )
    for name, layer in layers.items():
        dispatcher = layer.own_dispatcher() if isinstance(layer, DispatchingLayer) else LOCAL
        if isinstance(dispatcher, PipelinedDispatcher):
            dispatchers.append(dispatcher)
            settings[dispatcher.placement.ranks][name or "the layer"] = _sizes(layer, dispatcher)
        elif dispatcher is not LOCAL and max_tokens is not None:
            raise ValueError(
                f"{name or 'model'} runs your own experts, which need their counts on the host: "
                "the fixed-size exchange takes only the fused ones"
            )
    for ranks, own in settings.items():
        _require_alike(gather_objects(own, ranks))
    for dispatcher in dispatchers:
        dispatcher.limit_tokens(max_tokens, paddle.empty([1]).place)


def _sizes(layer: nn.Layer, dispatcher: PipelinedDispatcher) -> str:
    """Describe what a handshake would compare. Ranks may hold different numbers of experts."""
    tensors = {f"{dtype_name(p)} {list(p.shape[-1:])}" for p in layer.parameters()}
    return f"{dispatcher.placement.num_experts} experts of {', '.join(sorted(tensors))}"


def _require_alike(by_rank: list[dict[str, object]]) -> None:
    for rank, theirs in enumerate(by_rank):
        for name in by_rank[0] | theirs:
            if theirs.get(name) != by_rank[0].get(name):
                raise ValueError(
                    f"the ranks of a group differ in {name}: its rank 0 has "
                    f"{by_rank[0].get(name)}, and its rank {rank} has {theirs.get(name)}"
                )
