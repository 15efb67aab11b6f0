"""The kernel that 16-bit layers get on a GPU for a few tokens, as in decoding."""

import pytest
from support import Backend, Case


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("tokens", "sizes", "arguments"),
    [
        pytest.param(1, (8, 8, 8, 2), {}, id="the smallest"),
        pytest.param(1, (1096, 536, 8, 8), {}, id="deeper than the rings"),
        pytest.param(3, (200, 72, 16, 2), {"bias": True}, id="parts of steps and strips"),
        pytest.param(8, (72, 200, 1, 1), {"activation": "gelu", "bias": True}, id="one expert"),
        pytest.param(30, (136, 104, 264, 2), {}, id="many experts"),
    ],
)
def test_output_and_gradients(gpu, dtype, tokens, sizes, arguments):
    case = Case(Backend("gpu", dtype), tokens, sizes, **arguments)
    results = case.step()
    case.check({name: value for name, value in results.items() if name != "router"})


def test_every_token_takes_the_same_experts(gpu):
    case = Case(Backend("gpu", "bfloat16"), 19, (64, 64, 160, 2))
    case.moe.router.weight.copy_(case.random([64, 160], 0), True)
    case.check({"y": case.moe(case.x)})
