"""Saving under one layout, and loading under any other."""

from .errors import CheckpointError
from .load import load_checkpoint
from .save import save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
