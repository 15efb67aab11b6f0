"""The state of a random generator, as `paddle.get_rng_state` returns it, in plain numbers."""

from __future__ import annotations

from typing import Any

from paddle.base import core

GeneratorState = core.GeneratorState

_CPU = -1
_WITHOUT_ENGINE = 3  # The device, the seed and the offset: all that a GPU's generator uses.


def fields_of(state: Any) -> list[Any]:
    """Return all that decides its next numbers."""
    return _complete(list(state.__getstate__()))


def state_from(fields: list[Any]) -> Any:
    """Undo `fields_of`, also that of a Paddle with more or fewer fields."""
    own = core.default_cpu_generator().get_state().__getstate__()
    state = GeneratorState.__new__(GeneratorState)
    state.__setstate__(tuple(_complete([*fields, *own[len(fields) :]][: len(own)])))
    return state


def _complete(fields: list[Any]) -> list[Any]:
    if fields[0] == _CPU and len(fields) == _WITHOUT_ENGINE:
        raise ValueError(
            "this Paddle cannot store or restore the state of its CPU generator: keep a seed "
            "instead, and call paddle.seed"
        )
    return fields
