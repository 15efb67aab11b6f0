"""Calling the library's operators by the names in their own descriptions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.operators import append_op, run_custom_op
from .._paddle.tensors import contiguous
from .library import native

_DESCRIPTIONS = native.describe_operators()
_AUTO_PARALLEL = (
    "paddle_moe does not support auto-parallel tensors (those of shard_tensor and shard_layer); "
    "spread the experts with ep_group and parallel.prepare instead"
)


class Operator:
    """Takes its inputs and attributes as keywords, and returns its outputs by name.

    It runs at once in dygraph, and is otherwise added to the current program.
    """

    def __init__(self, name: str) -> None:
        description = _DESCRIPTIONS[name]
        self._op_type = f"paddle_moe_{name}"
        self._inputs, self._attributes, self._outputs, self._differentiated = (
            [re.split("[@:]", declared)[0] for declared in description[part]]
            for part in ("inputs", "attributes", "outputs", "differentiated")
        )
        self._in_order = dict.fromkeys(self._inputs + self._attributes)
        self._call_directly = description["call_directly"]  # Only dygraph's own have that.

    def __call__(self, **given: Any) -> dict[str, Tensor]:
        """An optional input may be None, or left out."""
        if paddle.in_dynamic_mode():
            outputs = self.run_now(given, paddle.is_grad_enabled())
        else:
            outputs = self._append(self._in_order | given)
        return dict(zip(self._outputs, outputs, strict=False))

    def run_now(self, given: dict[str, Any], records: bool) -> list[Tensor]:
        """The same in dygraph, in less of the host's time. `records` is `is_grad_enabled()`."""
        arguments = self._in_order | given
        if len(arguments) > len(self._in_order):
            raise self._unknown(given)
        recorded = self._differentiated if records else ()
        is_direct = not recorded and self._call_directly is not None
        # Paddle records a custom operator even under `no_grad`. And it waits for good for the
        # gradient of any input that asks for one, as ids from `paddle.topk` do, and then silently
        # leaves out all that lies behind it.
        prepared = contiguous if is_direct else _detached
        for name in self._inputs:
            if (tensors := arguments[name]) is None:
                continue
            is_list = type(tensors) is list
            for tensor in tensors if is_list else (tensors,):
                if tensor.is_dist():
                    raise TypeError(_AUTO_PARALLEL)
            if name not in recorded:
                arguments[name] = [*map(prepared, tensors)] if is_list else prepared(tensors)
        if is_direct:
            return self._call_directly(arguments)
        return run_custom_op(self._op_type, *arguments.values())

    def wanted_grads(self, inputs: Mapping[str, Tensor], activations: tuple[str, ...]) -> int:
        """Return the attribute that tells the gradient operator which results are wanted."""
        # While a program is being built, an activation's gradient can still be asked for later.
        always = () if paddle.in_dynamic_mode() else activations
        wanted = [name for name, t in inputs.items() if name in always or not t.stop_gradient]
        return native.encode_wanted(self._differentiated, wanted)

    def _append(self, arguments: dict[str, Any]) -> list[Tensor]:
        if len(arguments) > len(self._in_order):
            raise self._unknown(arguments)
        native.take_inference_error()  # One may be left from a program that failed to run.
        inputs = [arguments[name] for name in self._inputs]
        outputs = append_op(self._op_type, inputs, [arguments[name] for name in self._attributes])
        if error := native.take_inference_error():
            raise ValueError(error)
        return outputs

    def _unknown(self, given: dict[str, Any]) -> TypeError:
        return TypeError(f"{self._op_type} takes no {', '.join(given.keys() - self._in_order)}")


def _detached(tensor: Tensor) -> Tensor:
    return tensor if tensor.stop_gradient else tensor.detach()
