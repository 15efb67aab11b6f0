"""Finding the experts of a model that can move."""

from __future__ import annotations

from collections import Counter

from paddle import nn

from .._paddle.fleet import model_wrappers, tied_across_stages
from ..checks import require_layer
from ..experts.bank import ExpertBank
from ..experts.stacked import StackedExperts

IS_TIED = "is tied to another layer's or stage's weight"
NONE_SPREAD = (
    "model has no paddle_moe.Experts that are spread over an ep_group. Only those can move; the "
    "experts of an accelerated PaddleFormers model stay where its Trainer expects them"
)


def movable_experts(model: nn.Layer) -> dict[str, StackedExperts]:
    """Return the spread ones, by their names in the unwrapped model. Raise if any cannot move."""
    require_layer("model", model)
    model = model_wrappers(model)[-1]
    layers = dict(model.named_sublayers(include_self=True))
    banks = {n: b for n, b in layers.items() if isinstance(b, ExpertBank) and b.placement.is_spread}
    movable, tied = {}, tied_parameters(model)
    for name, bank in banks.items():
        if not isinstance(bank, StackedExperts):
            raise ValueError(
                f"{name or 'model'} holds your own experts, which cannot move: only the fused ones "
                "can. Pass a part of the model that has only those"
            )
        for key in (key for key, parameter in bank.named_parameters() if parameter.name in tied):
            raise ValueError(f"{name}.{key} {IS_TIED}, so its experts cannot move")
        movable[name] = bank
    return movable


def tied_parameters(model: nn.Layer) -> set[str]:
    """Name those that several layers or pipeline stages hold."""
    layers = model.sublayers(include_self=True)
    held = [p for layer in layers for p in layer.parameters(include_sublayers=False)]
    counts = Counter(parameter.name for parameter in held + tied_across_stages(model))
    return {name for name, count in counts.items() if count > 1}
