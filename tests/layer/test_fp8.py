"""`precision="fp8"`, against a float64 reference that rounds in the same way."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import Backend, Case, assert_close, parameters_of, to_float64, to_tensor
from support.fp8 import (
    SMALL,
    as_arrays,
    assert_same,
    check,
    expected_in_fp8,
    fp8_backends,
    fp8_case,
)

import reference
from paddle_moe import Experts, MoE, add_lora, keep_fp8_weights
from paddle_moe._paddle import arrays


@pytest.fixture
def backends(device):
    return fp8_backends(device)


@pytest.fixture
def case(backends):
    return fp8_case(backends[0], 60, SMALL)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ["swiglu", "gelu", "geglu_tanh", "relu2"])
def test_output_and_gradients(backends, activation, bias):
    for backend in backends:
        case = fp8_case(backend, 200, (256, 384, 4, 2), activation=activation, bias=bias)
        results = case.step()
        check(case, results)
        with pytest.raises(AssertionError):  # The tolerance tells FP8 from its absence.
            assert_close(results["y"], case.expected()["y"], 4e-2)


@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [
        pytest.param(0, SMALL, id="no tokens"),
        pytest.param((2, 3, 7), SMALL, id="batch dimensions"),
        pytest.param(30, (128, 128, 70, 2), id="many empty experts"),
        pytest.param(300, (640, 128, 4, 2), id="five steps"),
        pytest.param(600, (128, 640, 8, 2), id="groups of about one tile"),
        pytest.param(3500, (128, 128, 2, 2), id="long groups"),
    ],
)
def test_shapes(backends, tokens, sizes):
    case = fp8_case(backends[0], tokens, sizes, bias=True)
    check(case, case.step())


@pytest.mark.parametrize("activation", ["swiglu", "silu"])
def test_several_waves_of_tiles_repeat_bit_for_bit(gpu, activation):
    case = fp8_case(Backend("gpu", "bfloat16"), 2100, (1152, 896, 12, 4), activation=activation)
    results = case.step()
    check(case, results)
    first = as_arrays(results)
    for _ in range(3):
        assert_same(case.step(), first)


def test_every_bfloat16_is_rounded_as_defined(device):
    """Experts that are the identity show both casts, bit for bit."""
    octaves = 2.0 ** np.arange(-12, 9)[:, None] * np.linspace(1, 2, 128, endpoint=False)
    values = np.resize([octaves, -octaves], (43, 127))
    blocks = [np.c_[values.clip(-top, top), np.full(43, top)] for top in (256, 448, 450, 510)]
    x = np.concatenate([np.concatenate(blocks) * 2.0**power for power in (-80, 0, 70)])

    paddle.set_default_dtype("bfloat16")
    with paddle.LazyGuard():
        experts = Experts(128, 256, 1, "relu", precision="fp8")
    both_signs = np.hstack([np.eye(128), -np.eye(128)])[None]
    arrays.write(experts.up_weight, both_signs)
    arrays.write(experts.down_weight, both_signs.swapaxes(1, 2))
    choices = np.zeros((len(x), 1), "int64"), np.ones((len(x), 1), "float32")
    y = experts(to_tensor(x, "bfloat16"), *map(to_tensor, choices))
    rounded = reference.fp8(x)
    halves = reference.fp8(np.hstack([rounded, -rounded]).clip(0))
    assert_array_equal(to_float64(y), halves[:, :128] - halves[:, 128:])


def test_the_references_values_are_e4m3s():
    normal = [(8 + fraction) * 2.0**power for power in range(-9, 6) for fraction in range(8)]
    values = np.array([step * 2.0**-9 for step in range(8)] + normal[:-1] + [-448])[None]
    assert_array_equal(reference.fp8(values * 2.0**-20), values * 2.0**-20)
    between = np.append((values[0, :-2] + values[0, 1:-1]) / 2, [448, 448])[None]
    assert_array_equal(reference.fp8(between)[0, :-2], values[0, np.arange(1, 127) // 2 * 2])


def test_backward_without_the_pre_activation(case):
    trained = as_arrays(case.step())
    case.moe.eval()
    assert_same(case.step(), trained)


def test_main_grad_gets_the_sum(case):
    weights = {name: case.parameters[name] for name in ("up_weight", "down_weight")}
    for weight in weights.values():
        weight.main_grad = None
    with keep_fp8_weights(case.moe):
        for _ in range(2):
            case.backward(case.moe(case.x))
    expected, tolerance = expected_in_fp8(case)
    for name, weight in weights.items():
        assert_close(weight.main_grad, 2 * expected[name], tolerance, name)


def test_auto_cast_gives_float32_weights_the_same_bits(gpu):
    case = fp8_case(fp8_backends("gpu")[0], 60, SMALL)
    expected = as_arrays(case.step())
    wide = MoE(*SMALL, precision="fp8")
    for name, parameter in parameters_of(wide).items():
        arrays.write(parameter, to_float64(case.parameters[name]))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        y = wide(case.x)
    case.backward(y)
    assert_same({"y": y, "up_weight": wide.experts.up_weight.grad}, expected)


def test_balance_loss_with_the_router_apart(backends):
    case = fp8_case(backends[0], 60, SMALL, options={"balance_loss": 8.0})
    case.moe.router.register_forward_pre_hook(lambda *_: None)
    check(case, case.step(), aux_grad=1.0)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["x", "y_grad", "up_weight", "down_weight"])
def test_nan_and_infinity_are_passed_on_and_stay_with_their_tokens(case, name, poison):
    ids = np.arange(60)[:, None] % 4
    choices = to_tensor(ids), to_tensor(np.ones((60, 1), "float32"))
    tensor = case.parameters[name] if "weight" in name else getattr(case, name)
    values = to_float64(tensor)
    values[1].flat[5] = poison
    arrays.write(tensor, values)
    y = case.moe.experts(case.x, *choices)
    case.backward(y)

    spoilt = ids[:, 0] == 1 if "weight" in name else np.arange(60) == 1
    assert_array_equal(~np.isfinite(to_float64(case.x.grad)).all(1), spoilt)
    assert_array_equal(~np.isfinite(to_float64(y)).all(1), spoilt & (name != "y_grad"))
    assert not np.isfinite(to_float64(case.parameters["up_weight"].grad)[1]).all()


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (SMALL, {"precision": "int8"}, "precision.* must be one of 'fp8', got 'int8'"),
        ((136, 128, 4, 2), {}, "needs d_model to be a multiple of 128, got 136"),
        ((128, 64, 4, 2), {}, "needs d_hidden to be a multiple of 128, got 64"),
        (SMALL, {"gemm": "portable"}, "gemm='portable'"),
        (SMALL, {"experts": lambda _: paddle.nn.Identity()}, "needs the fused experts"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        MoE(*sizes, **{"precision": "fp8"} | options)


def test_other_types_are_refused(device):
    for dtype in ["float16", "float32"] if device == "gpu" else ["float16"]:
        case = Case(Backend(device, dtype), 5, SMALL, precision="fp8")
        with pytest.raises(ValueError, match=f"precision='fp8' needs x in bfloat16.*got {dtype}"):
            case.moe(case.x)


def test_lora_and_programs_are_refused():
    moe = MoE(*SMALL, precision="fp8")
    with pytest.raises(ValueError, match="has precision='fp8', which takes no adapters"):
        add_lora(moe)
    with pytest.raises(NotImplementedError, match="precision='fp8' works only in dygraph"):
        paddle.jit.to_static(moe, full_graph=True)(paddle.ones([2, 128]))
