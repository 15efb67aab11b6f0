"""What is particular to 16-bit layers on a CPU. The other tests take bfloat16 as a backend."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import TOLERANCES, Backend, Case, assert_close, to_float64

from paddle_moe import Experts, MoE, SharedExpertOptions
from paddle_moe._paddle import arrays

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_float16_with_groups_of_several_chunks(activation):
    case = Case(Backend("cpu", "float16"), 1300, (16, 24, 4, 2), activation=activation, bias=True)
    case.check(case.step())


@pytest.mark.parametrize("dtype", TYPES)
def test_every_value_is_read_and_rounded_as_numpy_does(dtype):
    values = np.arange(2**16, dtype="uint16").view(TYPES[dtype]).reshape(1, -1)
    experts = Experts(2**16, 1, 1, "relu", bias=True)
    experts.to(dtype=dtype)
    arrays.write(experts.down_bias, values)
    scores = np.array([[1], [1.5], [1.0005], [0.5], [3e-5]], "float32")
    x, ids = paddle.zeros([5, 2**16]).astype(dtype), paddle.zeros([5, 1], "int64")
    y = arrays.read(experts(x, ids, paddle.to_tensor(scores)))
    with np.errstate(all="ignore"):
        expected = (scores * values.astype("float32")).astype(TYPES[dtype])
        assert_array_equal(y.astype("float32"), expected.astype("float32"))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_a_shared_expert_is_added(dtype, traced):
    moe, x = MoE(16, 8, 4, 2, shared=SharedExpertOptions(8)), paddle.randn([9, 16]).astype(dtype)
    moe.to(dtype=dtype)
    expected = to_float64(moe.experts(x, *moe.router(x)[:2])) + to_float64(moe.shared(x, None))
    call = paddle.jit.to_static(moe.forward, full_graph=True) if traced else moe
    with paddle.no_grad():
        assert_close(to_float64(call(x)), expected, TOLERANCES[dtype])
