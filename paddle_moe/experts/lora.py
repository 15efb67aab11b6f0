"""Tuning a model's fused experts through low-rank adapters, and folding those back in."""

from __future__ import annotations

from typing import TypeVar

import paddle
from paddle import nn

from .._paddle.fleet import model_wrappers
from .._paddle.tensors import has_values
from ..checks import require_count, require_factor, require_layer
from ..ops.library import native
from .adapter import LoraAdapter
from .bank import ExpertBank
from .fused import Experts

Model = TypeVar("Model", bound=nn.Layer)


def add_lora(model: Model, rank: int = 8, *, scale: float = 1.0) -> Model:
    """Freeze `model`, and give each expert's two matrices a trainable update `scale * a @ b`.

    In place; returns the model, whose output is at first unchanged. Shared experts get adapters
    too. Call it on every rank, before you make the optimizer or wrap the model.

    Args:
        model: A whole model, or one layer. If it raises, nothing has changed.
        rank: The inner width of `a @ b`. The Hopper kernels need a multiple of 8.
        scale: What other libraries call `alpha / rank`.
    """
    rank = require_count("rank", rank, native.max_width)
    if require_factor("scale", scale) == 0:
        raise ValueError("scale must be positive, got 0")
    banks = _banks_of(model)
    if len(model_wrappers(model)) > 1:
        raise ValueError(
            f"model is wrapped in {type(model).__name__}, which would not see new parameters: "
            "call add_lora first"
        )
    if not banks:
        raise ValueError(f"model, a {type(model).__name__}, has no paddle_moe.Experts within it")
    for name, bank in banks.items():
        _require_adaptable(name, bank, rank)
    _require_unshared(banks)

    adapters = [_new_adapters(bank, rank, scale) for bank in banks.values()]
    for parameter in model.parameters():
        parameter.trainable = False
    for bank, pair in zip(banks.values(), adapters, strict=True):
        bank.set_adapters(*pair)
    return model


def merge_lora(model: Model) -> Model:
    """Add the adapters' updates to the experts' weights, and remove the adapters.

    In place; returns the model, whose parameters stay frozen. The sums are rounded to the weights'
    type. If it raises, nothing has changed.
    """
    banks = _banks_of(model)
    adapted = {name: bank for name, bank in banks.items() if getattr(bank, "up_lora", None)}
    if not adapted:
        raise ValueError("model has no adapters: add_lora adds them")
    _require_unshared(banks)
    for name, bank in adapted.items():
        for tensor in (*bank.up_lora.parameters(), *bank.down_lora.parameters()):
            if not paddle.isfinite(tensor.astype("float32")).all():
                raise ValueError(f"the adapters of {name} hold NaN or infinity")

    with paddle.amp.auto_cast(False):
        for bank in adapted.values():
            bank.up_lora.merge_into(bank.up_weight)
            bank.down_lora.merge_into(bank.down_weight)
            bank.set_adapters(None, None)
    return model


def _banks_of(model: nn.Layer) -> dict[str, ExpertBank]:
    require_layer("model", model)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("adapters are added and merged in dygraph mode; to_static then works")
    layers = model.named_sublayers("model", include_self=True)
    return {name: layer for name, layer in layers if isinstance(layer, ExpertBank)}


def _require_adaptable(name: str, bank: ExpertBank, rank: int) -> None:
    if not isinstance(bank, Experts) or type(bank).compute is not Experts.compute:
        raise TypeError(f"only fused experts take adapters, but {name} is {type(bank).__name__}")
    if bank.takes_fp8:
        raise ValueError(f"{name} has precision='fp8', which takes no adapters")
    if bank.up_lora is not None:
        raise ValueError(f"{name} has adapters already: call merge_lora first")
    if not (has_values(bank.up_weight) and has_values(bank.down_weight)):
        raise ValueError(f"{name} was made under LazyGuard, and has no weights yet")
    if rank > (most := max(bank.d_model, bank.d_hidden)):
        raise ValueError(f"rank must be at most {most}, the larger width of {name}; got {rank}")


def _require_unshared(banks: dict[str, ExpertBank]) -> None:
    holders: dict[int, str] = {}
    for name, bank in banks.items():
        for weight in (bank.up_weight, bank.down_weight) if isinstance(bank, Experts) else ():
            if (first := holders.setdefault(id(weight), name)) != name:
                raise ValueError(
                    f"{first} and {name} share a weight, which cannot take two updates: "
                    "share the whole Experts instead"
                )


def _new_adapters(bank: Experts, rank: int, scale: float) -> list[LoraAdapter]:
    adapters = []
    for weight in (bank.up_weight, bank.down_weight):
        adapter = LoraAdapter(weight, bank.local_experts, rank, scale)
        if hasattr(weight, "dp_comm"):  # Says where `fmoe` averages a gradient.
            adapter.a.dp_comm = adapter.b.dp_comm = weight.dp_comm
        adapters.append(adapter)
    return adapters
