"""Which Paddle this is, and what it is doing: running, tracing, casting or going backward."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, TypeVar, get_type_hints

import paddle
from paddle.base import core, framework
from paddle.jit.sot.psdb import breakgraph, in_sot

Function = TypeVar("Function", bound=Callable[..., Any])

IS_PADDLE_3 = not paddle.__version__.startswith("2.")
_HAS_OLD_TRACER = paddle.__version__.startswith(("2.", "3.0."))

# Makes the bytecode tracer run what it has so far, and is otherwise nothing. It knows this very
# function, so that cannot be wrapped.
end_traced_graph = breakgraph


def same_in_every_mode(function: Function) -> Function:
    """Tell `to_static` to call `function` as it calls Paddle's own, and not to translate it.

    Pass it tensors, named tuples and objects of plain classes: the bytecode tracer cannot rebuild a
    frozen dataclass, and may turn an integer that varies into a tensor.
    """
    if not _HAS_OLD_TRACER:
        from paddle.jit.marker import unified

        return unified(_keeping_named_tuples(function))
    paddle.jit.not_to_static(function)
    call_eagerly_under_old_tracers(function)
    return function


def call_eagerly_under_old_tracers(function: Callable[..., Any]) -> None:
    """Make the bytecode tracers of Paddle 2.6 and 3.0 end their graph, and call it in dygraph.

    2.6's aborts on any custom operator, and on building a named tuple. This is no decorator,
    since `full_graph=True` would translate that too.
    """
    if _HAS_OLD_TRACER:
        from paddle.jit.sot.utils.paddle_api_config import add_break_graph_apis, paddle_api_list

        paddle_api_list.append(function)
        add_break_graph_apis([function])
        core.eval_frame_skip_file_prefix((os.path.dirname(os.path.dirname(__file__)) + os.sep,))


def eagerly() -> AbstractContextManager[Any]:
    """Return a context in which operators run at once, even while a program is being built."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def in_legacy_program() -> bool:
    """Say whether a static program is being built in the form that came before PIR."""
    return not (framework.in_dynamic_or_pir_mode() if IS_PADDLE_3 else paddle.in_dynamic_mode())


def in_to_static() -> bool:
    """Say whether the program that is being built is a trace of dygraph code."""
    return bool(paddle.base.dygraph.base.in_to_static_mode())


def is_traced() -> bool:
    """Say whether the caller may become part of a program, also by way of the bytecode tracer."""
    return in_sot() or not paddle.in_dynamic_mode()


def is_captured() -> bool:
    """Say whether a CUDA graph is being captured."""
    return bool(core.is_cuda_graph_capturing())


def in_backward() -> bool:
    """Say whether this is called from within a backward pass, as `recompute` does."""
    # Paddle 3 has a flag for it, which the end of the first nested pass clears for the outer one.
    # This is `is_called_from` in less of the host's time.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_named_so = frame.f_code.co_name in ("backward", "grad")
        if is_named_so and str(frame.f_globals.get("__name__")).startswith("paddle."):
            return True
        frame = frame.f_back
    return False


def in_paddle_grad() -> bool:
    """Say whether the backward pass is `paddle.grad`'s, which leaves the parameters alone."""
    return is_called_from("paddle.base.dygraph.base", "grad")


def in_reentrant_recompute() -> bool:
    """Say whether this is the first pass of a reentrant `recompute`, which records nothing."""
    recompute = "paddle.distributed.fleet.recompute"
    return not paddle.is_grad_enabled() and is_called_from(recompute, "forward")


def is_called_from(modules: str | tuple[str, ...], *functions: str) -> bool:
    """Say whether a caller's module starts so, and that caller has one of the names, if given."""
    return any(
        str(frame.f_globals.get("__name__")).startswith(modules)
        and (not functions or frame.f_code.co_name in functions)
        for frame in callers()
    )


def autocast_dtype() -> str | None:
    """Return the type that `paddle.amp.auto_cast` now gives matrix products, if it is on."""
    state = core._get_amp_attrs() if IS_PADDLE_3 else framework._dygraph_tracer()
    # The type is float32 whenever it is off, and is quicker to read than the level.
    if state is None or state._amp_dtype == "float32" or state._amp_level == core.AmpLevel.O0:
        return None
    return state._amp_dtype


def _keeping_named_tuples(function: Any) -> Any:
    """The bytecode tracer hands them over as plain tuples; their annotations say what they were."""
    kinds = get_type_hints(function)
    if not any(hasattr(kind, "_fields") for name, kind in kinds.items() if name != "return"):
        return function
    names = list(inspect.signature(function).parameters)

    def restored(value: Any, kind: Any) -> Any:
        if not hasattr(kind, "_fields"):
            return value
        return kind(*map(restored, value, get_type_hints(kind).values()))

    @functools.wraps(function)
    def keeping(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():
            args = tuple(map(restored, args, map(kinds.get, names)))
        return function(*args, **kwargs)

    return keeping


def callers() -> Iterator[FrameType]:
    """Yield the frames of the stack, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
