"""Expert parallelism by the conventions of PaddleFormers, whose Trainer sees to the gradients."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import nn

from .._paddle.fleet import Group
from .expert_weights import is_stacked


def keep_only(experts: nn.Layer, own: Sequence[int]) -> None:
    """Let go of all but this run of the experts."""
    if not is_stacked(experts):
        for expert_id in set(range(len(experts))) - set(own):
            experts[expert_id] = None
        return
    for name, whole in list(experts.named_parameters()):
        share = whole.detach()[own[0] : own[-1] + 1]
        parameter = paddle.create_parameter(share.shape, share.dtype)
        parameter.set_value(share)
        parameter.stop_gradient = whole.stop_gradient
        setattr(experts, name, parameter)


def mark_as_spread(experts: nn.Layer, replicas: Group) -> None:
    """Have the Trainer scale, reduce, clip and save them as experts that only `replicas` share."""
    for parameter in experts.parameters():
        if getattr(parameter, "color", None) is None:  # Paddle lets it be set only once.
            parameter.color = {"color": "moe_expert", "group": replicas}
        parameter.no_sync = parameter.expert = parameter.is_moe_param = True
        parameter.is_distributed = True


def mend_moe_optimizer() -> None:
    """Let the Trainer build its optimizer for spread experts on a Paddle without Muon, as 3.3 is.

    PaddleFormers has None for that class then, and passes it to `isinstance`.
    """
    from paddleformers.utils import moe_hybrid_parallel_optimizer as module

    if module.MuonShardingOptimizer is None:
        module.MuonShardingOptimizer = type("MissingMuonShardingOptimizer", (), {})
