"""Wide FP8 experts have their weights' gradients in FP8 too. Here narrow ones do as well."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, captured_step, to_float64, to_tensor
from support.fp8 import (
    SMALL,
    as_arrays,
    assert_same,
    check,
    expected_in_fp8,
    fp8_backends,
    fp8_case,
)

from paddle_moe._paddle import arrays
from paddle_moe.ops import fp8

WEIGHTS = ("up_weight", "down_weight")


@pytest.fixture
def new_case(device, monkeypatch):
    monkeypatch.setattr(fp8, "GRADIENT_WIDTH", 0)

    def make(tokens, sizes, backend=0, **kwargs):
        case = fp8_case(fp8_backends(device)[backend], tokens, sizes, **kwargs)
        for tensor in (case.x, case.y_grad) if tokens else ():  # Neighbours differ in scale.
            arrays.write(tensor, to_float64(tensor) * 2.0 ** case.rng.integers(-2, 1, sizes[0]))
        return case

    return make


def step_by_hand(case, ids):
    case.backward(
        case.moe.experts(case.x, to_tensor(ids), to_tensor(np.ones(ids.shape, "float32")))
    )
    return [to_float64(case.parameters[name].grad) for name in WEIGHTS]


@pytest.mark.parametrize("backend", [0, -1])
@pytest.mark.parametrize(("activation", "bias"), [("swiglu", False), ("gelu", True)])
def test_output_and_gradients(new_case, backend, activation, bias):
    case = new_case(400, (256, 384, 4, 2), backend, activation=activation, bias=bias)
    results = case.step()
    check(case, results, fp8_gradients=True)
    unrounded, _ = expected_in_fp8(case)
    for name in WEIGHTS:
        with pytest.raises(AssertionError):  # The tolerance tells FP8 from its absence.
            assert_close(results[name], unrounded[name], 2.5e-2)


@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [
        pytest.param(0, SMALL, id="no tokens"),
        pytest.param(30, (128, 128, 70, 2), id="many empty experts"),
        pytest.param(256, (384, 128, 2, 2), id="whole runs of rows"),
        pytest.param(520, (128, 640, 8, 2), id="groups of about one run"),
        pytest.param(3500, (128, 128, 3, 2), id="long groups"),
    ],
)
def test_shapes(new_case, tokens, sizes):
    # A GPU's curves are close fits, and among few rows one value that rounds the other way shows.
    case = new_case(tokens, sizes, activation="relu2", bias=True)
    check(case, case.step(), fp8_gradients=True)


def test_main_grad_gets_the_sum(new_case):
    case = new_case(500, (384, 384, 5, 2))
    for name in WEIGHTS:
        case.parameters[name].main_grad = None
    for _ in range(2):
        case.backward(case.moe(case.x))
    expected, tolerance = expected_in_fp8(case, fp8_gradients=True)
    for name in WEIGHTS:
        assert_close(case.parameters[name].main_grad, 2 * expected[name], tolerance, name)


@pytest.mark.parametrize(("token", "is_drowned"), [(127, True), (128, False)])
def test_a_scale_covers_one_column_of_128_rows(new_case, token, is_drowned):
    case = new_case(200, (128, 128, 1, 1))
    x, y_grad = to_float64(case.x), to_float64(case.y_grad)
    x[token, 5], y_grad[127:] = 2.0**30, 0
    arrays.write(case.x, x)
    arrays.write(case.y_grad, y_grad)
    up_grad, _ = step_by_hand(case, np.zeros((200, 1), "int64"))
    assert_array_equal(up_grad[0].any(1), (np.arange(128) != 5) | (not is_drowned))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["x", "y_grad"])
def test_nan_and_infinity_are_passed_on_and_stay_with_their_expert(new_case, name, poison):
    case = new_case(60, SMALL)
    values = to_float64(getattr(case, name))
    values[1, 5] = poison
    arrays.write(getattr(case, name), values)
    for grad in step_by_hand(case, np.arange(60)[:, None] % 4):
        assert_array_equal(np.isfinite(grad).all((1, 2)), np.arange(4) != 1)


@pytest.mark.parametrize(("d_hidden", "rounds"), [(2048, True), (1920, False)])
def test_the_widths_decide(device, d_hidden, rounds):
    case = fp8_case(fp8_backends(device)[-1], 1, (2048, d_hidden, 1, 1), activation="relu")
    ones = np.ones((1, 2048))
    ones[0, 0] = 17 / 16  # Halfway between two FP8 values.
    arrays.write(case.x, ones)
    (up_grad,), _ = step_by_hand(case, np.zeros((1, 1), "int64"))
    assert up_grad.any()
    assert (up_grad[0] == up_grad[1]).all() == rounds


def test_many_tiles_repeat_bit_for_bit_and_in_a_cuda_graph(gpu, monkeypatch):
    monkeypatch.setattr(fp8, "GRADIENT_WIDTH", 0)
    case = fp8_case(fp8_backends("gpu")[0], 2100, (1152, 896, 12, 4))
    results = case.step()
    check(case, results, fp8_gradients=True)
    first = as_arrays(results)
    with captured_step(case) as (graph, replayed):
        for _ in range(3):
            graph.replay()
            assert_same(replayed, first)
