"""The layer in dygraph, against the float64 reference."""

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import Backend, Case, assert_close, to_float64, to_tensor

import reference
from paddle_moe import MoE, set_aux_loss_scale
from paddle_moe.ops.operator import Operator

ACTIVATIONS = ["swiglu", "geglu", "gelu", "relu", "silu", "geglu_tanh", "gelu_tanh", "relu2"]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_output_and_gradients(backend, activation, bias):
    case = Case(backend, 300, (136, 72, 8, 2), activation=activation, bias=bias)
    if activation == "relu" and bias:
        # Rounding must not decide the side of the kink: eighths times halves add up exactly.
        for tensor, scale in ((case.x, 0.5), (case.parameters["up_weight"], 0.125)):
            steps = case.rng.integers(-1, 2, tensor.shape)
            tensor.copy_(to_tensor(scale * steps, backend.dtype), True)
    case.check(case.step())


@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [
        pytest.param(0, (32, 48, 8, 2), id="no tokens"),
        pytest.param((3, 0), (32, 48, 8, 2), id="no tokens in a batch"),
        pytest.param(1, (32, 48, 8, 4), id="one token"),
        pytest.param((), (32, 48, 8, 4), id="a bare vector"),
        pytest.param((2, 3, 7), (32, 48, 8, 2), id="batch dimensions"),
        pytest.param(40, (32, 48, 8, 1), id="k = 1"),
        pytest.param(40, (32, 48, 8, 8), id="k = E"),
        pytest.param(40, (33, 17, 5, 2), id="odd widths"),
        pytest.param(40, (1, 1, 2, 1), id="width one"),
        pytest.param(200, (16, 8, 1100, 40), id="many experts"),
        pytest.param(1500, (520, 392, 4, 2), id="many tiles"),
        pytest.param(2100, (1280, 256, 16, 4), id="several waves of tiles"),
        pytest.param(1100, (264, 328, 16, 2), id="groups of about one tile"),
        pytest.param(9000, (64, 264, 2, 2), id="long groups"),
    ],
)
def test_shapes(backend, tokens, sizes):
    case = Case(backend, tokens, sizes, bias=True)
    case.check(case.step())


@given(
    tokens=st.integers(20, 400),
    widths=st.tuples(st.integers(8, 300), st.integers(8, 300)),
    multiple=st.sampled_from([1, 8]),
    num_experts=st.integers(1, 12),
    top_k=st.integers(1, 5),
    activation=st.sampled_from(["swiglu", "silu"]),
    bias=st.booleans(),
)
def test_experts_with_the_callers_routing(
    backend, tokens, widths, multiple, num_experts, top_k, activation, bias
):
    sizes = (*(width // multiple * multiple for width in widths), num_experts, 1)
    case = Case(backend, tokens, sizes, activation=activation, bias=bias)
    ids = case.rng.integers(-1, num_experts + 1, (tokens, top_k))  # Repeats, and both ways out.
    check_experts(case, ids)


def check_experts(case, ids):
    scores = case.random(ids.shape)
    scores.stop_gradient = False
    y = case.moe.experts(case.x, to_tensor(ids), scores)
    case.backward(y)
    expected = reference.experts(
        to_float64(case.x),
        ids,
        to_float64(scores),
        case.weights(),
        to_float64(case.y_grad),
        case.moe.experts.activation,
    )
    results = case.results(y) | {"scores": scores.grad}
    assert results.pop("router") is None
    case.check(results, expected)
    return results


def test_every_token_to_one_expert_leaves_the_others_zero_gradients(backend):
    case = Case(backend, 700, bias=True)
    results = check_experts(case, np.full((700, 2), 3, "int32"))
    for name in ("up_weight", "down_weight", "up_bias", "down_bias"):
        assert not np.delete(to_float64(results[name]), 3, axis=0).any()


def test_every_slot_unused(backend):
    results = check_experts(Case(backend, bias=True), np.full((50, 2), -1))
    assert not any(to_float64(value).any() for value in results.values())


def test_an_unused_slots_score_is_never_read(backend):
    case = Case(backend, 1)
    y = case.moe.experts(case.x, to_tensor([[2, -1]]), to_tensor([[0.5, np.nan]], "float32"))
    alone = case.moe.experts(case.x, to_tensor([[2]]), to_tensor([[0.5]], "float32"))
    assert_array_equal(to_float64(y), to_float64(alone))


def test_non_contiguous_input_and_gradient(backend):
    case = Case(backend)
    x, y_grad = (to_tensor(to_float64(t).T.copy(), backend.dtype) for t in (case.x, case.y_grad))
    x.stop_gradient = False
    y = case.moe(x.transpose([1, 0]))
    paddle.autograd.backward([y], [y_grad.transpose([1, 0])])
    case.check(case.results(y) | {"x": to_float64(x.grad).T})


def test_a_strided_input_under_no_grad_stays_a_view(backend):
    case = Case(backend)
    base = to_tensor(to_float64(case.x).T.copy(), backend.dtype)
    view = base.transpose([1, 0])
    address = view.data_ptr()
    with paddle.no_grad():
        y = case.moe(view)
    assert y.stop_gradient
    assert view.data_ptr() == address
    assert_array_equal(to_float64(y), to_float64(case.moe(case.x)))


def test_input_that_starts_inside_another_tensor(backend):
    case = Case(backend)
    padded = to_tensor(np.append(0, to_float64(case.x)), backend.dtype)
    case.check({"y": case.moe(padded[1:].reshape(case.x.shape))})


@pytest.mark.parametrize(
    "frozen",
    [
        ["x"],
        ["router"],
        ["x", "router"],
        ["up_weight", "down_bias"],
        ["router", "up_weight", "down_weight", "up_bias", "down_bias"],
    ],
    ids="+".join,
)
def test_frozen_tensors_get_no_gradient(backend, frozen):
    case = Case(backend, bias=True)
    tensors = [{"x": case.x, **case.parameters}[name] for name in frozen]
    for tensor in tensors:
        tensor.stop_gradient = True
    case.check(case.step())
    assert all(tensor.grad is None for tensor in tensors)


def test_a_frozen_weights_gradient_is_never_allocated():
    """Paddle would drop it anyway, so this looks at what the gradient operator itself returns."""
    case = Case(Backend("cpu", "float32"))
    up, down = case.parameters["up_weight"], case.parameters["down_weight"]
    ids, scores, _ = case.moe.router(case.x)
    experts, operands = Operator("experts"), {"X": case.x, "Scores": scores, "Up": up, "Down": down}
    up.stop_gradient = True
    wanted = experts.wanted_grads(operands, ())
    up.stop_gradient = False
    settings = {"activation": "swiglu", "keep_pre_activation": True, "portable": False}
    case.backward(experts(**operands, Ids=ids, **settings, wanted_grads=wanted)["Y"])
    assert up.grad is None or 0 in up.grad.shape
    case.check({"down_weight": down.grad})


def test_backward_in_evaluation_mode(backend):
    case = Case(backend, bias=True)
    case.moe.eval()
    case.check(case.step())


def test_no_grad(backend):
    case = Case(backend)
    with paddle.no_grad():
        y = case.moe(case.x)
    assert y.stop_gradient
    case.check({"y": y})


def test_gradients_accumulate(plain_backend):
    case = Case(plain_backend)
    for _ in range(2):
        case.backward(case.moe(case.x))
    expected = case.expected()["up_weight"]
    assert_close(case.parameters["up_weight"].grad, 2 * expected, plain_backend.tolerance)


def test_backward_twice_through_a_retained_graph(plain_backend):
    case = Case(plain_backend, bias=True)
    y = case.moe(case.x)
    for retain in (True, False):
        paddle.autograd.backward([y], [case.y_grad], retain_graph=retain)
    twice = {name: 2 * value for name, value in case.expected().items()}
    case.check({name: grad for name, grad in case.results(y).items() if name != "y"}, twice)


@pytest.mark.parametrize("how", ["pre_hook", "post_hook", "forward"])
@pytest.mark.parametrize("part", ["router", "experts"])
def test_a_part_that_is_watched_gets_called(backend, part, how):
    """Otherwise one operator does the work of both."""
    case, calls = Case(backend, bias=True, options={"balance_loss": 8.0}), []
    set_aux_loss_scale(case.moe, 2.0)
    layer = getattr(case.moe, part)
    if how == "forward":
        forward = layer.forward
        layer.forward = lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    else:
        getattr(layer, f"register_forward_{how}")(lambda *_: calls.append(1))
    case.check(case.step(), case.expected(aux_grad=2.0))
    assert calls == [1]


def test_results_repeat_bit_for_bit(backend):
    case = Case(backend, 3000, (256, 136, 16, 4), bias=True)
    first, *others = ({k: to_float64(v) for k, v in case.step().items()} for _ in range(3))
    for other in others:
        for name, value in first.items():
            assert_array_equal(other[name], value, name)


@pytest.mark.parametrize("activation", ["swiglu", "relu"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_poisoned_token_reaches_its_own_output_only(backend, activation, poison):
    case = Case(backend, 50, (32, 48, 8, 2), activation=activation)
    clean = case.expected()["y"]
    x = to_float64(case.x)
    x[7, 3] = poison
    case.x = to_tensor(x, backend.dtype, trainable=True)
    ids = case.moe.router(case.x).ids.numpy()
    assert len(set(ids[7]) & set(range(8))) == 2
    results = case.step()
    y = to_float64(results["y"])
    assert not np.isfinite(y[7]).any()
    assert not np.isfinite(to_float64(results["up_weight"])).all()
    assert_close(np.delete(y, 7, 0), np.delete(clean, 7, 0), backend.tolerance)
    # An expert that never saw the token keeps a clean gradient.
    assert np.isfinite(np.delete(to_float64(results["up_weight"]), ids[7], 0)).all()


@pytest.mark.parametrize("d_model", [32, 33])
def test_gemm_path(backend, d_model):
    case = Case(backend, sizes=(d_model, 48, 6, 2))
    expected = "blas"
    if backend.device == "gpu":
        suits = backend.dtype != "float32" and backend.gemm == "auto" and d_model == 32
        hopper = paddle.device.cuda.get_device_capability() == (9, 0)
        expected = "wgmma" if suits and hopper else "portable"
    assert case.moe.gemm_path(case.x) == expected


def test_experts_start_as_linear_layers_do_and_differ():
    weight = MoE(64, 96, 4, 2, "gelu").experts.up_weight.numpy()
    assert weight.std() == pytest.approx(paddle.nn.Linear(64, 96).weight.numpy().std(), rel=0.05)
    assert not np.array_equal(weight[0], weight[1])


def test_state_dict_holds_exactly_the_parameters():
    shapes = {name: value.shape for name, value in MoE(4, 3, 5, 2, bias=True).state_dict().items()}
    assert shapes == {
        "router.weight": [4, 5],
        "experts.up_weight": [5, 4, 6],
        "experts.down_weight": [5, 3, 4],
        "experts.up_bias": [5, 6],
        "experts.down_bias": [5, 4],
    }
