"""A product's operands, and the names by which the operators take them."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor


class ProductNames(NamedTuple):
    """The names of one product's `Weights`, as in custom_ops/bindings/weights.h."""

    data: str
    bias: str
    lora_a: str = ""
    lora_b: str = ""


ROUTER = ProductNames("Weight", "Bias")
UP = ProductNames("Up", "UpBias", "UpLoraA", "UpLoraB")
DOWN = ProductNames("Down", "DownBias", "DownLoraA", "DownLoraB")


class Weights(NamedTuple):
    """The operands of the product `input @ (data + lora_a @ lora_b) + bias`.

    Attributes:
        data: `[experts, in, out]`; a router's is `[in, out]`. Or quantised, as tiles.
        bias: `[experts, out]`, or None.
        lora_a: `[experts, in, rank]`, or None.
        lora_b: `[experts, rank, out]`, or None.
    """

    data: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None

    def named(self, names: ProductNames) -> dict[str, Tensor]:
        """Return the operands that are there, under a product's names."""
        operands = {names.data: self.data}
        if self.bias is not None:
            operands[names.bias] = self.bias
        if self.lora_a is not None:
            operands[names.lora_a], operands[names.lora_b] = self.lora_a, self.lora_b
        return operands


def is_quantized(data: Tensor) -> bool:
    """Say whether it holds tiles, as in custom_ops/kernels/quantized.h."""
    return len(data.shape) == 4
