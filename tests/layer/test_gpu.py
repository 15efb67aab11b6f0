"""What only a GPU can show: mixed precision, CUDA graphs, and agreement with the CPU."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import TOLERANCES, Backend, Case, captured_step, to_float64, to_tensor

from paddle_moe import MoE, RouterOptions, set_aux_loss_scale
from paddle_moe._paddle.tensors import dtype_name

pytestmark = pytest.mark.usefixtures("gpu")
half_types = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def float32_case_that_rounds_to_itself(dtype, **kwargs):
    """So that casting changes no routing decision."""
    case = Case(Backend("gpu", "float32"), 200, (64, 48, 8, 2), bias=True, **kwargs)
    for tensor in (case.x, *case.parameters.values()):
        tensor.copy_(to_tensor(to_float64(to_tensor(tensor.numpy(), dtype)), "float32"), True)
    case.y_grad = to_tensor(case.y_grad.numpy(), dtype)
    return case


@half_types
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_auto_cast(level, dtype):
    case = float32_case_that_rounds_to_itself(dtype)
    if level == "O2":
        paddle.amp.decorate(case.moe, level=level, dtype=dtype)
    with paddle.amp.auto_cast(level=level, dtype=dtype):
        y = case.moe(case.x)
    case.backward(y)
    results = case.results(y)
    case.check(results, tolerance=TOLERANCES[dtype])
    assert dtype_name(y) == dtype
    assert dtype_name(results["up_weight"]) == {"O1": "float32", "O2": dtype}[level]


def test_auto_cast_to_float16_needs_the_aux_loss_scale():
    case = float32_case_that_rounds_to_itself("float16", options={"balance_loss": 8.0})
    with paddle.amp.auto_cast(dtype="float16"):
        with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
            case.moe(case.x)
        set_aux_loss_scale(case.moe, 16.0)
        y = case.moe(case.x)
    case.backward(y)
    case.check(case.results(y), case.expected(aux_grad=16.0), TOLERANCES["float16"])


@pytest.mark.parametrize("gemm", ["auto", "portable"])
def test_a_step_replays_from_a_cuda_graph_with_new_routing(gemm):
    """A capture fails if anything waits for the device, so this also shows that nothing does."""
    options = {"balance_loss": 8.0}
    case = Case(Backend("gpu", "bfloat16", gemm), 3000, (64, 48, 8, 2), options, bias=True)
    with captured_step(case) as (graph, results):
        with paddle.no_grad():
            case.x.copy_(case.random(case.x.shape), True)
        graph.replay()
        case.check(results, case.expected(aux_grad=1.0))


def test_a_layer_moved_to_the_cpu_routes_alike():
    moe = MoE(32, 48, 8, 2, router=RouterOptions(balance_loss=0.01))
    x = to_tensor(np.random.default_rng(0).standard_normal((100, 32)), "float32")
    ids, y = moe.router(x).ids.numpy(), moe(x).numpy()
    moe.to(device="cpu")
    assert_array_equal(moe.router(x.cpu()).ids.numpy(), ids)
    assert np.linalg.norm(moe(x.cpu()).numpy() - y) <= 1e-5 * np.linalg.norm(y)
