"""The one module that knows how Paddle's versions differ."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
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
    if not paddle.__version__.startswith(("2.", "3.0.")):
        from paddle.jit.marker import unified

        return unified(function)
    from paddle.jit.sot.utils.paddle_api_config import add_break_graph_apis, paddle_api_list

    # The older bytecode tracers must call it eagerly: 2.6's aborts on any custom operator.
    paddle_api_list.append(function)
    add_break_graph_apis([function])
    core.eval_frame_skip_file_prefix((os.path.dirname(__file__) + os.sep,))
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


def keepable(optional: paddle.Tensor | None) -> paddle.Tensor | None:
    """Stand in for a missing input that a gradient operator keeps; `IfGiven` undoes this."""
    if IS_PADDLE_3 or optional is not None or not paddle.in_dynamic_mode():
        return optional
    return _empty_tensor()


@functools.cache
def _empty_tensor() -> paddle.Tensor:
    return paddle.to_tensor([], "float32", paddle.CPUPlace())


def hides_from_reducer() -> bool:
    """Say whether 2.6's DataParallel is listing parameters. It fails on those with `no_sync`."""
    return not IS_PADDLE_3 and any(frame.f_code.co_name == "init_reducer" for frame in _callers())


def initialize(
    parameter: paddle.Tensor, block: Any, values: Callable[[], paddle.Tensor]
) -> paddle.Tensor | None:
    """Give a new parameter its values, and return what Paddle expects of an initializer."""
    if paddle.in_dynamic_mode():
        values()._share_underline_tensor_to(parameter)
        return None
    if not _in_legacy_program():
        return values()
    with paddle.static.program_guard((block or parameter.block).program):
        return paddle.assign(values(), parameter).op


def revise_start(startup: Any, name: str, revise: Callable[[paddle.Tensor], paddle.Tensor]) -> None:
    """Make a startup program pass a parameter's starting value through `revise`."""
    block = startup.global_block()
    with paddle.static.program_guard(startup):
        if _in_legacy_program():
            paddle.assign(revise(block.var(name)), block.var(name))
            return
        (setter,) = (op for op in block.ops if op.attrs().get("parameter_name") == name)
        paddle.pir.set_insertion_point(setter)
        revised = revise(setter.operand_source(0))
        revised.persistable = True
        setter.operand(0).set_source(revised)
        paddle.pir.reset_insertion_point_to_end()


def eagerly() -> AbstractContextManager[Any]:
    """Return a context in which operators run at once, even while a program is being built."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def in_backward() -> bool:
    """Say whether this is called from within a backward pass, as `recompute` does."""
    if IS_PADDLE_3:
        return bool(core.eager._is_run_in_backward())
    return any(
        frame.f_code.co_name in ("backward", "grad") and _module_of(frame).startswith("paddle.")
        for frame in _callers()
    )


def is_handed_to_fleet() -> bool:
    """Say whether gradients recorded now would go to fleet, or to a wrapper like DataParallel."""
    fleet = paddle.distributed.fleet.fleet
    if not paddle.in_dynamic_mode():
        return fleet._role_maker is not None and not paddle.base.dygraph.base.in_to_static_mode()
    wrappers = ("paddle.distributed.parallel", "paddle.distributed.fleet.meta_parallel")
    return bool(paddle.is_grad_enabled()) and (
        type(fleet.user_defined_optimizer) is not paddle.optimizer.Optimizer  # Its placeholder.
        or any(_module_of(frame).startswith(wrappers) for frame in _callers())
    )


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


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
