"""All of a router's logits, with their gradient.

The router's operator gives them as the scores of a top-E choice. They are thus the very numbers
that it chooses by, under any type, mask and jitter.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from .._paddle.modes import in_reentrant_recompute, same_in_every_mode
from .._paddle.tensors import sizes_of
from ..ops.link import refusing_gradients
from ..ops.precision import without_autocast
from ..ops.router import RouterArguments, Routing, route, with_seed


class RoutingWithLogits(Routing):
    """Keeps the logits beside the three fields, since a tuple cannot hide a fourth."""

    logits: Any = None

    def _replace(self, **fields: Tensor) -> Routing:  # type: ignore[override]
        return with_logits(Routing(**self._asdict() | fields), self.logits)


def with_logits(routing: Routing, logits: Tensor) -> Routing:
    """Return the same decision, with these as its `logits`."""
    result = RoutingWithLogits(*routing)
    result.logits = logits
    return result


def ranked_logits(x: Tensor, router: RouterArguments, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's experts, best first, and their logits. Padding has -1 and 0."""
    settings = router.settings.replaced(
        top_k=router.settings.num_experts,
        scoring="logits",
        renormalize=False,
        scale=1.0,
        num_groups=1,
        top_groups=1,
        balance_loss=0.0,
        z_loss=0.0,
    )
    ids, logits, _ = route(x, RouterArguments(router.weights, settings, seed=router.seed), mask)
    return ids, logits


def logits_of(x: Tensor, router: RouterArguments, mask: Tensor | None) -> Tensor:
    """Return `[..., experts]`, of the scores' type, with zeros for padding."""
    ids, ranked = ranked_logits(x, router, mask)
    if 0 in ranked.shape:
        return ranked
    with without_autocast():
        return picked(ranked, as_rows(ids).argsort())


@same_in_every_mode
def route_with_logits(
    x: Tensor, router: RouterArguments, mask: Tensor | None, detach_loss: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `route` does, and the logits."""
    router = with_seed(router)
    return *route(x, router, mask, detach_loss), logits_of(x, router, mask)


@same_in_every_mode
def handed_out(logits: Tensor) -> Tensor:
    """Return them such that a loss cannot silently fail to train the router."""
    if not in_reentrant_recompute():
        return logits
    return refusing_gradients(
        logits,
        "a router's logits have no gradient under reentrant recompute, whose first pass records "
        "nothing: pass use_reentrant=False to recompute, or return the logits from the function "
        "that you recompute",
    )


def as_rows(values: Tensor) -> Tensor:
    """Return a matrix with a row for each token."""
    return values.reshape([-1, values.shape[-1]])


def picked(values: Tensor, columns: Tensor) -> Tensor:
    """From `[..., n]` and `[tokens, k]` indices, return `[..., k]`."""
    columns.stop_gradient = True
    rows = paddle.index_sample(as_rows(values), columns)
    return rows.reshape([*sizes_of(values, range(values.ndim - 1)), columns.shape[-1]])
