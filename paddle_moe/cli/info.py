"""Print versions, devices and the kernels in use, and check their results.

Under paddle.distributed.launch, also check a layer that is spread over the ranks.
"""

from __future__ import annotations

import argparse
import platform

import numpy as np
import paddle

from .. import MoE, __version__
from .._paddle import arrays
from .._paddle.arrays import Array
from .._paddle.initializers import with_defaults
from ..ops.collectives import gather_objects
from ..ops.hardware import cards
from ..ops.library import native
from ..ops.ranks import Ranks
from . import job, spread_check

_TOLERANCES = {"float64": 1e-8, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
_GPU_TYPES = ("float32", "float16", "bfloat16")
_TOKENS, _WIDTH, _EXPERTS, _TOP_K = 200, 64, 8, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no flags."""


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if every check passes, on every rank."""
    with job.joined() as ranks:
        _print_versions()
        print("\nDevice  Type      Kernels   Relative error of the output and of a gradient")
        checks = [("cpu", "float32"), ("cpu", "float64")]
        if (device := paddle.get_device()) != "cpu":
            checks += [(device, dtype) for dtype in _GPU_TYPES]
        passes = [_check(*check) for check in checks]
        if ranks.size > 1:
            passes.append(_list_ranks(ranks, all(passes)))
            print(f"\nExperts spread over {ranks.size} ranks, against one process")
            print("Type      Largest relative error of the output and of all gradients")
            dtypes = _TOLERANCES if device == "cpu" else _GPU_TYPES
            passes += [_check_spread(ranks, dtype) for dtype in dtypes]
    return 0 if all(passes) else 1


def _print_versions() -> None:
    print(f"paddle_moe  {__version__}")
    print(f"Python      {platform.python_version()}")
    cuda = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU build"
    print(f"Paddle      {paddle.__version__}, {cuda}")
    print(f"Library     {native.__file__}")
    for index, arch in enumerate(cards()):
        print(f"gpu:{index:<8}{paddle.device.cuda.get_device_name(index)}, sm_{arch}")


def _verdict(passes: bool) -> str:
    return "ok" if passes else "WRONG"


def _check(device: str, dtype: str) -> bool:
    with with_defaults(dtype, device):
        path, errors = _errors(dtype)
    passes = all(error <= _TOLERANCES[dtype] for error in errors)
    print(f"{device:8}{dtype:10}{path:10}{errors[0]:.1e}  {errors[1]:.1e}  {_verdict(passes)}")
    return passes


def _list_ranks(ranks: Ranks, passes: bool) -> bool:
    rows = gather_objects((platform.node(), paddle.get_device(), passes), ranks)
    width = max(len("Host"), *(len(host) for host, _, _ in rows)) + 2
    print(f"\nRank  {'Host':{width}}Device  The same checks")
    for rank, (host, device, own) in enumerate(rows):
        print(f"{rank:<6}{host:{width}}{device:8}{_verdict(own)}")
    return all(own for _, _, own in rows)


def _check_spread(ranks: Ranks, dtype: str) -> bool:
    with with_defaults(dtype):
        by_rank = gather_objects(spread_check.errors(ranks), ranks)
    output = np.max([errors["output"] for errors in by_rank])  # Python's would pass over a NaN.
    gradients = np.max([e for errors in by_rank for name, e in errors.items() if name != "output"])
    wrong = [
        [name for name, error in errors.items() if not error <= _TOLERANCES[dtype]]
        for errors in by_rank
    ]
    print(f"{dtype:10}{output:.1e}  {gradients:.1e}  {_verdict(not any(wrong))}")
    for rank, names in enumerate(wrong):
        if names:
            print(f"  on rank {rank}: {', '.join(names)}")
    return not any(wrong)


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
