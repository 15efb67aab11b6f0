"""What optimizers and schedules keep in plain attributes, and leave out of their state dicts.

An attribute that only `__init__` assigns is a setting, which is the script's. One that another
method assigns is state, such as a count of steps.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.incubate import LookAhead
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from ..._paddle.optimizers import look_ahead_steps, parameters_of, set_look_ahead_steps, slots_of
from .errors import CheckpointError

_LOOK_AHEAD_STEPS = "steps of LookAhead"


def counters_of(owner: Optimizer | LRScheduler) -> dict[str, Any]:
    """Return its state, by attribute."""
    counters = {name: _plain(owner, name, vars(owner)[name]) for name in _counter_names(owner)}
    if isinstance(owner, LookAhead):
        counters[_LOOK_AHEAD_STEPS] = look_ahead_steps(owner)
    return counters


def set_counters(owner: Optimizer | LRScheduler, counters: dict[str, Any]) -> None:
    """Undo `counters_of`."""
    for name in set(_counter_names(owner)) - counters.keys():
        delattr(owner, name)
    for name, value in counters.items():
        if name == _LOOK_AHEAD_STEPS:
            set_look_ahead_steps(owner, value)
        elif name in _assigned(type(owner).__mro__):
            setattr(owner, name, value)


def require_no_other_state(optimizer: Optimizer) -> None:
    """Refuse a subclass that keeps tensors, or anything for each parameter, outside its slots."""
    if attribute := other_state(optimizer):
        raise CheckpointError(
            f"{attribute} holds state outside the optimizer's accumulators, which a checkpoint "
            "would lose"
        )


def other_state(optimizer: Optimizer) -> str | None:
    """Name the first attribute that does, if there is one."""
    if not (names := _own_names(optimizer, with_settings=True)):
        return None
    parameters = parameters_of(optimizer)
    saved = set(map(id, _leaves([parameters, [slots_of(optimizer, p) for p in parameters]])))
    handles = {handle for p in parameters for handle in (p.name, id(p))}
    for name in sorted(names & vars(optimizer).keys()):
        value = vars(optimizer)[name]
        tensors = (leaf for leaf in _leaves(value) if isinstance(leaf, Tensor | np.ndarray))
        keys = value if isinstance(value, dict) else ()
        if any(id(tensor) not in saved for tensor in tensors) or any(
            isinstance(key, Tensor) or key in handles for key in keys
        ):
            return f"{type(optimizer).__name__}.{name}"
    return None


def _counter_names(owner: Optimizer | LRScheduler) -> list[str]:
    if isinstance(owner, Optimizer):
        names = _own_names(owner, with_settings=False)
    else:
        names = _assigned(type(owner).__mro__) - {"keys"}  # Those of the state dict.
    return [name for name, value in vars(owner).items() if name in names and not callable(value)]


def _own_names(optimizer: Optimizer, *, with_settings: bool) -> set[str]:
    """Return the attributes that a subclass adds. Paddle's own optimizers keep state in slots."""
    classes = type(optimizer).__mro__
    paddles = [kind for kind in classes if kind.__module__.startswith("paddle.")]
    own = _assigned((kind for kind in classes if kind not in paddles), with_settings)
    return own and own - _assigned(paddles, with_settings=True)


def _assigned(classes: Iterable[type], with_settings: bool = False) -> set[str]:
    return {
        instruction.argval
        for kind in classes
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and (with_settings or name != "__init__")
        for instruction in dis.get_instructions(inspect.unwrap(method))
        if instruction.opname == "STORE_ATTR"
    }


def _plain(owner: object, name: str, value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray) and value.size == 1:  # The best loss so far.
        return value.item()
    if any(isinstance(leaf, Tensor | np.ndarray) for leaf in _leaves(value)):
        raise CheckpointError(f"{type(owner).__name__}.{name} holds tensors, which are not saved")
    return value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
