"""Tensors of more than 2**31 elements. Each repeats a small case, whose results are known."""

import numpy as np
import paddle
import pytest
from support import Backend, Case, assert_close, to_float64, to_tensor

import reference
from paddle_moe import Experts

pytestmark = pytest.mark.huge


@pytest.fixture(params=["auto", "portable"])
def backend(request, device):
    if device == "cpu" and request.param == "portable":
        pytest.skip("the CPU has one set of kernels")
    return Backend(device, "float32" if device == "cpu" else "bfloat16", request.param)


def slice_of(tensor, start, stop):
    return to_float64(tensor._slice(start, stop))  # A view, which needs no kernel.


@pytest.mark.parametrize("widths", [(1024, 8), (8, 1024)], ids=["wide tokens", "wide experts"])
def test_many_rows(backend, widths):
    # On a GPU, x and the activation pass 2**31 too. On a CPU, the largest tensor of rows does.
    period, sizes, repeats = 257, (*widths, 8, 2), 8200
    if backend.device == "cpu":
        sizes, repeats = (*widths, 8, 8), 1025 if widths[0] > widths[1] else 513
    case = Case(backend, period, sizes, bias=True)
    expected = case.expected()
    case.x, case.y_grad = (
        paddle.to_tensor(np.tile(tensor.numpy(), (repeats, 1))) for tensor in (case.x, case.y_grad)
    )
    case.x.stop_gradient = False
    results = case.step()
    for name, actual in results.items():
        if name in ("x", "y"):
            last = slice_of(actual, (repeats - 1) * period, repeats * period)
            assert_close(last, expected[name], backend.tolerance, name)
        else:
            # Float32 sums of a million terms, which repeat and so round the same way.
            assert_close(actual, repeats * expected[name], max(backend.tolerance, 1e-3), name)


def test_large_weights(backend):
    num_experts, d_model, d_hidden = 2049, 1024, 512
    case = Case(backend, 40, (d_model, d_hidden, 1, 1))
    paddle.set_default_dtype(backend.dtype)
    with paddle.LazyGuard():
        experts = Experts(d_model, d_hidden, num_experts, gemm=backend.gemm)
    for name, parameter in experts.named_parameters():
        values = np.zeros(parameter.shape, case.parameters[name].numpy().dtype)
        values[-1] = case.parameters[name].numpy()[0]
        paddle.to_tensor(values)._share_underline_tensor_to(parameter)
    experts.down_weight.stop_gradient = True

    ids, scores = np.zeros((40, 1), "int64"), np.ones((40, 1))
    y = experts(case.x, to_tensor(ids + num_experts - 1), to_tensor(scores, "float32"))
    case.backward(y)
    x, y_grad = to_float64(case.x), to_float64(case.y_grad)
    expected = reference.experts(x, ids, scores, case.weights(), y_grad, "swiglu")
    up_grad = slice_of(experts.up_weight.grad, num_experts - 1, num_experts)
    case.check({"y": y, "x": case.x.grad, "up_weight": up_grad}, expected)


@pytest.mark.usefixtures("gpu")
def test_the_most_slots():
    if paddle.device.cuda.get_device_properties().total_memory < 100 * 2**30:
        pytest.skip("needs 100 GiB")
    slots = 2**31 - 1  # A prime, so each token has one.
    case = Case(Backend("gpu", "float16"), 1, (1, 1, 2, 1), activation="gelu")
    x = np.ones((slots, 1), "float16")
    x[-3:, 0] = 1, -2, 0.5
    case.x, case.y_grad = to_tensor(x[-3:]), to_tensor(x[-3:])
    with paddle.no_grad():
        y = case.moe(paddle.to_tensor(x))
    assert_close(slice_of(y, slots - 3, slots), case.expected()["y"], case.backend.tolerance)
