"""The router's logits, on request."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, static_program, to_float64, to_tensor
from support.routers import (
    EXPERTS,
    MASK,
    OPTIONS,
    TOP_K,
    WIDTH,
    expected_of,
    inner,
    may_fall_back,
    new_router,
    normal,
    randomised,
    recomputed,
)

from paddle_moe import MoE, Router, RouterOptions, Routing, RoutingMonitor

X, SCORE_GRADS, LOGIT_GRADS = (normal(n, [3, 7, n]) for n in (WIDTH, TOP_K, EXPERTS))


def check(router, call, dtype="float64", tolerance=1e-12):
    x = to_tensor(np.where(MASK[..., None], X, np.nan), dtype, trainable=True)
    scores, logits = call(x, to_tensor(MASK), router)
    (inner(scores, SCORE_GRADS) + inner(logits, LOGIT_GRADS)).backward()
    expected = expected_of(router, X, SCORE_GRADS, MASK, LOGIT_GRADS)
    results = {"scores": scores, "logits": logits, "x": x.grad}
    for name, actual in (results | {n: p.grad for n, p in router.named_parameters()}).items():
        assert_close(actual, expected[name], tolerance, name)


def scores_and_logits(x, mask, router):
    routing = router(x, mask=mask)
    _, scores, _ = routing
    return scores, routing.logits


@pytest.mark.parametrize("name", ["softmax after", "groups"])
def test_values_and_gradients(backend, name):
    router = new_router(backend.dtype, return_logits=True, **OPTIONS[name])
    check(router, scores_and_logits, backend.dtype, backend.tolerance)


@pytest.mark.parametrize("full_graph", [False, True])
def test_traced(full_graph):
    router = new_router("float32", return_logits=True, **OPTIONS["softmax after"])
    call = paddle.jit.to_static(scores_and_logits, full_graph=full_graph)
    with may_fall_back():
        check(router, call, "float32", 1e-5)


def test_tracing_routers_of_several_sizes():
    """Paddle then takes even the number of experts for unknown."""
    call = paddle.jit.to_static(scores_and_logits, full_graph=False)
    for num_experts in (4, 6, 8):
        router = Router(WIDTH, num_experts, TOP_K, options=RouterOptions(return_logits=True))
        with may_fall_back():
            _, logits = call(to_tensor(X, "float32"), None, router)
        assert_close(logits, X @ to_float64(router.weight), 1e-6)


def test_in_a_static_program():
    with static_program("cpu") as run:
        router = Router(WIDTH, EXPERTS, TOP_K, options=RouterOptions(return_logits=True))
        routing = router(paddle.static.data("x", [-1, -1, WIDTH]))
        logits, weight = run({"x": X.astype("float32")}, [routing.logits, router.weight])
    assert_close(logits, X @ weight, 1e-6)


@pytest.mark.parametrize("how", ["reentrant", "hooks"])
def test_returned_from_a_recomputed_function(how):
    router = new_router(return_logits=True, **OPTIONS["softmax after"])
    check(router, lambda x, *rest: recomputed(how, lambda x: scores_and_logits(x, *rest), x))


def test_those_of_a_pass_that_records_nothing_refuse_a_gradient():
    moe, seen = MoE(WIDTH, 4, EXPERTS, 2, router=RouterOptions(return_logits=True)), []
    moe.router.register_forward_post_hook(lambda _, __, routing: seen.append(routing.logits))
    recomputed("reentrant", moe, to_tensor(X, "float32", trainable=True))
    with pytest.raises((RuntimeError, OSError), match="use_reentrant=False"):
        seen[0].sum().backward()


@pytest.mark.parametrize("part", ["router", "experts"])
def test_a_hook_may_go_before_its_call_is_repeated(part):
    moe, gradients = MoE(WIDTH, 4, EXPERTS, 2, router=RouterOptions(return_logits=True)), []
    for how in ("hooks", "reentrant", ""):
        x = to_tensor(X, "float32", trainable=True)
        hook = getattr(moe, part).register_forward_post_hook(lambda *_: None)
        y = recomputed(how, lambda x: moe(moe(x)), x)
        hook.remove()
        recomputed(how, moe, y).square().sum().backward()
        gradients.append(to_float64(x.grad))
    for gradient in gradients[:2]:
        assert_close(gradient, gradients[2], 1e-6)


def test_asking_changes_nothing_else_and_the_jitter_is_shared():
    results = []
    for asks in (False, True):
        router = new_router(return_logits=asks, jitter=0.5, capacity_factor=1.0, scoring="logits")
        monitor = RoutingMonitor(router)
        paddle.seed(1)
        results.append((routing := router(to_tensor(X)), monitor.read(), paddle.rand([]).item()))
        assert isinstance(routing, Routing)
    (plain, *before), (routing, *after) = results
    assert plain.logits is None
    assert before == after
    for ours, theirs in zip(routing, plain, strict=True):
        assert_array_equal(ours.numpy(), theirs.numpy())
    assert_array_equal(-np.sort(-routing.logits.numpy())[..., :TOP_K], routing.scores.numpy())
    assert routing._replace(scores=None).logits is routing.logits


@pytest.mark.parametrize("shape", [[], [0], [2, 0], [2, 1, 1, 3]])
def test_any_shape(shape):
    router = randomised(Router(WIDTH, EXPERTS, 1, options=RouterOptions(return_logits=True)))
    x = normal(0, [*shape, WIDTH])
    logits = router(to_tensor(x, "float32")).logits
    assert_close(logits, x @ to_float64(router.weight), 1e-6)
