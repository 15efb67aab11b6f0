"""Tensors that move with a layer, but keep their type whatever it is cast to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn


class WithFixedBuffers(nn.Layer):
    """Keeps them out of Paddle's own buffers, which a parent layer casts without asking."""

    def __init__(self) -> None:
        super().__init__()
        self._fixed: dict[str, Tensor] = {}
        self._saved_names: list[str] = []

    def _add_fixed(self, name: str, size: int, value: float, dtype: str, *, saved: bool) -> None:
        if saved and not paddle.in_dynamic_mode():
            frozen = paddle.ParamAttr(initializer=nn.initializer.Constant(value), trainable=False)
            self._fixed[name] = self.create_parameter([size], frozen, dtype)
        else:
            self._fixed[name] = paddle.full([size], value, dtype)
        if saved:
            self._saved_names.append(name)

    def _find_fixed(self, name: str) -> Tensor | None:
        # Paddle 2.6's tracer fails on `get`.
        return self._fixed[name] if name in self._fixed else None  # noqa: SIM401

    def _apply(self, func: Callable[..., Tensor], device: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, *args, **kwargs)
        if device is not None:
            self._fixed = {name: func(t, device, None, True) for name, t in self._fixed.items()}

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        everything, prefix = include_non_persistable_buffer, structured_name_prefix
        state = super()._state_dict_impl(
            destination, include_sublayers, prefix, everything, *args, **kwargs
        )
        for name in self._fixed if everything else self._saved_names:
            state[prefix + name] = self._fixed[name]
        return state
