"""The kernels that a layer gets on a GPU for a few tokens, as in decoding."""

import numpy as np
import pytest
from support import Backend, Case, assert_close, to_tensor


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("tokens", "sizes", "arguments"),
    [
        pytest.param(1, (8, 8, 8, 2), {}, id="the smallest"),
        pytest.param(1, (2120, 328, 8, 8), {}, id="deep and wide"),
        pytest.param(3, (200, 72, 16, 2), {"bias": True}, id="parts of steps and strips"),
        pytest.param(8, (72, 200, 1, 1), {"activation": "gelu", "bias": True}, id="one expert"),
        pytest.param(8, (24, 16, 256, 32), {}, id="the most that one block sorts"),
        pytest.param(30, (136, 104, 264, 2), {}, id="many experts"),
    ],
)
def test_output_and_gradients(gpu, dtype, tokens, sizes, arguments):
    case = Case(Backend("gpu", dtype), tokens, sizes, **arguments)
    results = case.step()
    # Over so few tokens the router's gradient can all but cancel. The router's own tests have it.
    case.check({name: value for name, value in results.items() if name != "router"})


def test_padding_takes_no_rows(gpu):
    case, mask = Case(Backend("gpu", "bfloat16"), 7, (64, 64, 8, 3)), np.arange(7) % 3 > 0
    y = case.moe(case.x, mask=to_tensor(mask))
    assert_close(y, case.expected()["y"] * mask[:, None], case.backend.tolerance)


def test_every_token_takes_the_same_experts(gpu):
    case = Case(Backend("gpu", "bfloat16"), 19, (64, 64, 160, 2))
    case.moe.router.weight.copy_(case.random([64, 160], 0), True)
    case.check({"y": case.moe(case.x)})
