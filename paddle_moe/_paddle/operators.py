"""Calling a custom operator in dygraph, in a PIR program and in a legacy one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
from paddle.utils.cpp_extension.extension_utils import parse_op_info

from .modes import IS_PADDLE_3, in_legacy_program
from .tensors import dtype_name

# Takes the operator's name, its inputs and its attributes, in dygraph or in a PIR program.
run_custom_op = paddle._C_ops._run_custom_op if IS_PADDLE_3 else core.eager._run_custom_op


def register_operators(library: Path) -> None:
    """Make a library's operators known to dygraph, static programs and inference."""
    load_op_meta_info_and_register_op(str(library))


def append_op(name: str, inputs: Sequence[Any], attributes: Sequence[Any]) -> list[Tensor]:
    """Add a custom operator to the current program."""
    if in_legacy_program():
        return _append_legacy_op(name, inputs, attributes)
    # Else a parameter thawed after tracing would be handed the gradient that was left empty.
    inputs = [t.detach() if _is_frozen_parameter(t) else t for t in inputs]
    return run_custom_op(name, *inputs, *attributes)


def without_gradient(output: Tensor) -> Tensor:
    """Keep the backward pass away from the output of an operator that has no gradient."""
    output.stop_gradient = True
    if in_legacy_program():  # Its last operator is differentiated regardless.
        output = paddle.assign(output)
        output.stop_gradient = True
    return output


def keepable(optional: Tensor | None) -> Tensor | None:
    """Stand in for a missing input that a gradient operator keeps, since 2.6 crashes on that."""
    if IS_PADDLE_3 or optional is not None or not paddle.in_dynamic_mode():
        return optional
    return _empty_tensor()


@functools.cache
def _empty_tensor() -> Tensor:
    return paddle.to_tensor([], "float32", paddle.CPUPlace())


def _is_frozen_parameter(variable: Tensor | None) -> bool:
    return variable is not None and variable.persistable and variable.stop_gradient


def _append_legacy_op(name: str, inputs: Sequence[Any], attributes: Sequence[Any]) -> list[Tensor]:
    input_names, attribute_names, output_names = parse_op_info(name)
    helper = LayerHelper(name)
    outputs = [helper.create_variable(dtype="float32") for _ in output_names]  # Inferred below.
    given = {
        key: value for key, value in zip(input_names, inputs, strict=True) if value is not None
    }
    helper.append_op(
        type=name,
        inputs={key: _with_gradient(value) for key, value in given.items()},
        attrs=dict(zip(attribute_names, attributes, strict=True)),
        outputs=dict(zip(output_names, outputs, strict=True)),
    )
    return outputs


def _with_gradient(variable: Tensor) -> Tensor:
    # A legacy gradient operator fails unless each of its results has a variable to go to.
    is_weight = dtype_name(variable) in ("int8", "uint8")  # A quantised one.
    if not variable.stop_gradient or not (is_weight or "float" in dtype_name(variable)):
        return variable
    stand_in = variable.detach() if variable.persistable else paddle.assign(variable)
    stand_in.stop_gradient = stand_in.persistable = False
    return stand_in
