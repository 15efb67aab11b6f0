"""Which dispatcher a layer gets."""

from __future__ import annotations

from .all_to_all import AllToAllDispatcher
from .dispatcher import LOCAL, Dispatcher
from .pipeline import PipelinedDispatcher
from .placement import Placement


def dispatcher_for(placement: Placement, d_hidden: int | None) -> Dispatcher:
    """`d_hidden` is that of fused experts, and None for ones that run the user's code."""
    if not placement.is_spread:
        return LOCAL
    if d_hidden is None:
        return AllToAllDispatcher(placement, d_hidden)
    return PipelinedDispatcher(placement, d_hidden)
