"""FastMoE's interface, for Paddle. docs/migration.md lists the differences."""

from . import balance, gates, layers
from .distributed import DistributedGroupedDataParallel
from .layers import FMoE
from .linear import FMoELinear
from .state_dict import load_fastmoe_state_dict
from .transformer import FMoETransformerMLP

__all__ = [
    "DistributedGroupedDataParallel",
    "FMoE",
    "FMoELinear",
    "FMoETransformerMLP",
    "balance",
    "gates",
    "layers",
    "load_fastmoe_state_dict",
]
