"""Tuning a model's fused experts through low-rank adapters, and folding those back in."""

from __future__ import annotations

from typing import TypeVar

import paddle
from paddle import nn

from .._paddle.fleet import hybrid_group, is_pipeline_stage
from .._paddle.tensors import has_values
from ..checks import require_count, require_factor
from ..ops.library import native
from .adapter import LoraAdapter
from .bank import ExpertBank
from .fused import Experts
from .quantized import QuantizedExperts
from .within import banks_to_change, banks_within, require_unshared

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
    banks = banks_to_change(model, "add_lora")
    if not banks and hybrid_group().get_stage_id() == 0:
        raise ValueError(
            "model is a pipeline's first stage and has no experts. Frozen whole, it would wait for "
            "good for a gradient: cut the stages anew, or leave a parameter of this one trainable"
        )
    for name, bank in banks.items():
        _require_adaptable(name, bank, rank)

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
    banks = banks_within(model, "merge_lora")
    adapted = {name: bank for name, bank in banks.items() if getattr(bank, "up_lora", None)}
    if not adapted and (banks or not is_pipeline_stage(model)):
        raise ValueError("model has no adapters: add_lora adds them")
    require_unshared(banks)
    for name, bank in adapted.items():
        if isinstance(bank, QuantizedExperts):
            raise ValueError(
                f"{name} is quantised, and rounding would lose most of the update: serve it with "
                "its adapters, or load those into the unquantised model and merge them there"
            )
        for tensor in (*bank.up_lora.parameters(), *bank.down_lora.parameters()):
            if not paddle.isfinite(tensor.astype("float32")).all():
                raise ValueError(f"the adapters of {name} hold NaN or infinity")

    with paddle.amp.auto_cast(False):
        for bank in adapted.values():
            bank.up_lora.merge_into(bank.up_weight)
            bank.down_lora.merge_into(bank.down_weight)
            bank.set_adapters(None, None)
    return model


def _require_adaptable(name: str, bank: ExpertBank, rank: int) -> None:
    if not isinstance(bank, Experts) or type(bank).compute is not Experts.compute:
        raise TypeError(f"only fused experts take adapters, but {name} is {type(bank).__name__}")
    if bank.takes_fp8:
        raise ValueError(f"{name} has precision='fp8', which takes no adapters")
    if bank.up_lora is not None:
        raise ValueError(f"{name} has adapters already: call merge_lora first")
    if not all(map(has_values, bank.matrices())):
        raise ValueError(f"{name} was made under LazyGuard, and has no weights yet")
    if rank > (most := max(bank.d_model, bank.d_hidden)):
        raise ValueError(f"rank must be at most {most}, the larger width of {name}; got {rank}")


def _new_adapters(bank: Experts, rank: int, scale: float) -> list[LoraAdapter]:
    adapters = []
    for weight in bank.matrices():
        adapter = LoraAdapter(weight, bank.local_experts, rank, scale)
        if hasattr(weight, "dp_comm"):  # Says where `fmoe` averages a gradient.
            adapter.a.dp_comm = adapter.b.dp_comm = weight.dp_comm
        adapters.append(adapter)
    return adapters
