"""A product's operands, and the names by which the operators take them."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

# The names of each product's `data` and `bias`, as in custom_ops/bindings/weights.h.
ROUTER = ("Weight", "Bias")
UP = ("Up", "UpBias")
DOWN = ("Down", "DownBias")


class Weights(NamedTuple):
    """The operands of one product, beside its input.

    Attributes:
        data: `[experts, in, out]`; a router's is `[in, out]`.
        bias: `[experts, out]`, or None.
    """

    data: Tensor
    bias: Tensor | None = None

    def named(self, names: tuple[str, str]) -> dict[str, Tensor]:
        """Return the operands that are there, under a product's names."""
        data, bias = names
        return {data: self.data} if self.bias is None else {data: self.data, bias: self.bias}
