"""Print versions, devices and the kernels in use, and check their results."""

from __future__ import annotations

import argparse
import platform

import numpy as np
import paddle

from .. import MoE, __version__
from .._paddle import arrays
from .._paddle.arrays import Array
from ..ops.hardware import cards
from ..ops.library import native

_TOLERANCES = {"float64": 1e-8, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
_TOKENS, _WIDTH, _EXPERTS, _TOP_K = 200, 64, 8, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if every check passes."""
    print(f"paddle_moe  {__version__}")
    print(f"Python      {platform.python_version()}")
    cuda = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU build"
    print(f"Paddle      {paddle.__version__}, {cuda}")
    print(f"Library     {native.__file__}")
    for index, arch in enumerate(cards()):
        print(f"gpu:{index:<8}{paddle.device.cuda.get_device_name(index)}, sm_{arch}")

    print("\nDevice  Type      Kernels   Relative error of the output and of a gradient")
    checks = [("cpu", "float32"), ("cpu", "float64")]
    if (device := paddle.get_device()) != "cpu":
        checks += [(device, dtype) for dtype in ("float32", "float16", "bfloat16")]
    return 0 if all([_check(*check) for check in checks]) else 1  # noqa: C419


def _check(device: str, dtype: str) -> bool:
    before = paddle.get_device(), paddle.get_default_dtype()
    paddle.set_device(device)
    paddle.set_default_dtype(dtype)
    try:
        path, errors = _errors(dtype)
    finally:
        paddle.set_device(before[0])
        paddle.set_default_dtype(before[1])
    passes = all(error <= _TOLERANCES[dtype] for error in errors)
    verdict = "ok" if passes else "WRONG"
    print(f"{device:8}{dtype:10}{path:10}{errors[0]:.1e}  {errors[1]:.1e}  {verdict}")
    return passes


def _errors(dtype: str) -> tuple[str, list[float]]:
    rng = np.random.default_rng(0)
    with paddle.LazyGuard():
        moe = MoE(_WIDTH, _WIDTH, _EXPERTS, _TOP_K, "relu")
    x, y_grad = (paddle.empty([_TOKENS, _WIDTH], dtype) for _ in range(2))
    tensors = [x, y_grad, *moe.parameters()]
    for tensor in tensors:
        arrays.write(tensor, rng.normal(0, 0.2, tensor.shape))
    y = moe(x)
    paddle.autograd.backward([y], [y_grad])

    expected = _by_numpy(*(arrays.read(tensor).astype("float64") for tensor in tensors))
    actual = (arrays.read(t).astype("float64") for t in (y, moe.experts.down_weight.grad))
    norm = np.linalg.norm
    return moe.gemm_path(x), [
        float(norm(ours - wanted) / norm(wanted))
        for ours, wanted in zip(actual, expected, strict=True)
    ]


def _by_numpy(
    x: Array, y_grad: Array, router: Array, up: Array, down: Array
) -> tuple[Array, Array]:
    logits = x @ router
    scores = np.exp(logits) * (logits >= np.sort(logits)[:, [-_TOP_K]])
    hidden = np.maximum(x @ up, 0) * (scores / scores.sum(1, keepdims=True)).T[..., None]
    return (hidden @ down).sum(0), hidden.swapaxes(1, 2) @ y_grad
