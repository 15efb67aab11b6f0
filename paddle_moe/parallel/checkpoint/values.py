"""Python values as JSON. What JSON would change becomes `{"$": kind, "value": ...}`."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from ..._paddle import arrays
from ..._paddle.generators import GeneratorState, fields_of, state_from
from .errors import CheckpointError

_KIND = "$"


def encode(name: str, value: Any) -> Any:
    """Return `value`, which errors call `name`. Tensors and arrays become lists of numbers."""
    if isinstance(value, Tensor):
        value = arrays.read(value)
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [encode(name, item) for item in value]
    if isinstance(value, tuple):
        return _tagged("tuple", encode(name, list(value)))
    if isinstance(value, dict):
        if all(isinstance(key, str) and key != _KIND for key in value):
            return {key: encode(name, item) for key, item in value.items()}
        return _tagged("dict", encode(name, list(map(list, value.items()))))
    if isinstance(value, GeneratorState):
        return _tagged("generator", fields_of(value))
    raise CheckpointError(f"{name} must fit JSON, but holds a {type(value).__name__}")


def decode(value: Any) -> Any:
    """Undo `encode`."""
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if _KIND not in value:
        return {key: decode(item) for key, item in value.items()}
    makers: dict[str, Any] = {"tuple": tuple, "dict": dict, "generator": state_from}
    return makers[value[_KIND]](decode(value["value"]))


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {_KIND: kind, "value": value}
