"""The routers' features that span ranks. All cases share one start of four ranks."""


import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks
from support.routers import (
    OPTIONS,
    TOP_K,
    WIDTH,
    any_ids,
    expected_of,
    new_layer,
    new_router,
    normal,
    recomputed,
)

from paddle_moe import Router, RouterOptions, parallel, record_routing, replay_routing

RANKS = 4
SIZES = (5, 0, 9, 2)  # Each rank's tokens.
CASES = []


def case(function):
    CASES.append(function)
    return function


def own(values):
    """Return this rank's run of the rows."""
    return np.split(values, np.cumsum(SIZES)[:-1])[dist.get_rank()]


def summed(tensor):
    values = to_tensor(to_float64(tensor))
    dist.all_reduce(values)
    return values.numpy()


def prepared(model):
    return parallel.prepare(model, paddle.optimizer.SGD(0.0, model.parameters()))


@case
def replay_with_spread_experts_a_capacity_and_a_mask():
    options, tokens = OPTIONS["groups"] | {"capacity_factor": 0.8, "balance_loss": 0}, sum(SIZES)
    x, y_grad, ids = normal(0, [tokens, WIDTH]), normal(1, [tokens, WIDTH]), any_ids(0, [tokens])
    mask = np.arange(tokens) % 5 != 1

    def step(moe, part, how):
        leaf = to_tensor(part(x), trainable=True)
        with replay_routing(moe, {"router": [part(ids)]}):
            y = recomputed(how, lambda x: moe(x, mask=to_tensor(part(mask))), leaf)
        paddle.autograd.backward([y], [to_tensor(part(y_grad))])
        return to_float64(y), to_float64(leaf.grad)

    expected = step(alone := new_layer(**options), lambda values: values, "")
    for how in ("", "reentrant", "hooks"):
        moe = new_layer(ep_group=dist.get_group(0), **options)
        for actual, whole in zip(step(moe, own, how), expected, strict=True):
            assert_close(actual, own(whole), 1e-12)
        assert_close(summed(moe.router.weight.grad), to_float64(alone.router.weight.grad), 1e-12)
        experts_grad = to_float64(alone.experts.up_weight.grad)[list(moe.experts.local_experts)]
        assert_close(moe.experts.up_weight.grad, experts_grad, 1e-12)
    with record_routing(moe) as spread_choices, record_routing(alone) as choices:
        moe(to_tensor(own(x)))
        alone(to_tensor(x))
    assert_array_equal(to_float64(spread_choices["router"][0]), own(choices["router"][0].numpy()))


@case
def opposite_skews_balance_the_global_batch():
    for balance_over, loss in (("batch", 2), ("global", 1)):
        router = Router(2, 2, 1, options=RouterOptions(balance_loss=1, balance_over=balance_over))
        router.weight.set_value(np.eye(2, dtype="float32") * 50)
        prepared(router)
        x = to_tensor(np.eye(2)[[dist.get_rank() % 2] * 6], "float32")
        assert router(x).aux_loss.item() == pytest.approx(loss)


@case
def the_global_loss_is_that_of_the_joined_batches():
    xs, score_grads = normal(0, [2, sum(SIZES), WIDTH]), normal(1, [1, sum(SIZES), TOP_K])
    for how in ("", "reentrant", "hooks"):
        router = new_router(scoring="sigmoid", balance_loss=4.0, balance_over="global")
        prepared(router)
        earlier, weight_grad = [], 0
        for x in xs:
            leaf = to_tensor(own(x), trainable=True)
            scores, loss = recomputed(how, lambda x, router=router: router(x, True)[1:], leaf)
            grads = [to_tensor(own(score_grads[0])), to_tensor(1 / RANKS, "float64")]
            paddle.autograd.backward([scores, loss], grads)
            expected = expected_of(router, x[None], score_grads, other_ids=earlier)
            earlier.append(expected["ids"])
            weight_grad += expected["weight"]
            assert_close(summed(loss.reshape([1])) / RANKS, expected["aux_loss"][None], 1e-12)
            assert_close(leaf.grad, own(expected["x"][0]), 1e-12)
        assert_close(summed(router.weight.grad), weight_grad, 1e-12)


def run_cases():
    dist.init_parallel_env()
    for function in CASES:
        print(function.__name__, flush=True)
        function()


def test_every_case():
    on_ranks(RANKS, run_cases, shim=True)
