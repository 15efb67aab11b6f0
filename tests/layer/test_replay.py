"""Recording a model's choices, and forcing them."""

import contextlib
import copy
import dataclasses
import sys

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, to_float64, to_tensor
from support.routers import (
    EXPERTS,
    MASK,
    OPTIONS,
    TOP_K,
    WIDTH,
    any_ids,
    expected_of,
    inner,
    may_fall_back,
    new_layer,
    new_router,
    normal,
    recomputed,
)

import reference
from paddle_moe import (
    MoE,
    RoutingMonitor,
    SharedExpertOptions,
    fmoe,
    record_routing,
    replay_routing,
)
from paddle_moe._paddle.modes import IS_PADDLE_3

X, SCORE_GRADS, IDS = normal(0, [3, 7, WIDTH]), normal(1, [3, 7, TOP_K]), any_ids(0, [3, 7])


@pytest.mark.parametrize("return_aux", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_scores_losses_and_gradients_follow_the_forced_ids(backend, options, return_aux):
    router = new_router(backend.dtype, return_logits=True, **options)
    x = to_tensor(np.where(MASK[..., None], X, np.nan), backend.dtype, trainable=True)
    with replay_routing(router, {"": [IDS]}):
        routing = router(x, return_aux, to_tensor(MASK))
    assert routing.aux_loss.stop_gradient != return_aux
    (inner(routing.scores, SCORE_GRADS) + routing.aux_loss).backward()
    expected = expected_of(router, X, SCORE_GRADS, MASK, forced=IDS)
    results = routing._asdict() | {"x": x.grad, "logits": routing.logits}
    for name, actual in (results | {n: p.grad for n, p in router.named_parameters()}).items():
        assert_close(actual, expected[name], backend.tolerance, name)


def test_a_layer_keeps_its_experts_after_the_router_has_moved():
    moe, x = new_layer(), to_tensor(X.reshape(-1, WIDTH), trainable=True)
    with paddle.no_grad(), record_routing(moe) as choices:
        moe(x)
    old = np.argsort(-to_float64(x) @ to_float64(moe.router.weight), kind="stable")[:, :TOP_K]
    assert_array_equal(choices["router"], [old])
    moe.router.weight.set_value(-moe.router.weight)
    with replay_routing(moe, choices):
        y = moe(x)
    inner(y, y_grad := normal(2, y.shape)).backward()
    leaves = {"router": moe.router.weight, **dict(moe.experts.named_parameters())}
    weights = {name: to_float64(leaf) for name, leaf in leaves.items()}
    expected = reference.layer(to_float64(x), weights, y_grad, 0, "swiglu", TOP_K, True, 0, old)
    assert_close(y, expected["y"], 1e-12)
    for name, leaf in (leaves | {"x": x}).items():
        assert_close(leaf.grad, expected[name], 1e-12, name)
    assert moe.router.is_one_operator()


def test_a_replay_of_its_own_choices_is_the_same_call():
    options = {"capacity_factor": 0.8, "jitter": 0.25, "selection_bias": True, **OPTIONS["groups"]}
    moe, results = new_layer(shared=SharedExpertOptions(4, gate=True), **options), []
    monitor, choices = RoutingMonitor(moe), None
    for _ in range(2):
        paddle.seed(1)
        with replay_routing(moe, choices) if choices else record_routing(moe) as choices:
            y = moe(to_tensor(X), mask=to_tensor(MASK))
        results.append((to_float64(y), dataclasses.asdict(monitor.read()["router"])))
    (recorded, stats), (replayed, replayed_stats) = results
    assert_close(replayed, recorded, 1e-12)
    assert stats["dropped_share"] > 0
    assert replayed_stats == stats | {"entropy": pytest.approx(stats["entropy"], 1e-12)}


def twice(moe, outer, inner):
    return lambda x: recomputed(outer, lambda x: recomputed(inner, moe, moe(x).tanh()).tanh(), x)


def gradients(moe, losses):
    for loss in losses:
        loss.backward()
    grads = [to_float64(parameter.grad) for parameter in moe.parameters()]
    moe.clear_gradients()
    return grads


@pytest.mark.parametrize("backward_within", [False, True])
@pytest.mark.parametrize(
    "hows", [("reentrant", ""), ("hooks", ""), ("reentrant", "reentrant"), ("reentrant", "hooks")]
)
def test_each_repeat_gets_the_ids_of_its_own_first_pass(hows, backward_within):
    """Three micro-batches call the layer twice each, and go backward in another order."""
    moe, results = new_layer(**OPTIONS["sigmoid"]), []
    monitor, choices = RoutingMonitor(moe), {"router": [any_ids(n, [5]) for n in range(6)]}
    for call in (twice(moe, "", ""), twice(moe, *hows)):
        with contextlib.ExitStack() as block:
            block.enter_context(replay_routing(moe, choices))
            losses = [
                call(to_tensor(normal(n, [5, WIDTH]), trainable=True)).sum() for n in range(3)
            ]
            if not backward_within:
                block.close()
            results.append(gradients(moe, [losses[n] for n in (1, 0, 2)]))
        assert monitor.read()["router"].tokens == 30
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize("how", ["reentrant", "hooks"])
def test_free_recorded_and_forced_calls_in_one_backward_pass(how):
    def opens_its_own_block(x):
        with replay_routing(moe, {"router": [IDS]}):
            return moe(x)

    moe, x, results = new_layer(balance_loss=1.0), to_tensor(X, trainable=True), []
    for way in ("", how):
        y = recomputed(way, moe, x)
        with record_routing(moe) as choices:
            y = recomputed(way, moe, y.tanh())
        with replay_routing(moe, choices):
            y = recomputed(way, moe, y.tanh())
        y = recomputed(way, moe, recomputed(way, opens_its_own_block, y.tanh()).tanh())
        results.append(gradients(moe, [y.sum()]))
        assert len(choices["router"]) == 1
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-12)


def test_a_repeat_of_a_free_call_is_refused_within_a_replay():
    moe = new_layer()
    y = recomputed("reentrant", moe, to_tensor(X, trainable=True))
    refused = pytest.raises((RuntimeError, OSError), match="a call that was not replayed")
    with replay_routing(moe, {"router": []}), refused:
        y.sum().backward()


def test_the_ids_go_with_the_graph():
    moe = new_layer()
    with replay_routing(moe, {"router": [IDS]}):
        assert copy.deepcopy(moe).router.is_one_operator()
        recomputed("reentrant", moe, to_tensor(X, trainable=True)).sum().backward()
    assert moe.router.tape._first_pass.num_pending == 0


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ([IDS], "choices must be a dict"),
        ({"gate": [IDS]}, r"the routers are \['router'\]"),
        ({"router": IDS}, "must be a list with the ids of each call"),
        ({"router": []}, "holds 0 call.*once more"),
        ({"router": [IDS, IDS]}, "holds 2 call.*1 were replayed"),
        ({"router": [IDS * 1.0]}, "must hold integers"),
        ({"router": [IDS[..., :2]]}, r"must have shape \[..., 3\]"),
        ({"router": [IDS[:2]]}, r"\['router'\]\[0\] has shape \[2, 7, 3\]"),
        ({"router": [IDS + 1]}, "different experts from 0 to 7"),
        ({"router": [IDS - 1]}, "different experts from 0 to 7"),
        ({"router": [IDS // 2]}, "different experts from 0 to 7"),
        ({"router": [np.where(MASK[..., None], IDS, -1)]}, "does not call padding"),
    ],
)
def test_choices_that_do_not_fit(choices, message):
    moe = new_layer()
    with pytest.raises((TypeError, ValueError), match=message), replay_routing(moe, choices):
        moe(to_tensor(X))
    assert moe.router.is_one_operator()


def test_models_that_cannot_be_recorded():
    busy = new_layer()
    for model, message in [
        (MoE(WIDTH, 4, EXPERTS, 2, router=paddle.nn.Identity()), "model routes with a Identity"),
        (fmoe.FMoETransformerMLP(2, 4, 4), "gate routes with a NaiveGate"),
        (paddle.nn.Linear(1, 1), "has no Router"),
        (busy, "already within"),
    ]:
        refused = pytest.raises((ValueError, RuntimeError), match=message)
        with record_routing(busy), refused, record_routing(model):
            pass


def test_a_whole_trace_is_refused():
    moe, x = new_layer("float32"), to_tensor(X, "float32")
    traced = paddle.jit.to_static(moe.forward, full_graph=True)
    with pytest.raises(RuntimeError, match="dygraph mode only"), record_routing(moe):
        traced(x)
    traced(x[0])
    with pytest.raises(RuntimeError, match="nothing was recorded"), record_routing(moe):
        traced(x[0])
    with pytest.raises(ValueError, match="0 were"), replay_routing(moe, {"router": [IDS[0]]}):
        traced(x[0])


@pytest.mark.skipif(
    not IS_PADDLE_3 and sys.version_info >= (3, 12), reason="it then traces the full graph"
)
def test_default_to_static_follows():
    moe, x = new_layer("float32"), to_tensor(X, "float32")
    traced, choices = paddle.jit.to_static(moe.forward), {"router": [IDS, any_ids(1, [3, 7])]}
    free = to_float64(traced(x))
    with replay_routing(moe, choices):
        expected = [to_float64(moe(x)) for _ in range(2)]
    with may_fall_back():
        for _ in range(2):
            with replay_routing(moe, choices):
                for y in expected:
                    assert_close(traced(x), y, 1e-6)
            with record_routing(moe) as recorded:
                assert_close(traced(x), free, 1e-6)
            assert_array_equal(recorded["router"], [moe.router(x).ids.numpy()])
    assert_close(traced(x), free, 1e-6)
