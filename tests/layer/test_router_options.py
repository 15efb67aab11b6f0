"""Every way of routing, against a reference whose gradients come from complex steps."""

import functools
import gc
import weakref

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle.distributed.fleet.utils import recompute
from support import Backend, Case, assert_close, static_program, to_float64, to_tensor

import reference
from paddle_moe import (
    MoE,
    Router,
    RouterOptions,
    SharedExpertOptions,
    set_aux_loss_scale,
    update_selection_bias,
)
from paddle_moe._paddle.modes import IS_PADDLE_3

LOSSES = {"balance_loss": 4.0, "z_loss": 0.25}
GROUPS = {"num_groups": 4, "top_groups": 2}
OPTIONS = {
    "softmax after": {"scale": 2.5, "bias": True},
    "softmax before": {"renormalize": False, "scale": 0.5, **LOSSES},
    "softmax, selection bias": {"selection_bias": True, **LOSSES},
    "softmax, groups": {"renormalize": False, **GROUPS},
    "sigmoid": {"scoring": "sigmoid", "renormalize": False, "bias": True, **LOSSES},
    "deepseek": {"scoring": "sigmoid", "scale": 2.5, "selection_bias": True, **GROUPS},
    "by sequence": {"scoring": "sigmoid", "balance_over": "sequence", "balance_loss": 4.0},
    "z only": {"z_loss": 0.5},
    "logits": {"scoring": "logits", "scale": 2.0, "bias": True, **LOSSES},
}


class RouterCase:
    def __init__(self, backend, options, shape=(3, 17), num_experts=16, top_k=3):
        self.backend, self.rng = backend, np.random.default_rng(1)
        paddle.set_default_dtype(backend.dtype)
        self.router = Router(
            24, num_experts, top_k, options=RouterOptions(**options), gemm=backend.gemm
        )
        paddle.set_default_dtype("float32")
        for parameter in self.router.parameters():
            parameter.copy_(self.random(parameter.shape, 0.25), True)
        if self.router.selection_bias is not None:
            self.router.selection_bias.set_value(
                self.rng.normal(0, 0.1, num_experts).astype("float32")
            )
        set_aux_loss_scale(self.router, 1.0)
        self.x = self.random([*shape, 24])
        self.x.stop_gradient = False

    def random(self, shape, scale=1.0):
        return to_tensor(self.rng.normal(0, scale, shape), self.backend.dtype)

    def check(self, mask=None, call=None):
        router, tolerance = self.router, self.backend.tolerance
        ids, scores, aux_loss = (call or router)(
            self.x, mask=mask if mask is None else to_tensor(mask)
        )
        score_grads = self.rng.standard_normal(scores.shape).astype("float32")
        paddle.autograd.backward([scores], [to_tensor(score_grads).astype(scores.dtype)])

        x, weight = to_float64(self.x), to_float64(router.weight)
        logits = x @ weight + (0 if router.bias is None else to_float64(router.bias))
        bias = 0 if router.selection_bias is None else to_float64(router.selection_bias)
        expected_ids, outputs = reference.routing(logits, router.top_k, router.options, bias, mask)
        assert_array_equal(ids.numpy(), expected_ids)
        assert_close(scores, outputs(logits)[0], min(tolerance, 1e-5), "scores")
        assert_close(aux_loss, outputs(logits)[1].sum(), min(tolerance, 1e-5), "loss")
        grads = reference.logit_gradients(outputs, logits, score_grads, 1)
        assert_close(self.x.grad, grads @ weight.T, tolerance, "x")
        assert_close(router.weight.grad, np.einsum("std,ste->de", x, grads), tolerance, "weight")
        if router.bias is not None:
            assert_close(router.bias.grad, grads.sum((0, 1)), tolerance, "bias")


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_choices_losses_and_gradients(backend, options, masked):
    mask = np.arange(17) < np.array([[17], [0], [5]]) if masked else None
    RouterCase(backend, options).check(mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_kernels_for_a_few_tokens(gpu, options, dtype):
    mask = np.arange(4) < np.array([[4], [1]])
    RouterCase(Backend("gpu", dtype), options, (2, 4), 200, 5).check(mask)


@pytest.mark.parametrize(
    ("shape", "num_experts", "top_k", "groups"),
    [((2, 700), 256, 8, (8, 4)), ((3, 2), 4100, 40, (41, 3)), ((1, 9), 64, 5, (64, 7))],
)
def test_sizes_that_span_warps_blocks_and_windows(plain_backend, shape, num_experts, top_k, groups):
    options = OPTIONS["by sequence"] | dict(zip(GROUPS, groups, strict=True))
    RouterCase(plain_backend, options, shape, num_experts, top_k).check()


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(plain_backend, full_graph):
    case = RouterCase(plain_backend, OPTIONS["deepseek"] | LOSSES | {"bias": True})
    mask = np.arange(17) < np.array([[9], [17], [1]])
    case.check(mask, paddle.jit.to_static(case.router, full_graph=full_graph))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_layer_as_one_operator_matches_its_two_parts(plain_backend, options, bias):
    """Each option changes what that operator keeps, and so where the rest of it lies."""
    case = Case(plain_backend, (3, 17), (24, 40, 16, 3), options | {"jitter": 0.1}, bias=bias)
    if case.moe.router.bias is not None:
        case.parameters["router bias"] = case.moe.router.bias
    mask = to_tensor(case.rng.random((3, 17)) < 0.8)

    def step():
        paddle.seed(1)
        results = case.step(lambda x: case.moe(x, mask=mask))
        return {name: to_float64(value) for name, value in results.items()}

    together = step()
    case.moe.router.register_forward_pre_hook(lambda *_: None)
    case.check(together, step())


def test_padding_changes_nothing_for_the_real_tokens(plain_backend):
    options = LOSSES | {"capacity_factor": 1.0, "selection_bias": True, "bias_update_rate": 0.1}
    case = Case(plain_backend, 16, (32, 48, 4, 2), options, shared=SharedExpertOptions(8))
    tally, real = case.moe.router._fixed["_training_tally"], np.arange(16) % 4 == 3
    y, loss = case.moe(to_tensor(case.x.numpy()[real]), True)
    load = tally.numpy()[:4]
    padded_y, padded_loss = case.moe(case.x, True, to_tensor(real, "int64"))
    assert_close(padded_y.numpy()[real], to_float64(y), 1e-6)
    assert not padded_y.numpy()[~real].any()
    assert_close(padded_loss, to_float64(loss), 1e-6)
    assert_array_equal(tally.numpy()[:4], 2 * load)

    y, loss = case.moe(case.x, True, to_tensor(np.zeros(16, bool)))
    (y.sum() + loss).backward()
    assert loss.item() == 0
    assert not case.moe.router.weight.grad.numpy().any()


def preferring(experts, num_experts=4, **options):
    """A top-1 layer, and tokens that prefer the given experts."""
    moe = MoE(num_experts, 8, num_experts, 1, router=RouterOptions(**options))
    moe.router.weight.set_value(np.eye(num_experts, dtype="float32"))
    return moe, to_tensor(np.eye(num_experts)[experts], "float32")


@pytest.mark.parametrize(
    ("factor", "tokens", "kept"),
    [(1.0, 8, 2), (0, 8, 0), (None, 8, 8), (1.1, 40, 11), (1e30, 8, 8)],
)
def test_capacity(device, factor, tokens, kept):
    moe, x = preferring([0] * tokens, capacity_factor=factor)
    assert moe(x).numpy().any(-1).tolist() == [True] * kept + [False] * (tokens - kept)


def test_capacity_and_a_selection_bias_in_a_static_program(device):
    with static_program(device) as run:
        router = Router(4, 4, 1, options=RouterOptions(capacity_factor=1.0, selection_bias=True))
        ids = router(paddle.static.data("x", [None, 4])).ids
        (ids,) = run({"x": np.ones((8, 4), "float32")}, [ids])
    assert (ids.flatten() >= 0).tolist() == [True] * 2 + [False] * 6


def test_the_bias_moves_towards_an_even_load_in_float32(device):
    moe, x = preferring([0, 0, 0, 0, 1, 1, 2, 0], selection_bias=True, bias_update_rate=0.001)
    moe.router.selection_bias.set_value(np.ones(4, "float32"))
    moe(x)
    moe.eval()
    moe(x[-2:-1].tile([50, 1]))  # Evaluation does not count.
    moe.to(dtype="float16")
    for _ in range(2):  # The second finds no load.
        update_selection_bias(moe)
        assert moe.router.selection_bias.tolist() == np.float32([0.999, 1, 1.001, 1.001]).tolist()


def test_the_bias_alone_evens_out_a_skewed_router():
    router = Router(8, 8, 2, options=RouterOptions(selection_bias=True, bias_update_rate=0.002))
    x = paddle.randn([2000, 8]) * 0.5 + paddle.linspace(0, 1, 8)
    loads = []
    for _ in range(400):
        loads.append(np.bincount(router(x).ids.numpy().flat, minlength=8) / 500)
        update_selection_bias(router)
    assert loads[0].max() > 2
    assert loads[-1].max() < 1.2


def test_jitter_multiplies_the_input_in_training_only(plain_backend):
    router = Router(1, 1, 1, options=RouterOptions(scoring="logits", jitter=0.25))
    router.weight.set_value(np.ones((1, 1), "float32"))
    x = to_tensor(np.full((20000, 1), 2), "float32", trainable=True)
    scores = router(x).scores
    paddle.autograd.backward([scores], [paddle.ones_like(scores)])
    noise = to_float64(scores) / 2
    assert np.abs(np.sort(noise.flat) - np.linspace(0.75, 1.25, 20000)).max() < 0.01
    assert_close(x.grad, noise, 1e-6)
    assert_close(router.weight.grad, 2 * noise.sum(keepdims=True), 1e-5)
    assert (router(x).scores != scores).numpy().mean() > 0.99
    router.eval()
    assert (router(x).scores.numpy() == 2).all()


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_neither_counts_twice_nor_redraws_noise(plain_backend, reentrant):
    keeps_noise = IS_PADDLE_3 or plain_backend.device == "gpu"  # 2.6 cannot on a CPU.
    options = {"selection_bias": True, "bias_update_rate": 0.1, "jitter": 0.5 * keeps_noise}
    outcomes = []
    for recomputes in (False, True):
        case = Case(plain_backend, 8, (32, 48, 4, 2), options | LOSSES)
        paddle.seed(1)
        how = {"use_reentrant": reentrant, "preserve_rng_state": keeps_noise}
        results = case.step(functools.partial(recompute, case.moe, **how) if recomputes else None)
        outcomes.append({name: to_float64(value) for name, value in results.items()})
        assert case.moe.router._fixed["_training_tally"].tolist()[4] == 8
        assert case.moe.router._fixed["_training_tally"].numpy()[:4].sum() == 16
    for name, values in outcomes[0].items():
        assert_array_equal(outcomes[1][name], values, name)


def test_a_loss_that_nobody_reads_is_not_kept():
    case, seen = Case(Backend("cpu", "float32"), options=LOSSES), []
    case.moe.router.register_forward_post_hook(
        lambda _, __, routing: seen.append(weakref.ref(routing.aux_loss))
    )
    case.moe(case.x)
    gc.collect()
    assert seen[0]() is None


@pytest.mark.parametrize("gate", [False, True])
def test_a_shared_expert(backend, gate):
    case = Case(backend, bias=True, shared=SharedExpertOptions(40, gate))
    shared = dict(case.moe.shared.expert.named_parameters())
    for parameter in case.moe.shared.parameters():
        parameter.copy_(case.random(parameter.shape, 0.2), True)
    x, y_grad = case.rows(case.x), case.rows(case.y_grad)
    gate_weight = to_float64(case.moe.shared.gate.weight) if gate else None
    scores = 1 / (1 + np.exp(-x @ gate_weight)) if gate else np.ones((len(x), 1))
    weights = {name: to_float64(parameter) for name, parameter in shared.items()}
    own = reference.experts(x, np.zeros((len(x), 1)), scores, weights, y_grad, "swiglu")
    logit_grads = own["scores"] * scores * (1 - scores)
    expected = case.expected()
    expected["y"] += own["y"]
    expected["x"] += own["x"] + (logit_grads @ gate_weight.T if gate else 0)

    case.check(case.step(), expected)
    for name, parameter in shared.items():
        assert_close(parameter.grad, own[name], backend.tolerance, name)
    if gate:
        assert_close(case.moe.shared.gate.weight.grad, x.T @ logit_grads, backend.tolerance)


def test_clamped_swiglu_on_both_sides_of_its_limits(backend):
    case = Case(backend, activation="clamped_swiglu", bias=True)
    # Far from the limits, since rounding across one would switch a gradient off.
    offsets = case.rng.choice([-20.0, 0, 0, 20], case.parameters["up_bias"].shape)
    case.parameters["up_bias"].copy_(to_tensor(offsets, backend.dtype), True)
    case.check(case.step())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": "tanh"}, "scoring must be one of"),
        ({"scoring": "logits", "renormalize": True}, "renormalize cannot be True"),
        ({"scale": 0}, "scale must be positive"),
        ({"jitter": 1}, "jitter must be less than 1"),
        ({"z_loss": -1}, "z_loss must be finite and not negative"),
        ({"capacity_factor": float("nan")}, "capacity_factor must be finite"),
        ({"num_groups": 2}, "top_groups must be given"),
        ({"num_groups": 2, "top_groups": 0}, "top_groups must be between 1 and 2"),
        ({"num_groups": 3, "top_groups": 1}, "num_groups must divide num_experts = 8"),
        ({"num_groups": 4, "top_groups": 1}, "top_k must be at most the 2 experts"),
        ({"bias_update_rate": 0.1}, "needs selection_bias"),
        ({"balance_over": "token"}, "balance_over must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Router(8, 8, 3, options=RouterOptions(**options))


def test_a_mask_must_fit_the_tokens():
    with pytest.raises(ValueError, match=r"mask must have shape \[2, 3\], got \[6\]"):
        MoE(8, 8, 4, 2)(paddle.ones([2, 3, 8]), mask=paddle.ones([6]))
