"""A layer's own sublayers, under every name that it has for them."""

from __future__ import annotations

from paddle import nn


def children_of(layer: nn.Layer) -> dict[str, nn.Layer]:
    """Return them by name. `named_children` leaves out a second name for the same one."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}
