"""Open models' MoE blocks. Not public: use `MoE.from_pretrained` and `export_pretrained`."""

from .export import export_pretrained
from .load import load_block

__all__ = ["export_pretrained", "load_block"]
