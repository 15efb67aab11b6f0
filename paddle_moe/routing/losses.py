"""The auxiliary losses in Paddle's operators, for a router that runs in steps."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.nn import functional

from ..ops import number_count
from ..ops.router import RouterSettings
from .global_load import GlobalLoad, Load
from .logits import as_rows
from .peers import Peers


def aux_loss_of(
    logits: Tensor,
    ids: Tensor,
    settings: RouterSettings,
    peers: Peers,
    global_load: GlobalLoad | None,
) -> Tensor:
    """Return the weighted sum of the losses, from `[..., experts]` and `[..., top_k]`."""
    loss, num_experts = paddle.zeros([], logits.dtype), logits.shape[-1]
    balance_weight, z_weight = settings.factor("balance_loss"), settings.factor("z_loss")
    if balance_weight == z_weight == 0:
        return loss
    counts = peers.sum(number_count(ids, num_experts).astype("float64"))
    own = Load(counts, counts.sum())
    load = own if global_load is None else global_load.add(counts)
    counts = load.counts
    if balance_weight != 0 and settings["balance_by_sequence"] and logits.ndim > 2:
        counts = peers.sum_by_sequence(_counts_by_sequence(ids, num_experts))
    if 0 in logits.shape:
        return peers.whole_loss(loss)

    def mean(terms: Tensor, over: Load) -> Tensor:
        real = (as_rows(ids)[:, 0] >= 0).astype(terms.dtype)
        num_slots = _unless_zero(over.num_slots).astype(terms.dtype)
        return (terms * real).sum() * settings["top_k"] / num_slots

    if balance_weight != 0:
        fractions = (counts / _unless_zero(counts.sum(-1, keepdim=True))).astype(logits.dtype)
        terms = as_rows(shares_of(logits, settings) * fractions).sum(-1)
        loss = loss + mean(terms, load) * num_experts * balance_weight
    if z_weight != 0:
        loss = loss + mean(as_rows(logits).logsumexp(-1).square(), own) * z_weight
    return peers.whole_loss(loss)


def shares_of(logits: Tensor, settings: RouterSettings) -> Tensor:
    """Return each token's preferences, which sum to 1."""
    is_sigmoid = settings["scoring"] == "sigmoid"
    return sigmoid_shares(logits) if is_sigmoid else functional.softmax(logits)


def sigmoid_shares(logits: Tensor) -> Tensor:
    """Return the sigmoids over their sum."""
    sigmoids = functional.sigmoid(logits)
    return sigmoids / (sigmoids.sum(-1, keepdim=True) + 1e-20)


def _counts_by_sequence(ids: Tensor, num_experts: int) -> Tensor:
    if 0 in ids.shape:
        return paddle.zeros([*ids.shape[:-2], 1, num_experts], "float64")
    is_chosen = (ids.unsqueeze(-1) == paddle.arange(num_experts, dtype="int64")).any(-2)
    return is_chosen.astype("int32").sum(-2, keepdim=True).astype("float64")


def _unless_zero(divisor: Tensor) -> Tensor:
    return divisor + (divisor == 0).astype(divisor.dtype)
