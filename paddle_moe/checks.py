"""Checks on Python arguments. The operators themselves check shapes, types and devices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection

from paddle import nn

from ._paddle.tensors import TENSOR_TYPES


def require_tensors(**arguments: object) -> None:
    """Raise TypeError unless each argument is a tensor."""
    for name, value in arguments.items():
        if not isinstance(value, TENSOR_TYPES):
            raise TypeError(f"{name} must be a Paddle tensor, got {type(value).__name__}")


def require_layer(name: str, value: object) -> None:
    """Raise TypeError unless `value` is a Layer."""
    if not isinstance(value, nn.Layer):
        raise TypeError(f"{name} must be a paddle.nn.Layer, got {type(value).__name__}")


def require_count(name: str, value: object, limit: int) -> int:
    """Return `value` as an int from 1 to `limit`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be between 1 and {limit}, got {value}")
    return int(value)


def require_factor(name: str, value: object) -> float:
    """Return `value` as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def require_flag(name: str, value: object) -> bool:
    """Return `value` if it is a bool."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value
