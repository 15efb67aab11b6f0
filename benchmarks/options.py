"""What the layer's options and adapters cost, against the plain layer."""

from __future__ import annotations

from collections.abc import Iterator

import paddle

from paddle_moe import RouterOptions, RoutingMonitor, add_lora
from paddle_moe.fmoe import FMoETransformerMLP

from .report import print_table
from .shapes import SHAPES
from .timing import Step, median_ratio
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
        plain = Workload(SHAPES[name])
        if name == "qwen3":
            yield ["DeepSeek-V3's routing", name, _ratio(_twin(plain, DEEPSEEK).step, plain)]
        else:
            yield ["FMoETransformerMLP", name, _ratio(_as_fastmoe(_twin(plain)).step, plain)]
        monitored, accumulating = _twin(plain), Workload(plain.shape)
        RoutingMonitor(monitored.moe)
        yield ["RoutingMonitor", name, _ratio(monitored.step, plain)]
        for weight in (accumulating.moe.experts.up_weight, accumulating.moe.experts.down_weight):
            weight.main_grad = None
        yield ["float32 main_grad", name, _ratio(accumulating.step, plain)]
        yield ["LoRA, rank 16", name, _ratio(_with_lora(Workload(plain.shape)).step, plain)]


def _twin(plain: Workload, router: RouterOptions | None = None) -> Workload:
    """Return a layer on the very same experts, so that where they lie makes no difference."""
    twin = Workload(plain.shape, router=router)
    twin.moe.experts = plain.moe.experts
    twin.parameters |= dict(plain.moe.experts.named_parameters())
    return twin


def _with_lora(workload: Workload) -> Workload:
    add_lora(workload.moe, rank=16)
    workload.parameters |= dict(workload.moe.experts.named_parameters())
    return workload


def _as_fastmoe(workload: Workload) -> Workload:
    shape = workload.shape
    paddle.set_default_dtype(workload.dtype)
    with paddle.LazyGuard():
        layer = FMoETransformerMLP(shape.experts, shape.d_model, shape.d_hidden, top_k=shape.top_k)
    paddle.set_default_dtype("float32")
    layer.experts, layer.gate.gate.weight = workload.moe.experts, workload.moe.router.weight
    layer.gate.gate.bias.initialize()
    workload.moe, workload.parameters["router bias"] = layer, layer.gate.gate.bias
    return workload


def _ratio(step: Step, plain: Workload) -> str:
    return f"{median_ratio(step, plain.step, synchronize):.3f}"
