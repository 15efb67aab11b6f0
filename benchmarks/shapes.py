"""The layer shapes that are measured."""

from typing import NamedTuple


class Shape(NamedTuple):
    """One layer and its batch."""

    tokens: int
    d_model: int
    d_hidden: int
    experts: int
    top_k: int
    gated: bool = True  # SwiGLU without biases; otherwise GELU with biases.
    trains: bool = True

    @property
    def activation(self) -> str:
        return "swiglu" if self.gated else "gelu"

    @property
    def d_up(self) -> int:
        return self.d_hidden * (2 if self.gated else 1)

    @property
    def flops(self) -> int:
        """Of the experts' products in one step; backward costs twice what forward does."""
        forward = 2 * self.tokens * self.top_k * self.d_model * (self.d_up + self.d_hidden)
        return 3 * forward if self.trains else forward


STANDING = {
    "classic": Shape(4096, 1024, 4096, 64, 2, gated=False),
    "fine": Shape(24576, 1536, 256, 128, 8),
    "qwen3": Shape(16384, 2048, 768, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "decode": Shape(64, 2048, 768, 128, 8, trains=False),
}
# Nothing was tuned on these.
FURTHER = {
    "granite": Shape(16384, 1024, 512, 32, 8),
    "olmoe": Shape(16384, 2048, 1024, 64, 8),
    "deepseek-v2-lite": Shape(16384, 2048, 1408, 64, 6),
    "deepseek": Shape(8192, 7168, 2048, 32, 8),  # As much as one of eight ranks has of V3.
}
SHAPES = STANDING | FURTHER
# Small enough to compare every element with float64.
ACCURACY = Shape(1024, 1024, 512, 16, 4)
