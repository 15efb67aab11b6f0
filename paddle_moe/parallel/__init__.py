"""Training with experts spread over ranks, with fleet or without."""

from .checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from .fixed_exchange import limit_tokens
from .groups import expert_group
from .norm import clip_grad_norm_, grad_norm
from .setup import prepare

__all__ = [
    "CheckpointError",
    "clip_grad_norm_",
    "expert_group",
    "grad_norm",
    "limit_tokens",
    "load_checkpoint",
    "prepare",
    "save_checkpoint",
]
