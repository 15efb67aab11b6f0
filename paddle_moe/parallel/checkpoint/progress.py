"""How far an optimizer, its schedule and a loss scaler have come: all but the tensors."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from ..._paddle.optimizers import schedule_of, unwrapped, with_inner
from .counters import counters_of, require_no_other_state, set_counters
from .errors import CheckpointError
from .values import decode, encode

# By name, since not every Paddle has each of them.
_STATE_OUT_OF_REACH = (
    "LBFGS",
    "DistributedFusedLamb",
    "GroupShardedOptimizerStage2",
    "RecomputeOptimizer",
)


class Progress:
    """That of one rank, which is the same on all.

    Attributes:
        optimizers: The plain one, and any within it; or none.
    """

    def __init__(self, optimizer: Any, scaler: Any) -> None:
        if not isinstance(scaler, paddle.amp.AmpScaler | None):
            raise TypeError(f"scaler must be a paddle.amp.GradScaler or None, got {scaler!r}")
        self.optimizers = [] if optimizer is None else _within_reach(optimizer)
        self._schedules = _with_nested(schedule_of(self.optimizers[-1])) if self.optimizers else []
        self._scaler = scaler if scaler is not None and scaler.is_enable() else None
        self._owners = [*self.optimizers, *self._schedules]

    def kinds(self) -> dict[str, str | None]:
        """Name what there is."""
        return {
            "optimizer": _kind(self.optimizers),
            "schedule": _kind(self._schedules),
            "scaler": self._scaler and "a scaler",
        }

    def state(self) -> dict[str, Any]:
        """Return the manifest's entries."""
        return {name: encode(name, value) for name, value in self._state().items()}

    def fitted(self, saved: dict[str, Any], folder: object) -> dict[str, Any]:
        """Return the manifest's entries for `set_on_trial`, or raise if they do not fit."""
        own = self.kinds()
        for name, kind in (("optimizer", "optimizer"), ("schedule", "schedule_kind")):
            # Version 1 does not name its schedule.
            then = None if saved[name] is None else saved.get(kind, own[name])
            if own[name] is not None and own[name] != then:
                raise CheckpointError(
                    f"the {name} is {own[name]}, but {folder} holds the state of {then or 'none'}"
                )
        if self.optimizers and not self._schedules and saved["schedule"] is not None:
            _warn(f"{folder} holds a learning-rate schedule, but the optimizer's rate is constant")
        if self._scaler is not None and saved["scaler"] is None:
            _warn(f"{folder} holds no loss scale, so the scaler keeps its own")
        if "counters" not in saved and (lost := self._beyond_state_dicts()):
            _warn(f"{folder} is of format version 1, which did not keep {', '.join(lost)}")
        return {name: decode(saved.get(name)) for name in ("schedule", "scaler", "counters")}

    @contextmanager
    def set_on_trial(self, state: dict[str, Any]) -> Iterator[None]:
        """Set the state, and put the old one back if that or the body fails."""
        before = copy.deepcopy(self._state())
        try:
            self._set(state)
            yield
        except BaseException:
            self._set(before)
            raise

    def _state(self) -> dict[str, Any]:
        return {
            "optimizer": _kind(self.optimizers),
            "schedule_kind": _kind(self._schedules),
            "schedule": self._schedules[0].state_dict() if self._schedules else None,
            "scaler": self._scaler and self._scaler.state_dict(),
            "counters": list(map(counters_of, self._owners)),
        }

    def _set(self, state: dict[str, Any]) -> None:
        if self._schedules:
            self._schedules[0].set_state_dict(state["schedule"])
        # The optimizers come first, so a saved schedule for which there is no place is left over.
        for owner, counters in zip(self._owners, state["counters"] or (), strict=False):
            set_counters(owner, counters)
        if self._scaler is not None and state["scaler"] is not None:
            self._scaler.load_state_dict(state["scaler"])

    def _beyond_state_dicts(self) -> list[str]:
        return [
            f"{type(owner).__name__}.{name}"
            for owner in self._owners
            for name in counters_of(owner)
            if isinstance(owner, Optimizer) or name not in owner.state_dict()
        ]


def _within_reach(optimizer: Any) -> list[Optimizer]:
    optimizers = with_inner(unwrapped(optimizer))
    for each in optimizers:
        for kind in type(each).__mro__:
            if kind.__name__ in _STATE_OUT_OF_REACH:
                raise CheckpointError(
                    f"{kind.__name__} keeps its state in a way that a checkpoint cannot hold: pass "
                    "no optimizer, and save its state_dict() yourself"
                )
        require_no_other_state(each)
    if len(optimizers) > 1 and not paddle.in_dynamic_mode():
        raise CheckpointError(f"{type(optimizers[0]).__name__} can be saved in dygraph mode only")
    return optimizers


def _with_nested(value: Any) -> list[LRScheduler]:
    if isinstance(value, LRScheduler):
        return [value, *_with_nested(list(vars(value).values()))]
    items = value if isinstance(value, list | tuple) else ()
    return [schedule for item in items for schedule in _with_nested(item)]


def _kind(owners: list[Any]) -> str | None:
    return " of ".join(type(owner).__name__ for owner in owners) or None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
