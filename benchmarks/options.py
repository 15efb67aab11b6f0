"""What the layer's options and adapters cost, against the plain layer."""

from __future__ import annotations

import copy
import statistics
import timeit
from collections.abc import Iterator

import paddle

from paddle_moe import MoE, RouterOptions, RoutingMonitor
from paddle_moe.fmoe import FMoETransformerMLP

from .report import print_table
from .shapes import SHAPES
from .timing import Step
from .workload import Workload, synchronize

DEEPSEEK = RouterOptions(
    scoring="sigmoid",
    scale=2.5,
    num_groups=8,
    top_groups=4,
    selection_bias=True,
    bias_update_rate=1e-3,
    balance_loss=1e-4,
    balance_over="sequence",
)


def report() -> None:
    """Print each variant's step time as a multiple of the plain layer's."""
    print_table(
        "Step time with an option, over that without", ["Option", "Shape", "Ratio"], _rows()
    )


def _rows() -> Iterator[list[str]]:
    for name in ("classic", "qwen3"):
        shape = SHAPES[name]
        plain, accumulating = Workload(shape), Workload(shape)
        if name == "qwen3":
            deepseek = _with_router(plain, DEEPSEEK)
            yield ["DeepSeek-V3's routing", name, _ratio(deepseek.step, plain)]
        else:
            yield ["FMoETransformerMLP", name, _ratio(_as_fastmoe(copy.copy(plain)).step, plain)]
        monitored = _with_router(plain, RouterOptions())
        RoutingMonitor(monitored.moe)
        yield ["RoutingMonitor", name, _ratio(monitored.step, plain)]
        for weight in (accumulating.moe.experts.up_weight, accumulating.moe.experts.down_weight):
            weight.main_grad = None
        yield ["float32 main_grad", name, _ratio(accumulating.step, plain)]


def _with_router(plain: Workload, options: RouterOptions) -> Workload:
    """Return a variant on the very same tensors, since their addresses alone move the time."""
    variant = copy.copy(plain)
    with paddle.LazyGuard():
        variant.moe = MoE(*plain.shape[1:5], router=options)
    variant.moe.experts, variant.moe.router.weight = plain.moe.experts, plain.moe.router.weight
    return variant


def _as_fastmoe(workload: Workload) -> Workload:
    shape = workload.shape
    paddle.set_default_dtype(workload.dtype)
    with paddle.LazyGuard():
        layer = FMoETransformerMLP(shape.experts, shape.d_model, shape.d_hidden, top_k=shape.top_k)
    paddle.set_default_dtype("float32")
    layer.experts, layer.gate.gate.weight = workload.moe.experts, workload.moe.router.weight
    layer.gate.gate.bias.initialize()
    workload.moe = layer
    workload.parameters = workload.parameters | {"router bias": layer.gate.gate.bias}
    return workload


def _ratio(step: Step, plain: Workload) -> str:
    """Take the median of many short turns: the card's clock drifts by more than these differ."""

    def seconds(call: Step) -> float:
        synchronize()
        start = timeit.default_timer()
        for _ in range(10):
            call()
        synchronize()
        return timeit.default_timer() - start

    turns = ([seconds(call) for call in (step, plain.step, plain.step, step)] for _ in range(25))
    return f"{statistics.median((a + d) / (b + c) for a, b, c, d in turns):.3f}"
