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
    randomised,
    recomputed,
)

import reference
from paddle_moe import Router, RouterOptions, parallel, record_routing, replay_routing
from paddle_moe.fmoe import FMoETransformerMLP, gates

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


def swiped(logits, routed, top_k, each):
    """Token by token, for every rank's. Returns their ids."""
    tokens = [(rank, t) for rank in range(RANKS) for t in np.flatnonzero(routed[rank])]
    room, held = [top_k * real.sum() for real in routed], {token: [] for token in tokens}

    def best(token, is_full, rank=None):
        free = [
            e
            for e in np.argsort(-logits[token[0]][token[1]], kind="stable")
            if e not in held[token]
        ]
        return min(free, key=lambda e: (e // each != rank, is_full[e // each]))

    for _ in range(top_k):
        is_full, refused = [left == 0 for left in room], []
        for token in tokens:
            if room[(wish := best(token, is_full)) // each] == 0:
                refused.append(token)
            else:
                room[wish // each] -= 1
                held[token].append(wish)
        for token in refused:
            room[rank := np.flatnonzero(room)[0]] -= 1
            held[token].append(best(token, is_full, rank))
    rows = [[held.get((r, t), [-1] * top_k) for t in range(len(routed[r]))] for r in range(RANKS)]
    return [np.array(ids, "int64").reshape(-1, top_k) for ids in rows]


@case
def swipe_gives_each_rank_what_it_sends():
    rank, seen, cuts = dist.get_rank(), [], np.cumsum(SIZES)[:-1]
    x, y_grad = normal(0, [2, sum(SIZES), WIDTH])
    for each, top_k, masks in [(2, 1, False), (3, 3, False), (2, 2, True), (1, 2, False)]:
        routed = np.arange(len(x)) % 4 != 1 if masks else np.ones(len(x), bool)
        paddle.set_default_dtype("float64")
        layer = FMoETransformerMLP(
            *(each, WIDTH, 4),
            world_size=RANKS,
            top_k=top_k,
            gate=gates.SwipeGate,
            gate_hook=lambda *routing: seen.append(routing),
            mask=to_tensor(~own(routed)),
            mask_dict={} if masks else None,
        )
        paddle.set_default_dtype("float32")
        linear = randomised(layer.gate.gate)
        linear.bias.set_value(np.linspace(-3, 3, each * RANKS))  # The last rank is in demand.
        logits = x @ to_float64(linear.weight) + to_float64(linear.bias)
        all_ids = swiped(np.split(logits, cuts), np.split(routed, cuts), top_k, each)
        ids, real = np.concatenate(all_ids), own(routed)
        assert (ids != np.argsort(-logits)[:, :top_k])[routed].any()
        assert all(len(set(row)) == top_k for row in ids[routed])
        if top_k <= each:
            sent = [top_k * part.sum() for part in np.split(routed, cuts)]
            assert np.bincount(ids[routed].flatten() // each, minlength=RANKS).tolist() == sent

        y = layer(to_tensor(own(x), trainable=True))
        assert_array_equal(to_float64(seen[-1][0]), all_ids[rank])
        assert layer.gate.get_loss().item() == 0
        score_grads = []
        seen[-1][1].register_hook(lambda grad, into=score_grads: into.append(to_float64(grad)))
        paddle.autograd.backward([y], [to_tensor(own(y_grad))])
        if real.any():
            own_logits, options = own(logits)[None], RouterOptions(renormalize=True)
            _, outputs = reference.routing(
                own_logits, top_k, options, 0, real[None], own(ids)[None]
            )
            assert_close(to_float64(seen[-1][1])[real], outputs(own_logits)[0][0][real], 1e-12)
            grads = reference.logit_gradients(outputs, own_logits, score_grads[0], 0)[0]
            if top_k > 1:  # One score is constant.
                assert_close(linear.weight.grad, own(x).T @ grads, 1e-12)
    layer.eval()
    layer(to_tensor(own(x)))
    assert_array_equal(to_float64(seen[-1][0]), own(np.argsort(-logits, kind="stable")[:, :top_k]))


def run_cases():
    dist.init_parallel_env()
    for function in CASES:
        print(function.__name__, flush=True)
        function()


def test_every_case():
    on_ranks(RANKS, run_cases, shim=True)
