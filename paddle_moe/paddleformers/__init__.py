"""Our kernels under the models of PaddleFormers. Importing this does not import that package."""

from .swap import accelerate
from .trainer import attach

__all__ = ["accelerate", "attach"]
