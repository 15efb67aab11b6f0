"""The router in steps, for what its one operator cannot do.

The logits are still that operator's. Scores and statistics follow from them in Paddle's operators,
by the formulas of custom_ops/kernels/token_gating.h.
"""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.nn import functional

from .._paddle.modes import in_backward, same_in_every_mode
from ..ops import number_count
from ..ops.link import with_gradient_of
from ..ops.precision import without_autocast
from ..ops.router import RouterArguments, RouterSettings, route, with_seed
from .global_load import GlobalLoad
from .logits import as_rows, logits_of, picked
from .losses import aux_loss_of, shares_of, sigmoid_shares
from .peers import Peers


@same_in_every_mode
def route_in_steps(
    x: Tensor,
    router: RouterArguments,
    mask: Tensor | None,
    detach_loss: bool,
    forced: Tensor | None,
    peers: Peers,
    global_load: GlobalLoad | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `route` does, and the logits. `forced` are the ids to take, -1 for padding."""
    router, settings = with_seed(router), router.settings
    logits = logits_of(x, router, mask)
    is_empty = 0 in logits.shape
    if forced is None or is_empty:
        lossless = settings.replaced(balance_loss=0.0, z_loss=0.0)
        ids, scores, _ = route(x, router._replace(settings=lossless, loss_scale=None), mask, True)
    with without_autocast():
        if forced is not None and not is_empty:
            ids, scores = forced, _scores_of(logits, forced, settings)
            if router.tally is not None and not in_backward():
                _add_to(router.tally, logits.detach(), ids, settings)
        loss = aux_loss_of(logits, ids, settings, peers, global_load)
        if router.loss_scale is not None and not loss.stop_gradient:
            scores = with_gradient_of(loss, router.loss_scale.astype("float32"), scores)
    return ids, scores, loss.detach() if detach_loss else loss, logits


def _scores_of(logits: Tensor, ids: Tensor, settings: RouterSettings) -> Tensor:
    scoring, renormalizes = settings["scoring"], settings["renormalize"]
    if scoring == "softmax" and not renormalizes:
        logits = functional.softmax(logits)
    scores = picked(logits, as_rows(paddle.maximum(ids, paddle.zeros_like(ids))))
    if scoring == "softmax" and renormalizes:
        scores = functional.softmax(scores)
    elif scoring == "sigmoid":
        scores = sigmoid_shares(scores) if renormalizes else functional.sigmoid(scores)
    return scores * (ids >= 0).astype(scores.dtype) * settings.factor("scale")


def _add_to(tally: Tensor, logits: Tensor, ids: Tensor, settings: RouterSettings) -> None:
    real = (as_rows(ids)[:, :1] >= 0).astype("float64")
    shares = as_rows(shares_of(logits, settings)).astype("float64")
    entropy = -shares * paddle.where(shares == 0, paddle.ones_like(shares), shares).log()
    counts = number_count(ids, logits.shape[-1]).astype("float64")
    tally.add_(paddle.concat([counts, paddle.stack([real.sum(), (entropy * real).sum()])]))
