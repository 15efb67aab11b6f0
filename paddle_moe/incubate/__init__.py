"""The interface of `paddle.incubate.distributed.models.moe`; see docs/migration.md."""

from . import gate, grad_clip, moe_layer, utils
from .gate import BaseGate, GShardGate, NaiveGate, SwitchGate
from .grad_clip import ClipGradByGlobalNorm, ClipGradForMOEByGlobalNorm
from .moe_layer import MoELayer

__all__ = [
    "BaseGate",
    "ClipGradByGlobalNorm",
    "ClipGradForMOEByGlobalNorm",
    "GShardGate",
    "MoELayer",
    "NaiveGate",
    "SwitchGate",
    "gate",
    "grad_clip",
    "moe_layer",
    "utils",
]
