"""A say for a layer in its own state dict. Paddle tells it nothing when a parent loads one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor, nn

from .modes import callers

PLACEMENT = "placement"


class WithSavedPlacement(nn.Layer):
    """Has tensors that may need a record of where their rows belong, under the key `PLACEMENT`."""

    def _saved_placement(self) -> Tensor | None:
        """Return that record, if one is needed."""
        raise NotImplementedError

    def _before_load(self, incoming: Mapping[str, Any]) -> Callable[[], None] | None:
        """See its part of a state dict before any tensor changes. Raise if that does not fit.

        A function that this returns is called after each of its tensors has been overwritten.
        """
        raise NotImplementedError

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_for_trace, prefix = include_non_persistable_buffer, structured_name_prefix
        state = super()._state_dict_impl(
            destination, include_sublayers, prefix, is_for_trace, *args, **kwargs
        )
        if (loaded := _being_loaded()) is None:
            if not is_for_trace and (record := self._saved_placement()) is not None:
                state[prefix + PLACEMENT] = record
            return state
        keys = [key for key in loaded if isinstance(key, str) and key.startswith(prefix)]
        if finish := self._before_load({key.removeprefix(prefix): loaded[key] for key in keys}):
            for key in (key for key in keys if key in state or key == prefix + PLACEMENT):
                state[key] = _Target(state.get(key), loaded[key], finish)
        return state


class _Target:
    """Stands for a tensor, or for none, while Paddle loads a value into it."""

    def __init__(self, tensor: Tensor | None, value: Any, then: Callable[[], None]) -> None:
        self._tensor, self._then = tensor, then
        self.shape = (value if tensor is None else tensor).shape

    def set_value(self, value: Any) -> None:
        if self._tensor is not None:
            self._tensor.set_value(value)
        self._then()


def _being_loaded() -> Mapping[str, Any] | None:
    """Return the argument of `set_state_dict`, if that is what asks for the state dict."""
    frame = next(
        outer
        for inner, outer in itertools.pairwise(callers())
        if inner.f_code.co_name == "_state_dict_impl" != outer.f_code.co_name
    )
    is_paddles = frame.f_globals.get("__name__") == nn.Layer.__module__
    is_load = is_paddles and frame.f_code.co_name == "set_state_dict"
    return frame.f_locals["state_dict"] if is_load else None
