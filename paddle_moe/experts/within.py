"""Finding the experts within a model, for the functions that change their parameters."""

from __future__ import annotations

import paddle
from paddle import nn

from .._paddle.fleet import is_pipeline_stage, model_wrappers
from .._paddle.group_sharded import slice_of
from ..checks import require_layer
from .bank import ExpertBank
from .fused import Experts


def banks_within(model: nn.Layer, function: str) -> dict[str, ExpertBank]:
    """Return them by name. `function` is the caller, for messages."""
    require_layer("model", model)
    if not paddle.in_dynamic_mode():
        raise RuntimeError(f"{function} must be called in dygraph mode; to_static then works")
    layers = model.named_sublayers("model", include_self=True)
    banks = {name: layer for name, layer in layers if isinstance(layer, ExpertBank)}
    for name, bank in banks.items():
        if any(map(slice_of, bank.parameters())):
            raise ValueError(
                f"sharding stage 3 has cut the weights of {name}, so {function} cannot change "
                "them: call it on a model that is not sharded, which load_checkpoint can fill"
            )
    return banks


def banks_to_change(model: nn.Layer, function: str) -> dict[str, ExpertBank]:
    """The same, unless there are none, or they cannot take new parameters."""
    banks = banks_within(model, function)
    if len(model_wrappers(model)) > 1:
        raise ValueError(
            f"model is wrapped in {type(model).__name__}, which would not see new parameters: "
            f"call {function} first"
        )
    if not (banks or is_pipeline_stage(model)):
        raise ValueError(f"model, a {type(model).__name__}, has no paddle_moe.Experts within it")
    require_unshared(banks)
    return banks


def require_unshared(banks: dict[str, ExpertBank]) -> None:
    """Raise ValueError if two of them hold the same matrices."""
    holders: dict[int, str] = {}
    for name, bank in banks.items():
        for weight in bank.matrices() if isinstance(bank, Experts) else ():
            if (first := holders.setdefault(id(weight), name)) != name:
                raise ValueError(
                    f"{first} and {name} share a weight, which cannot change for just one of "
                    "them: share the whole Experts instead"
                )
