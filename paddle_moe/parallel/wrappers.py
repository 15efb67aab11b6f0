"""Looking inside the wrappers that Paddle puts around models and optimizers."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from paddle.optimizer import Optimizer


def model_wrappers(model: nn.Layer) -> list[nn.Layer]:
    """Return the wrappers, outermost first, and last the user's own model."""
    kinds = (paddle.DataParallel, MetaParallelBase, MixPrecisionLayer)
    return [model, *model_wrappers(model._layers)] if isinstance(model, kinds) else [model]


def optimizer_wrappers(optimizer: Any) -> list[Any]:
    """Return the wrappers, outermost first, and last the plain optimizer."""
    inner = getattr(optimizer, "__dict__", {}).get("_inner_opt")
    if inner is not None:
        return [optimizer, *optimizer_wrappers(inner)]
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be one of paddle.optimizer's, or the result of "
            f"fleet.distributed_optimizer for one; got {type(optimizer).__name__}"
        )
    return [optimizer]


def find(kind: type, wrappers: list[Any]) -> Any:
    """Return the outermost wrapper of a kind, or None."""
    return next((wrapper for wrapper in wrappers if isinstance(wrapper, kind)), None)
