"""Training with experts spread over ranks, with fleet or without."""

from .checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from .fixed_exchange import limit_tokens
from .group_sharded import group_sharded_parallel
from .groups import expert_group
from .norm import clip_grad_norm_, grad_norm
from .rebalancing import rebalance
from .setup import prepare
from .spares import add_spares

__all__ = [
    "CheckpointError",
    "add_spares",
    "clip_grad_norm_",
    "expert_group",
    "grad_norm",
    "group_sharded_parallel",
    "limit_tokens",
    "load_checkpoint",
    "prepare",
    "rebalance",
    "save_checkpoint",
]
