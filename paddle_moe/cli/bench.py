"""Time the layer at a shape of your own, on random data.

Under paddle.distributed.launch, the experts are spread over the ranks, each of which has --tokens.
"""

from __future__ import annotations

import argparse

import numpy as np
import paddle

from .. import MoE
from .._paddle import arrays
from .._paddle.initializers import with_defaults
from ..checks import require_count
from ..ops.ranks import Ranks
from . import job, spread_bench
from .timing import seconds

_SIZES = {"tokens": 4096, "d-model": 512, "d-hidden": 512, "experts": 16, "top-k": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    for name, default in _SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(%(default)s)")
    parser.add_argument("--activation", default="swiglu", help="(%(default)s)")
    parser.add_argument("--bias", action="store_true", help="give the experts biases")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32", "float64"),
        help="(bfloat16 on a GPU, float32 on a CPU)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the time of the forward pass, and of a step."""
    with job.joined() as ranks:
        _report(arguments, ranks)
    return 0


def _report(arguments: argparse.Namespace, ranks: Ranks) -> None:
    device = paddle.get_device()
    dtype = arguments.dtype or ("float32" if device == "cpu" else "bfloat16")
    try:
        moe, x = _build(arguments, dtype, ranks)
        moe(x)
    except (ValueError, MemoryError) as error:
        arguments.refuse(str(error))
    y_grad = x.detach()

    def step() -> None:
        paddle.autograd.backward([moe(x)], [y_grad])
        for leaf in (x, *moe.parameters()):
            leaf.clear_gradient(False)

    weights = (moe.experts.up_weight, moe.experts.down_weight)
    flops = 2 * arguments.tokens * arguments.top_k * sum(w.shape[1] * w.shape[2] for w in weights)
    print(f"{device}, {dtype}, {moe.gemm_path(x)} kernels")
    if ranks.size > 1:
        print(f"{ranks.size} ranks of {arguments.tokens} tokens each; figures are for one rank")
    for name, call, passes in (("forward", lambda: moe(x), 1), ("with backward", step, 3)):
        median = np.median(seconds([call], ranks))
        print(f"{name:14}{median * 1e3:10.3f} ms{passes * flops / median / 1e12:10.3g} TFLOP/s")
    if ranks.size > 1:
        spread_bench.report(moe, x, step, ranks)


def _build(arguments: argparse.Namespace, dtype: str, ranks: Ranks) -> tuple[MoE, paddle.Tensor]:
    require_count("--tokens", arguments.tokens, (2**31 - 1) // max(1, arguments.top_k))
    sizes = arguments.d_model, arguments.d_hidden, arguments.experts, arguments.top_k
    with with_defaults(dtype), paddle.LazyGuard():
        moe = MoE(*sizes, arguments.activation, arguments.bias, ranks.group)
    x = paddle.empty([arguments.tokens, arguments.d_model], dtype)
    noise = np.random.default_rng(0).standard_normal(1_000_003)  # Repeated, which is quick.
    for tensor in (x, *moe.parameters()):
        arrays.write(
            tensor, np.resize((noise / (1 if tensor is x else 50)).astype(dtype), tensor.shape)
        )
    x.stop_gradient = False
    return moe, x
