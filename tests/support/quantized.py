"""Quantised weights in float64, read one by one as kernels/quantized.h describes them."""

import numpy as np

from paddle_moe import add_lora, quantize

from . import Case, to_float64

FORMATS = ("fp8", "int8", "int4", "mxfp4")
LORA_SCALE = 1.5
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array(
    [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)],
)


def expanded(tiles, format):
    """`[experts, in, out]` from a state dict's tensor."""
    tiles = tiles.numpy().view("uint8")
    bits = 8 if format.endswith("8") else 4
    k, n = np.indices((64, 64))
    lane, pair = n % 8 * 4 + k % 8 // 2, k // 8 * 2 + n % 16 // 8
    word, within = np.divmod(pair, 16 // bits)
    vector = n // 16 * (bits // 4) + word // 4
    bit = ((vector * 32 + lane) * 4 + word % 4) * 32 + k % 2 * 16 + within * bits
    codes = (tiles[..., bit // 8] >> bit % 8 & 2**bits - 1).astype(int)
    negative, size = np.divmod(codes, 2 ** (bits - 1))
    scales = np.ascontiguousarray(tiles[..., 512 * bits :])
    half_word = (n % 8 * 4 + n // 16) * 2 + n % 16 // 8
    if format == "fp8":
        values = (1 - 2 * negative) * E4M3[size] * scales.view("float32")[..., n // 16]
    elif format == "mxfp4":
        powers = scales[..., 2 * half_word + k // 32].astype(int) - 127
        values = (1 - 2 * negative) * E2M1[size] * 2.0**powers
    else:
        factors = (scales.view("uint16").astype("uint32") << 16).view("float32")[..., half_word]
        values = (codes - negative * 2**bits) * factors.astype(float)
    count, outputs, inputs = tiles.shape[:3]
    return values.transpose(0, 2, 3, 1, 4).reshape(count, 64 * inputs, 64 * outputs)


def matrices_of(experts):
    state = experts.state_dict()
    return {
        name: expanded(state[f"{name}_{experts.format}"], experts.format)
        for name in ("up_weight", "down_weight")
    }


class QuantizedCase(Case):
    """With a rank, it has random adapters too."""

    def __init__(self, backend, format, tokens=50, sizes=(128, 64, 6, 2), rank=0, **kwargs):
        super().__init__(backend, tokens, sizes, **kwargs)
        self.original = super().weights()
        quantize(self.moe, format)
        self.matrices = matrices_of(self.moe.experts)
        self.parameters = {k: p for k, p in self.parameters.items() if k not in self.matrices}
        self.products = ("up", "down") if rank else ()
        if rank:
            add_lora(self.moe, rank, scale=LORA_SCALE)
        if backend.dtype == "float64":
            self.moe.to(dtype="float64")
        for name, factor in self.moe.experts.named_parameters():
            if "lora" in name:
                values = self.random(factor.shape, factor.shape[1] ** -0.5 * 0.7)
                factor.copy_(values.astype(factor.dtype), True)
                self.parameters[name] = factor

    def factors(self, product):
        return (to_float64(self.parameters[f"{product}_lora.{name}"]) for name in "ab")

    def weights(self):
        weights = super().weights() | self.matrices
        for product in self.products:
            a, b = self.factors(product)
            weights[f"{product}_weight"] = weights[f"{product}_weight"] + LORA_SCALE * a @ b
        return weights

    def expected(self):
        out = super().expected()
        for product in self.products:
            (a, b), grad = self.factors(product), LORA_SCALE * out[f"{product}_weight"]
            out[f"{product}_lora.a"] = grad @ b.swapaxes(1, 2)
            out[f"{product}_lora.b"] = a.swapaxes(1, 2) @ grad
        return out
