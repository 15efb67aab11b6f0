"""What the tests of FP8 products share."""

import paddle
import pytest
from numpy.testing import assert_array_equal

import reference
from paddle_moe._paddle import arrays

from . import Backend, Case, to_float64

SMALL = (128, 128, 4, 2)


def expected_in_fp8(case, **overrides):
    """The reference's results, and the tolerance. Without FP8's rounding they are 6e-2 away.

    One bfloat16 in 16 is a tie between two FP8 values, so its own rounding decides many casts. The
    reference follows a GPU's. The CPU has sums in float32 where a GPU has rounded them.
    """
    backend = case.backend
    if backend.device == "gpu":
        overrides["held"] = reference.bfloat16
    tolerance = 2e-2 if backend == Backend("cpu", "bfloat16") else backend.tolerance
    return case.expected(precision="fp8", **overrides), tolerance


def fp8_backends(device):
    """The one with the tightest tolerance comes first."""
    if device == "cpu":
        return [Backend("cpu", "float64"), Backend("cpu", "bfloat16")]
    if paddle.device.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return [Backend("gpu", "bfloat16")]


def vary_scales(case):
    """Give each block a size of its own, so that a product with another's scale is far off."""
    blocks = {case.x: 1, case.y_grad: 1}
    blocks |= {case.parameters[name]: 128 for name in ("up_weight", "down_weight")}
    for tensor, rows in blocks.items():
        values = to_float64(tensor).reshape(-1, rows, tensor.shape[-1] // 128, 128)
        values *= 2.0 ** case.rng.integers(-2, 1, (len(values), 1, values.shape[2], 1))
        if values.size:
            arrays.write(tensor, values.reshape(tensor.shape))
    for name in case.parameters.keys() & {"up_bias", "down_bias"}:  # They must not drown those.
        arrays.write(case.parameters[name], to_float64(case.parameters[name]) / 32)


def fp8_case(backend, tokens, sizes, **kwargs):
    case = Case(backend, tokens, sizes, precision="fp8", **kwargs)
    vary_scales(case)
    return case


def check(case, results, **overrides):
    case.check(results, *expected_in_fp8(case, **overrides))


def as_arrays(results):
    return {name: to_float64(result) for name, result in results.items()}


def assert_same(actual, expected):
    for name, values in as_arrays(actual).items():
        assert_array_equal(values, expected[name], name)
