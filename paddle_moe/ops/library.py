"""Loads the operator library, and runs its operators."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from ..build.cache import library_for
from ..build.target import Paddle, target_for
from ..compat import call_op, dtype_name
from ..hardware import cards, warn_of_an_unused_gpu


def _load() -> ModuleType:
    warn_of_an_unused_gpu()
    installed = Paddle.at(Path(paddle.__file__).parent)
    library = library_for(target_for(installed, cards()))
    loader = ExtensionFileLoader("paddle_moe._native", str(library))
    module = loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    module.load_blas(str(installed.root / "libs"))
    load_op_meta_info_and_register_op(str(library))
    return module


native = _load()


def run_op(name: str, inputs: list[Any], attributes: Sequence[Any]) -> list[paddle.Tensor]:
    """Run one of the library's operators, or add it to the current program."""
    if paddle.in_dynamic_mode():
        # Paddle records a custom operator for the backward pass even under `no_grad`.
        if not paddle.is_grad_enabled():
            inputs = [_detached(value) for value in inputs]
        # Paddle would wait for good for the gradient of ids that `paddle.topk` marked as trained.
        inputs = [_detached(value) if _is_marked_index(value) else value for value in inputs]
        return call_op(name, inputs, attributes)
    native.take_inference_error()  # One may be left from a program that failed while running.
    outputs = call_op(name, inputs, attributes)
    if error := native.take_inference_error():
        raise ValueError(error)
    return outputs


def _detached(value: Any) -> Any:
    if isinstance(value, list):
        return [_detached(tensor) for tensor in value]
    return value if value is None or value.stop_gradient else value.detach()


def _is_marked_index(value: Any) -> bool:
    is_marked = isinstance(value, paddle.Tensor) and not value.stop_gradient
    return is_marked and "float" not in dtype_name(value)
