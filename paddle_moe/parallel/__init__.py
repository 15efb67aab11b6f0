"""Training with experts spread over ranks, with fleet or without."""

from .checkpoint import load_checkpoint, save_checkpoint
from .checkpoint_files import CheckpointError
from .groups import expert_group
from .setup import prepare

__all__ = ["CheckpointError", "expert_group", "load_checkpoint", "prepare", "save_checkpoint"]
