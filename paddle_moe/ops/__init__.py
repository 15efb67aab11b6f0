"""Routing operators. The same calls work in dygraph, static programs and `to_static`."""

from .routing import (
    assign_pos,
    limit_by_capacity,
    number_count,
    prune_gate_by_capacity,
    random_routing,
)

__all__ = [
    "assign_pos",
    "limit_by_capacity",
    "number_count",
    "prune_gate_by_capacity",
    "random_routing",
]
