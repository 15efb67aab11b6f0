"""Random inputs, and the error of a layer's results on them. Needs neither framework."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import reference

from .shapes import Shape

Array = NDArray[Any]
WEIGHT_SCALE = 0.02


def decode(values: Array) -> Array:
    """Convert to float64; uint16 stands for bfloat16, as in Paddle."""
    if values.dtype == "uint16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64")


def random_layer(shape: Shape, dtype: str, held: int | None = None) -> dict[str, Array]:
    """Return an input, an output gradient and the parameters, of `held` experts or of all."""
    held = held or shape.experts
    tokens = (shape.tokens, shape.d_model)
    weights = {
        "router": (shape.d_model, shape.experts),
        "up_weight": (held, shape.d_model, shape.d_up),
        "down_weight": (held, shape.d_hidden, shape.d_model),
        "up_bias": (held, shape.d_up),
        "down_bias": (held, shape.d_model),
    }
    sizes = {"x": tokens, "y_grad": tokens} | weights
    return {
        name: np.resize(_noise(seed, WEIGHT_SCALE if name in weights else 1, dtype), size)
        for seed, (name, size) in enumerate(sizes.items())
        if not (shape.gated and "bias" in name)
    }


def relative_errors(
    shape: Shape, inputs: dict[str, Array], results: dict[str, Array], ids: Array | None = None
) -> dict[str, float]:
    """Compare the output "y", and gradients named as their inputs, with the float64 reference."""
    weights = {name: decode(values) for name, values in inputs.items()}
    x, y_grad = weights.pop("x"), weights.pop("y_grad")
    expected = reference.layer(x, weights, y_grad, 0, shape.activation, shape.top_k, True, 0, ids)
    return {
        name: float(np.linalg.norm(decode(value) - expected[name]) / np.linalg.norm(expected[name]))
        for name, value in results.items()
    }


@functools.cache
def _noise(seed: int, scale: float, dtype: str) -> Array:
    # Repeated to any size, which is quick. A prime length keeps the repeats from lining up.
    values = np.random.default_rng(seed).normal(0, scale, 4_000_037).astype("float32")
    if dtype == "bfloat16":
        return (values.view("uint32") >> 16).astype("uint16")
    return values.astype(dtype)
