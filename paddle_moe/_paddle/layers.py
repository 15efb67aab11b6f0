"""Bases for layers that need more than `nn.Layer` offers, and questions about any layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from .modes import IS_PADDLE_3, is_called_from


class WithFixedBuffers(nn.Layer):
    """Has tensors that move with it, but keep their type whatever it is cast to.

    They stay out of Paddle's own buffers, which a parent layer casts without asking.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fixed: dict[str, Tensor] = {}
        self._saved_names: list[str] = []
        self._keeps_its_type = False

    def _add_fixed(self, name: str, size: int, value: float, dtype: str, *, saved: bool) -> None:
        if saved and not paddle.in_dynamic_mode():
            frozen = paddle.ParamAttr(initializer=nn.initializer.Constant(value), trainable=False)
            self._fixed[name] = self.create_parameter([size], frozen, dtype)
        else:
            self._fixed[name] = paddle.full([size], value, dtype)
        if saved:
            self._saved_names.append(name)

    def _hold_fixed(self, name: str, tensor: Tensor) -> None:
        self._fixed[name] = tensor
        self._saved_names.append(name)

    def _drop_fixed(self, name: str) -> None:
        self._fixed.pop(name, None)
        self._saved_names = [saved for saved in self._saved_names if saved != name]

    def _find_fixed(self, name: str) -> Tensor | None:
        # Paddle 2.6's tracer fails on `get`.
        return self._fixed[name] if name in self._fixed else None  # noqa: SIM401

    def _keep_type(self, keeps: bool) -> None:
        """Exempt the parameters too from `paddle.amp.decorate` and from `to`, or stop doing so."""
        if keeps != self._keeps_its_type:
            self._keeps_its_type, self._cast_to_low_precision = keeps, not keeps

    def _apply(
        self, func: Callable[..., Tensor], device: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._apply(func, device, None if self._keeps_its_type else dtype, *args, **kwargs)
        if device is not None:
            self._fixed = {name: func(t, device, None, True) for name, t in self._fixed.items()}

    def _obtain_parameters_buffers(
        self, destination: Any = None, include_sublayers: bool = True, prefix: str = ""
    ) -> Any:
        # What Paddle's wrappers broadcast.
        state = super()._obtain_parameters_buffers(destination, include_sublayers, prefix)
        state.update({prefix + name: self._fixed[name] for name in self._saved_names})
        return state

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


class WithRankLocalState(nn.Layer):
    """May have tensors that differ between ranks, which Paddle's wrappers must not copy over."""

    def __init__(self, differs_between_ranks: bool) -> None:
        super().__init__()
        self._differs_between_ranks = differs_between_ranks

    def _keep_apart(self) -> None:
        if self._differs_between_ranks:
            for tensor in (*super()._obtain_parameters_buffers().values(), *self.buffers()):
                if isinstance(tensor, Tensor) and hasattr(tensor, "__dict__"):
                    tensor.no_sync = True

    def _obtain_parameters_buffers(self, destination: Any = None, *args: Any, **kwargs: Any) -> Any:
        # The wrappers call this before they broadcast, which catches tensors that were added late.
        self._keep_apart()
        # 2.6's plain tensors take no mark, so there the broadcast must not see them at all.
        if self._hides_from("sync_params_buffers"):
            return destination or {}
        return super()._obtain_parameters_buffers(destination, *args, **kwargs)

    def named_sublayers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Layer]]:
        """As for any Layer."""
        # 2.6's DataParallel fails on a parameter with `no_sync` while it lists them.
        if not self._hides_from("init_reducer"):
            yield from super().named_sublayers(*args, **kwargs)

    def _hides_from(self, function: str) -> bool:
        hides = self._differs_between_ranks and not IS_PADDLE_3
        return hides and is_called_from("paddle.distributed.parallel", function)


def state_of(layer: nn.Layer) -> dict[str, Tensor]:
    """Return the very tensors of its state dict, which a hook on that might replace by copies."""
    return dict(layer._obtain_parameters_buffers())


def parameter(layer: nn.Layer, name: str) -> Tensor:
    """As `getattr`, which takes a Layer microseconds. Traced code needs Paddle's own way."""
    own = layer._parameters
    return own[name] if name in own and paddle.in_dynamic_mode() else getattr(layer, name)


def sublayer(layer: nn.Layer, name: str) -> nn.Layer:
    """Likewise."""
    own = layer._sub_layers
    return own[name] if name in own else getattr(layer, name)


def children_of(layer: nn.Layer) -> dict[str, nn.Layer]:
    """Return them by name. `named_children` leaves out a second name for the same one."""
    return {name: child for name, child in layer._sub_layers.items() if child is not None}


def runs_only(layer: nn.Layer, forward: Callable[..., Any]) -> bool:
    """Say whether a call of `layer` would run the function `forward`, and nothing else."""
    if len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) > 0:
        return False
    is_called_plainly = type(layer).__call__ is nn.Layer.__call__
    return is_called_plainly and getattr(layer.forward, "__func__", None) is forward


def is_approximate(activation: object) -> bool:
    """Say whether this is a GELU layer in its tanh form."""
    return getattr(activation, "_approximate", False) not in (False, "none")
