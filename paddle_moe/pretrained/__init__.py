"""Open models' MoE blocks. Not public: use `MoE.from_pretrained`."""

from .load import load_block

__all__ = ["load_block"]
