"""Saving under one layout, and loading under any other."""

from .files import CheckpointError
from .job import load_checkpoint, save_checkpoint

__all__ = ["CheckpointError", "load_checkpoint", "save_checkpoint"]
