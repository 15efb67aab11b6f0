"""Bad arguments to the layer raise an error that names them."""

import contextlib

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import static_program, to_tensor
from support.ranks import on_ranks

from paddle_moe import MoE, RouterOptions, ops, set_aux_loss_scale

SIZES = {"d_model": 8, "d_hidden": 8, "num_experts": 4, "top_k": 2}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"d_model": 0}, ValueError, "d_model must be between 1 and"),
        ({"d_hidden": 8.0}, TypeError, "d_hidden must be an integer"),
        ({"num_experts": 10**9}, ValueError, "num_experts must be between 1 and 65536"),
        ({"top_k": 5}, ValueError, "top_k must be between 1 and 4, got 5"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"activation": "tanh"}, ValueError, "activation must be one of 'swiglu'"),
        ({"bias": "no"}, TypeError, "bias must be True or False"),
        ({"gemm": "fast"}, ValueError, "gemm must be one of"),
        ({"router": {"balance_loss": 1}}, TypeError, "must be a RouterOptions"),
        ({"ep_group": object()}, TypeError, "ep_group"),
    ],
)
def test_constructor(arguments, error, message):
    with pytest.raises(error, match=message):
        MoE(**SIZES | arguments)


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "0.01"])
def test_balance_loss_weight(weight):
    with pytest.raises((TypeError, ValueError), match="balance_loss must be"):
        RouterOptions(balance_loss=weight)


@pytest.mark.parametrize("scale", [-1.0, None, [1.0, 2.0]])
def test_aux_loss_scale(scale):
    with pytest.raises((TypeError, ValueError), match="scale must"):
        set_aux_loss_scale(MoE(**SIZES), to_tensor(scale) if isinstance(scale, list) else scale)


@pytest.fixture(params=["dygraph", "static"])
def make(request, device):
    """Makes an input, of a shape and a type, in either mode."""
    static = request.param == "static"
    with static_program(device) if static else contextlib.nullcontext():
        yield (
            lambda shape, dtype="float32": (
                paddle.static.data(paddle.utils.unique_name.generate("input"), shape, dtype)
                if static
                else to_tensor(np.zeros(shape), dtype)
            )
        )


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (([3, 7],), r"x must have shape \[..., d_model = 8\], got \[3, 7\]"),
        (([],), "x must have shape"),
        (([3, 8], "int64"), "x must be float16, bfloat16, float32 or float64, got int64"),
        (([3, 8], "float64"), "x is float64 but the router's weight is float32"),
    ],
)
def test_input(make, x, message):
    with pytest.raises(ValueError, match=message):
        MoE(**SIZES)(make(*x))


@pytest.mark.parametrize(
    ("ids", "scores", "message"),
    [
        (([4, 2], "int64"), ([4, 2],), r"ids must have shape \[3, -1\], got \[4, 2\]"),
        (([3], "int64"), ([3],), "ids must have shape"),
        (([3, 2], "int64"), ([3, 1],), r"scores must have shape \[3, 2\]"),
        (([3, 2], "float32"), ([3, 2],), "ids must be int32 or int64"),
        (([3, 2], "int64"), ([3, 2], "int64"), "scores must be float32, got int64"),
    ],
)
def test_callers_routing(make, ids, scores, message):
    with pytest.raises(ValueError, match=message):
        MoE(**SIZES).experts(make([3, 8]), make(*ids), make(*scores))


def test_a_width_known_only_at_run_time(device):
    with static_program(device) as run:
        y = MoE(**SIZES)(paddle.static.data("x", [None, None]))
        with pytest.raises(ValueError, match=r"d_model = 8\], got \[3, 7\]"):
            run({"x": np.zeros((3, 7), "float32")}, [y])


def test_too_many_slots_are_refused_before_running(device):
    with static_program(device), pytest.raises(ValueError, match="the limit is 2147483647"):
        MoE(**SIZES)(paddle.static.data("x", [2**30, 8]))


def test_input_that_is_not_a_tensor():
    with pytest.raises(TypeError, match="x must be a Paddle tensor, got ndarray"):
        MoE(**SIZES)(np.zeros((3, 8), "float32"))


@pytest.mark.usefixtures("gpu")
def test_float64_on_a_gpu():
    moe = MoE(**SIZES)
    moe.to(dtype="float64")
    with pytest.raises(ValueError, match="on GPU, got float64"):
        moe(to_tensor(np.zeros((3, 8)), "float64"))


def test_mixed_devices(gpu):
    with pytest.raises(ValueError, match=r"weight is on Place\(gpu:0\) but x is on Place\(cpu\)"):
        MoE(**SIZES)(paddle.zeros([3, 8]).cpu())
    with pytest.raises(ValueError, match=r"capacity is on Place\(cpu\)"):
        ops.limit_by_capacity(to_tensor([1]), to_tensor([1]).cpu(), 1)


def test_auto_cast_reaches_the_operators(monkeypatch):
    """Paddle switches auto_cast off on a CPU, so this sets its state by hand."""
    moe, x, tracer = MoE(**SIZES), paddle.ones([3, 8]), paddle.base.framework._dygraph_tracer()
    monkeypatch.setattr(tracer, "_amp_dtype", "bfloat16")
    monkeypatch.setattr(tracer, "_amp_level", paddle.base.core.AmpLevel.O1)
    assert moe(x).dtype == paddle.bfloat16


def with_an_auto_parallel_tensor():
    dist.init_parallel_env()
    x = dist.shard_tensor(paddle.ones([4, 8]), dist.ProcessMesh([0, 1]), [dist.Replicate()])
    with pytest.raises(TypeError, match="does not support auto-parallel tensors"):
        MoE(8, 4, 4, 2)(x)


def test_an_auto_parallel_tensor(device):
    on_ranks(2, with_an_auto_parallel_tensor, device=device)


@pytest.mark.parametrize("records", [True, False])
def test_an_input_that_is_sparse_cleared_or_an_empty_view(records):
    moe, x, cleared = MoE(**SIZES), paddle.ones([3, 8]), paddle.ones([3, 8])
    cleared._clear()
    with paddle.set_grad_enabled(records):
        with pytest.raises(ValueError, match="X must be a dense tensor"):
            moe(paddle.to_tensor(x, place=paddle.CPUPlace()).to_sparse_coo(2))
        with pytest.raises(ValueError, match="x holds no data"):
            moe(cleared)
        assert moe(x[:0]).shape == [0, 8]
