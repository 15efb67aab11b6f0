"""Mixture-of-Experts for PaddlePaddle. Importing it registers its custom operators."""

from . import requirements  # isort: skip  # noqa: F401
from . import ops, parallel
from .aux_loss import set_aux_loss_scale
from .expert_list import ExpertList
from .experts import Experts
from .layer import MoE
from .monitor import RoutingMonitor, RoutingStats
from .ops.fused import Routing
from .router import Router, update_selection_bias
from .router_options import RouterOptions
from .shared_expert import SharedExpertOptions

__all__ = [
    "ExpertList",
    "Experts",
    "MoE",
    "Router",
    "RouterOptions",
    "Routing",
    "RoutingMonitor",
    "RoutingStats",
    "SharedExpertOptions",
    "ops",
    "parallel",
    "set_aux_loss_scale",
    "update_selection_bias",
]
