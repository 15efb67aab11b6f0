"""Mixture-of-Experts for PaddlePaddle. Importing it registers its custom operators."""

from .build import requirements  # isort: skip  # noqa: F401
from . import moved, ops, paddleformers, parallel  # noqa: F401
from .experts import ExpertList, Experts, SharedExpertOptions
from .experts.fp8 import keep_fp8_weights
from .experts.lora import add_lora, merge_lora
from .experts.quantization import quantize
from .layer import MoE
from .ops.router import Routing
from .pretrained import export_pretrained
from .replay import record_routing, replay_routing
from .routing.aux_loss import set_aux_loss_scale
from .routing.monitor import RoutingMonitor, RoutingStats
from .routing.options import RouterOptions
from .routing.router import Router, update_selection_bias
from .upcycling import upcycle

__version__ = "0.2.0"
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
    "add_lora",
    "export_pretrained",
    "keep_fp8_weights",
    "merge_lora",
    "ops",
    "paddleformers",
    "parallel",
    "quantize",
    "record_routing",
    "replay_routing",
    "set_aux_loss_scale",
    "upcycle",
    "update_selection_bias",
]
