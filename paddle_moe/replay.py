"""Recording a model's choices of experts, and forcing them later."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor, nn

from ._paddle.fleet import is_pipeline_stage
from ._paddle.tensors import beside, dtype_name
from .adapters.gates import BaseGate
from .checks import require_layer
from .layer import MoE
from .routing.router import Router
from .routing.tape import Block, Forced


@contextlib.contextmanager
def record_routing(model: nn.Layer) -> Iterator[dict[str, list[Tensor]]]:
    """Return a context that records which experts each token is given.

    It yields a dict from each router's name in `model` to a list, which gets the ids of each call:
    `[..., top_k]` int64, before any capacity drops slots, and -1 for padding.
    """
    routers = _routers_of(model)
    blocks = {name: Block(name) for name in routers}
    with _opened(routers, blocks):
        yield {name: block.recorded for name, block in blocks.items()}
    for name, router in routers.items():
        may_be_bypassed = router.is_in_a_program or type(router).forward is not Router.forward
        if may_be_bypassed and blocks[name].num_calls == 0:
            raise RuntimeError(
                f"nothing was recorded of {name!r}: a program from to_static, or a subclass that "
                "does not call Router.forward, chooses unseen"
            )


@contextlib.contextmanager
def replay_routing(
    model: nn.Layer, choices: Mapping[str, Sequence[Tensor | ArrayLike]]
) -> Iterator[None]:
    """Return a context in which each router's n-th call takes its n-th ids from `choices`.

    Scores and auxiliary losses are computed afresh, and have their gradients. The backward pass
    may follow the block, also under `recompute`.

    Args:
        model: A whole model, a layer or a router.
        choices: As `record_routing` gives them. The ids may also be NumPy arrays.

    Raises:
        ValueError: If the names, the numbers of calls or the ids do not fit the model's.
    """
    routers = _routers_of(model)
    if not isinstance(choices, Mapping):
        raise TypeError(f"choices must be a dict of lists, got {type(choices).__name__}")
    if choices.keys() != routers.keys():
        raise ValueError(f"choices has the keys {[*choices]}, but the routers are {[*routers]}")
    blocks = {name: Block(name, _checked(name, choices[name], routers[name])) for name in routers}
    with _opened(routers, blocks):
        yield
    for name, block in blocks.items():
        if block.num_calls < len(block.forced or ()):
            raise ValueError(
                f"choices[{name!r}] holds {len(block.forced or ())} call(s), but {block.num_calls} "
                "were replayed; a program from to_static replays none"
            )


def _routers_of(model: nn.Layer) -> dict[str, Router]:
    require_layer("model", model)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("record_routing and replay_routing work in dygraph mode only")
    layers = dict(model.named_sublayers(include_self=True))
    for name, layer in layers.items():
        router = layer.router if isinstance(layer, MoE) else layer
        if isinstance(layer, MoE | BaseGate) and not isinstance(router, Router):
            raise ValueError(
                f"{name or 'model'} routes with a {type(router).__name__}, and only a Router's "
                "choices can be recorded and replayed"
            )
    # One expert leaves no choice, as behind the shared expert's gate.
    routers = {n: r for n, r in layers.items() if isinstance(r, Router) and r.num_experts > 1}
    if not (routers or is_pipeline_stage(model)):
        raise ValueError("model has no Router that chooses among several experts")
    return routers


@contextlib.contextmanager
def _opened(routers: dict[str, Router], blocks: dict[str, Block]) -> Iterator[None]:
    if any(router.tape.block is not None for router in routers.values()):
        raise RuntimeError("model is already within record_routing or replay_routing")
    for name, router in routers.items():
        router.tape.block = blocks[name]
    try:
        yield
    finally:
        for router in routers.values():
            router.tape.block = None


def _checked(name: str, calls: Sequence[Tensor | ArrayLike], router: Router) -> list[Forced]:
    if not isinstance(calls, list | tuple):
        raise TypeError(
            f"choices[{name!r}] must be a list with the ids of each call, got "
            f"{type(calls).__name__}"
        )
    return [_forced(f"choices[{name!r}][{n}]", ids, router) for n, ids in enumerate(calls)]


def _forced(label: str, given: Tensor | ArrayLike, router: Router) -> Forced:
    ids = np.asarray(given)
    kind = dtype_name(given) if isinstance(given, Tensor) else ids.dtype.name
    if "int" not in kind:
        raise TypeError(f"{label} must hold integers, got {kind}")
    if ids.shape[-1:] != (router.top_k,):
        raise ValueError(f"{label} must have shape [..., {router.top_k}], got {list(ids.shape)}")
    rows = ids.reshape(-1, router.top_k)
    real = np.sort(rows[(rows != -1).any(1)])
    if (real < 0).any() or (real >= router.num_experts).any() or (np.diff(real) == 0).any():
        raise ValueError(
            f"{label} must give each token different experts from 0 to {router.num_experts - 1}, "
            "or only -1 for padding"
        )
    on_device = beside(router.weight, paddle.to_tensor(ids.astype("int64")))
    return Forced(label, on_device, has_padding=len(real) < len(rows))
