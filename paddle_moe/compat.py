"""The one module that knows how Paddle 2.6 and Paddle 3 differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import paddle
from paddle.base import core, framework
from paddle.base.data_feeder import convert_dtype
from paddle.base.layer_helper import LayerHelper
from paddle.utils.cpp_extension.extension_utils import parse_op_info

Function = TypeVar("Function", bound=Callable[..., Any])

IS_PADDLE_3 = not paddle.__version__.startswith("2.")
TENSOR_TYPES = (
    paddle.Tensor,
    framework.Variable,
    paddle.pir.Value if IS_PADDLE_3 else paddle.pir.OpResult,
)


def same_in_every_mode(function: Function) -> Function:
    """Tell `to_static` to call `function` as it calls Paddle's own, and not to translate it."""
    if IS_PADDLE_3:
        from paddle.jit.marker import unified

        return unified(function)
    from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

    paddle_api_list.append(function)
    paddle.jit.not_to_static(function)
    return function


def call_op(name: str, inputs: Sequence[Any], attributes: Sequence[Any]) -> list[paddle.Tensor]:
    """Run a custom operator, or add it to the current program."""
    if not paddle.in_dynamic_mode():
        if _in_legacy_program():
            return _append_legacy_op(name, inputs, attributes)
        # Else a parameter thawed after tracing would be handed the gradient that was left empty.
        inputs = [t.detach() if _is_frozen_parameter(t) else t for t in inputs]
    run = paddle._C_ops._run_custom_op if IS_PADDLE_3 else core.eager._run_custom_op
    return run(name, *inputs, *attributes)


def without_gradient(output: paddle.Tensor) -> paddle.Tensor:
    """Keep the backward pass away from the output of an operator that has no gradient."""
    output.stop_gradient = True
    if _in_legacy_program():  # Its last operator is differentiated regardless.
        output = paddle.assign(output)
        output.stop_gradient = True
    return output


def _is_frozen_parameter(variable: paddle.Tensor | None) -> bool:
    return variable is not None and variable.persistable and variable.stop_gradient


def _in_legacy_program() -> bool:
    return not (framework.in_dynamic_or_pir_mode() if IS_PADDLE_3 else paddle.in_dynamic_mode())


def _append_legacy_op(
    name: str, inputs: Sequence[Any], attributes: Sequence[Any]
) -> list[paddle.Tensor]:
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


def _with_gradient(variable: paddle.Tensor) -> paddle.Tensor:
    # A legacy gradient operator fails unless each of its results has a variable to go to.
    if not variable.stop_gradient or "float" not in dtype_name(variable):
        return variable
    stand_in = variable.detach() if variable.persistable else paddle.assign(variable)
    stand_in.stop_gradient = stand_in.persistable = False
    return stand_in


def dtype_name(tensor: paddle.Tensor) -> str:
    """Return "float32", "bfloat16" and so on, in any mode."""
    name = convert_dtype(tensor.dtype)
    return "bfloat16" if name == "uint16" else name


def autocast_dtype() -> str | None:
    """Return the type that `paddle.amp.auto_cast` now gives matrix products, if it is on."""
    state = core._get_amp_attrs() if IS_PADDLE_3 else framework._dygraph_tracer()
    # The type is float32 whenever it is off, and is quicker to read than the level.
    if state is None or state._amp_dtype == "float32" or state._amp_level == core.AmpLevel.O0:
        return None
    return state._amp_dtype
