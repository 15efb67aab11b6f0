"""A product's operands, and the names by which the operators take them."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

# The names of each product's `Weights`, as in custom_ops/bindings/weights.h.
ROUTER = ("Weight", "Bias")
UP = ("Up", "UpBias", "UpLoraA", "UpLoraB")
DOWN = ("Down", "DownBias", "DownLoraA", "DownLoraB")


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

    def named(self, names: tuple[str, ...]) -> dict[str, Tensor]:
        """Return the operands that are there, under a product's names."""
        if self.bias is None and self.lora_a is None:  # The usual call, in less of the host's time.
            return {names[0]: self.data}
        return {name: given for name, given in zip(names, self, strict=False) if given is not None}


def is_quantized(data: Tensor) -> bool:
    """Say whether it holds tiles, as in custom_ops/kernels/quantized.h."""
    return len(data.shape) == 4
