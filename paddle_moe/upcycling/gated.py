"""Finding out what a gated block's `forward` computes, by running it on stand-ins for its products.

Its own weights would not do: small or 16-bit ones hide the difference between two activations.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import paddle
from paddle import Tensor, nn

from .._paddle.layers import children_of
from .activations import activation_name, sample_points

_FORMULA = "down_proj(activation(gate_proj(x)) * up_proj(x))"


class _StandIn(nn.Layer):
    """Gives a fixed result, and keeps its input."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result
        self.given: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.given.append(x.clone())
        return self.result.clone()


def gated_activation(block: nn.Layer, ups: list[nn.Linear], down: nn.Linear) -> str:
    """Name its activation, or raise ValueError if it does more than an expert, in either mode."""
    found = {_try_out(block, ups, down, training) for training in (False, True)}
    if len(found) > 1 or (name := found.pop()) is None:
        raise ValueError(f"it does not compute just {_FORMULA} with SiLU or GELU")
    return name


def _try_out(block: nn.Layer, ups: list[nn.Linear], down: nn.Linear, training: bool) -> str | None:
    d_hidden, d_model = down.weight.shape
    gate = sample_points(d_hidden)
    up = paddle.where(gate > 0, -gate - 1, 1 - gate)  # Of both signs, large, and never 0.
    x = paddle.linspace(-200, 300, gate.shape[1] * d_model, "float32").reshape([1, -1, d_model])
    results = [gate, up] if len(ups) == 2 else [paddle.concat([gate, up], axis=-1)]
    firsts, last = [_StandIn(result) for result in results], _StandIn(x.cos() * 400)
    stand_ins = dict(zip(map(id, (*ups, down)), (*firsts, last), strict=True))
    try:
        with _with_stand_ins(block, stand_ins, training):
            y = block(x.clone())
    except Exception as error:
        raise ValueError(f"it cannot be followed as {_FORMULA}: {error!r}") from error
    if any(len(stand_in.given) != 1 for stand_in in stand_ins.values()):
        return None
    if not (_is_same(y, last.result) and all(_is_same(first.given[0], x) for first in firsts)):
        return None
    return activation_name(last.given[0], gate, up)


def _is_same(found: object, expected: Tensor) -> bool:
    has_its_shape = isinstance(found, Tensor) and found.shape == expected.shape
    return has_its_shape and bool(paddle.allclose(paddle.cast(found, "float32"), expected))


@contextlib.contextmanager
def _with_stand_ins(
    block: nn.Layer, stand_ins: dict[int, _StandIn], training: bool
) -> Iterator[None]:
    children = children_of(block)
    modes = [(layer, layer.training) for layer in block.sublayers(include_self=True)]
    try:
        for layer, _ in modes:
            layer.training = training
        for key, child in children.items():
            block.add_sublayer(key, stand_ins.get(id(child), child))
        yield
    finally:
        for key, child in children.items():
            block.add_sublayer(key, child)
        for layer, was_training in modes:
            layer.training = was_training
