"""Calling the library's operators by the names in their own descriptions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from .._paddle.operators import append_op, run_custom_op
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
        self._names = frozenset(self._inputs + self._attributes)

    def __call__(self, **arguments: Any) -> dict[str, Tensor]:
        """An optional input may be None, or left out."""
        if not self._names.issuperset(arguments):
            raise TypeError(f"{self._op_type} takes no {', '.join(set(arguments) - self._names)}")
        inputs = list(map(arguments.get, self._inputs))
        attributes = list(map(arguments.__getitem__, self._attributes))
        if paddle.in_dynamic_mode():
            self._prepare_for_recording(inputs)
            outputs = run_custom_op(self._op_type, *inputs, *attributes)
        else:
            native.take_inference_error()  # One may be left from a program that failed to run.
            outputs = append_op(self._op_type, inputs, attributes)
            if error := native.take_inference_error():
                raise ValueError(error)
        return dict(zip(self._outputs, outputs, strict=False))

    def wanted_grads(self, inputs: Mapping[str, Tensor], activations: tuple[str, ...]) -> int:
        """Return the attribute that tells the gradient operator which results are wanted."""
        # While a program is being built, an activation's gradient can still be asked for later.
        always = () if paddle.in_dynamic_mode() else activations
        wanted = [name for name, t in inputs.items() if name in always or not t.stop_gradient]
        return native.encode_wanted(self._differentiated, wanted)

    def _prepare_for_recording(self, inputs: list[Any]) -> None:
        # Paddle records a custom operator even under `no_grad`. And it waits for good for the
        # gradient of any input that asks for one, as ids from `paddle.topk` do, and then silently
        # leaves out all that lies behind it.
        recorded = self._differentiated if paddle.is_grad_enabled() else ()
        for at, given in enumerate(inputs):
            if given is None:
                continue
            is_list = type(given) is list
            tensors = given if is_list else [given]
            if any(map(Tensor.is_dist, tensors)):
                raise TypeError(_AUTO_PARALLEL)
            if self._inputs[at] not in recorded:
                tensors = [t if t.stop_gradient else t.detach() for t in tensors]
                inputs[at] = tensors if is_list else tensors[0]
