"""The balance loss over a step's micro-batches. tests/distributed has it over ranks."""

import copy

import numpy as np
import paddle
import pytest
from support import assert_close, static_program, to_float64, to_tensor
from support.routers import (
    LOSSES,
    MASK,
    TOP_K,
    WIDTH,
    expected_of,
    inner,
    may_fall_back,
    new_layer,
    new_router,
    normal,
    recomputed,
)
from support.training import new_scaler

from paddle_moe import MoE, RouterOptions, parallel

GLOBAL = {"balance_over": "global", **LOSSES}
XS, SCORE_GRADS = normal(0, [3, 3, 7, WIDTH]), normal(1, [3, 7, TOP_K])


def prepared(model, **arguments):
    return parallel.prepare(model, paddle.optimizer.SGD(0.0, model.parameters()), **arguments)


@pytest.mark.parametrize("how", ["", "reentrant", "hooks"])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_each_micro_batch_sees_the_load_so_far(scoring, how):
    def call(x):
        _, scores, loss = router(x, mask=to_tensor(MASK))
        losses.append(loss)
        return scores

    router, losses, earlier = new_router(scoring=scoring, **GLOBAL), [], []
    prepared(router)
    xs = [to_tensor(x, trainable=True) for x in XS]
    objectives = [inner(recomputed(how, call, x), SCORE_GRADS) for x in xs]
    for n in (1, 0, 2):
        objectives[n].backward()
    call(xs[0])  # Had a repeat counted, this would show it.
    weight_grad = 0
    for n, loss in enumerate([*losses[:3], losses[-1]]):
        expected = expected_of(router, XS[n % 3], SCORE_GRADS, MASK, other_ids=earlier)
        earlier.append(expected["ids"])
        assert_close(loss, expected["aux_loss"], 1e-12)
        if n < 3:
            assert_close(xs[n].grad, expected["x"], 1e-12)
            weight_grad += expected["weight"]
    assert_close(router.weight.grad, weight_grad, 1e-12)


def test_a_plain_call_of_a_layer_adds_the_gradient():
    grads = []
    for return_aux in (False, True):
        prepared(moe := new_layer(**GLOBAL))
        for x in XS:
            results = moe(to_tensor(x), return_aux)
            (results[0].sum() + results[1] if return_aux else results.sum()).backward()
        grads.append(to_float64(moe.router.weight.grad))
    assert_close(*grads, 1e-12)


@pytest.mark.parametrize("end", ["step", "clear_grad", "overflow"])
def test_what_ends_the_sum(end):
    router, scaler = new_router("float32", **GLOBAL), new_scaler() if end == "overflow" else None
    optimizer, (x, other) = prepared(router, scaler=scaler), to_tensor(XS[:2], "float32")
    first = router(x).aux_loss.item()
    scores = router(other).scores
    if scaler:
        scaler.scale(scores.sum() * np.inf).backward()
        scaler.step(optimizer)
    else:
        getattr(optimizer, end)()
    router.eval()
    by_batch = expected_of(router, XS[1], SCORE_GRADS)["aux_loss"]
    assert_close(router(other).aux_loss, by_batch, 1e-5)
    router.train()
    assert router(x).aux_loss.item() == first


def test_it_needs_an_optimizer_that_ends_the_sum():
    prepared(moe := new_layer(**GLOBAL))
    for model in (new_layer(**GLOBAL), copy.deepcopy(moe)):
        with pytest.raises(RuntimeError, match=r"parallel\.prepare"):
            model(to_tensor(XS[0]))


def test_programs_are_refused():
    prepared(moe := new_layer("float32", **GLOBAL))
    with pytest.raises(RuntimeError, match="dygraph mode only"):
        paddle.jit.to_static(moe.forward, full_graph=True)(to_tensor(XS[0], "float32"))
    with static_program("cpu"), pytest.raises(RuntimeError, match="dygraph mode only"):
        MoE(WIDTH, 4, 4, 2, router=RouterOptions(**GLOBAL))(paddle.static.data("x", [2, WIDTH]))


def test_default_to_static_refuses_or_calls_it_eagerly():
    optimizer = prepared(moe := new_layer("float32", **GLOBAL))
    traced, xs = paddle.jit.to_static(moe.forward), to_tensor(XS, "float32")
    if not paddle.__version__.startswith(("2.", "3.0.")):
        with may_fall_back(), pytest.raises(Exception, match="dygraph mode only"):
            traced(xs[0])
        return
    losses = [traced(x, True)[1].item() for x in xs]
    optimizer.clear_grad()
    assert losses == [moe(x, True)[1].item() for x in xs]
