"""Loads the operator library, building it first if need be."""

from __future__ import annotations

from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

import paddle

from .._paddle.operators import register_operators
from ..build.cache import library_for
from ..build.target import Paddle, target_for
from ..build.toolkit import driver_release
from .hardware import cards, warn_of_an_unused_gpu


def _load() -> ModuleType:
    warn_of_an_unused_gpu()
    installed = Paddle.at(Path(paddle.__file__).parent)
    visible = cards()
    library = library_for(target_for(installed, visible), driver_release() if visible else None)
    loader = ExtensionFileLoader("paddle_moe._native", str(library))
    module = loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    module.load_blas(str(installed.root / "libs"))
    register_operators(library)
    module.declare_symbolic_shapes()
    module.guard_static_second_derivatives()
    return module


native = _load()
GEMM_CHOICES = tuple(native.GemmBackend.__members__)
