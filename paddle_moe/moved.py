"""Keeps the modules that defined an exported name in an earlier release importable."""

import importlib
import sys

_NOW_IN = {
    "aux_loss": "routing.aux_loss",
    "expert_list": "experts.listed",
    "monitor": "routing.monitor",
    "ops.fused": "ops.router",
    "parallel.checkpoint_files": "parallel.checkpoint.files",
    "router": "routing.router",
    "router_options": "routing.options",
    "shared_expert": "experts.shared",
}

for old, new in _NOW_IN.items():
    module = sys.modules[f"{__package__}.{old}"] = importlib.import_module(f".{new}", __package__)
    parent, _, name = f"{__package__}.{old}".rpartition(".")
    setattr(sys.modules[parent], name, module)
