"""Telling an activation by its values, since models name theirs in many ways, or not at all."""

from __future__ import annotations

import functools

import paddle
from paddle import Tensor
from paddle.nn import functional

# Each function, its name in `Experts`, and that of its gated form.
_KNOWN = (
    (functional.silu, "silu", "swiglu"),
    (functional.gelu, "gelu", "geglu"),
    (functools.partial(functional.gelu, approximate=True), "gelu_tanh", "geglu_tanh"),
    (functional.relu, "relu", None),
    (lambda x: functional.relu(x).square(), "relu2", None),
)


def sample_points(width: int) -> Tensor:
    """Return float32 `[1, tokens, width]`: dense where the GELUs differ, and past any clamp."""
    tokens = -(-256 // width)
    return paddle.linspace(-6, 6, tokens * width, "float32").sinh().reshape([1, tokens, width])


def activation_name(result: object, x: Tensor, up: Tensor | None = None) -> str | None:
    """Name the activation that makes `result` of `x`, or the gated one of `x` and `up`, if any."""
    if not isinstance(result, Tensor) or result.shape != x.shape:
        return None
    found = result.astype("float32") if up is None else result.astype("float32") / up
    for function, plain, gated in _KNOWN:
        if paddle.allclose(found, function(x), rtol=1e-5, atol=1e-5):
            return plain if up is None else gated
    return None
