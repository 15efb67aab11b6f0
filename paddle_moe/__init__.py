"""Mixture-of-Experts for PaddlePaddle. Importing it registers its custom operators."""

from . import ops
from .experts import Experts
from .layer import MoE
from .ops.fused import Routing
from .router import Router, RouterOptions, set_aux_loss_scale

__all__ = ["Experts", "MoE", "Router", "RouterOptions", "Routing", "ops", "set_aux_loss_scale"]
