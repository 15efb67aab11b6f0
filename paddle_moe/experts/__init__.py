"""The experts: fused ones, your own, and the shared one."""

from .fused import Experts
from .listed import ExpertList
from .shared import SharedExpertOptions

__all__ = ["ExpertList", "Experts", "SharedExpertOptions"]
