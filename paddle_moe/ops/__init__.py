"""Routing and exchange operators, the same in dygraph, static programs and `to_static`."""

from .exchange import global_gather, global_scatter
from .routing import (
    assign_pos,
    limit_by_capacity,
    number_count,
    prune_gate_by_capacity,
    random_routing,
)

__all__ = [
    "assign_pos",
    "global_gather",
    "global_scatter",
    "limit_by_capacity",
    "number_count",
    "prune_gate_by_capacity",
    "random_routing",
]
