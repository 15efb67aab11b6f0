"""Giving parameters their first values: at once, lazily, or in a startup program."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core, unique_name

from .modes import in_legacy_program
from .tensors import adopt_values, has_values


@contextmanager
def with_defaults(dtype: str, device: str | None = None) -> Iterator[None]:
    """Return a context in which new layers and tensors get this type, and this device if given."""
    earlier_dtype, earlier_device = paddle.get_default_dtype(), paddle.get_device()
    try:
        paddle.set_default_dtype(dtype)
        if device is not None:
            paddle.set_device(device)
        yield
    finally:
        paddle.set_default_dtype(earlier_dtype)
        if device is not None:
            paddle.set_device(earlier_device)


def draw_seed() -> int:
    """Return 64 random bits from the host's generator, in any mode."""
    return int(core.default_cpu_generator().random())


def initialize(parameter: Tensor, block: Any, values: Callable[[], Tensor]) -> Tensor | None:
    """Give a new parameter its values, and return what Paddle expects of an initializer."""
    if paddle.in_dynamic_mode():
        adopt_values(parameter, values())
        return None
    if not in_legacy_program():
        return values()
    with paddle.static.program_guard((block or parameter.block).program):
        return paddle.assign(values(), parameter).op


def seed_lazy_start(parameter: Tensor, seed: int) -> None:
    """If the parameter was made under `LazyGuard`, give its initializer random numbers apart."""
    if not isinstance(parameter, Tensor) or has_values(parameter):
        return
    start = parameter._init_func

    def start_seeded(*args: Any) -> Any:
        host = core.default_cpu_generator()  # 2.6's `set_rng_state` fails when given a device.
        of_host, of_gpus = host.get_state(), paddle.get_cuda_rng_state()
        paddle.seed(seed)
        try:
            return start(*args)
        finally:
            host.set_state(of_host)
            paddle.set_cuda_rng_state(of_gpus)

    parameter._init_func = start_seeded


def revise_start(startup: Any, name: str, revise: Callable[[Tensor], Tensor]) -> None:
    """Make a startup program pass a parameter's starting value through `revise`."""
    block = startup.global_block()
    with paddle.static.program_guard(startup):
        if in_legacy_program():
            paddle.assign(revise(block.var(name)), block.var(name))
            return
        (setter,) = (op for op in block.ops if op.attrs().get("parameter_name") == name)
        paddle.pir.set_insertion_point(setter)
        revised = revise(setter.operand_source(0))
        revised.persistable = True
        setter.operand(0).set_source(revised)
        paddle.pir.reset_insertion_point_to_end()


def made_so_far() -> Callable[[Tensor], bool]:
    """Return a test of whether a parameter existed at this call, by the number in its name."""
    counts = dict(unique_name.generator.ids)

    def existed(parameter: Tensor) -> bool:
        numbered = re.fullmatch(r"(.+)_(\d+)\.[wb]_\d+", parameter.name)
        return numbered is not None and int(numbered[2]) < counts.get(numbered[1], 0)

    return existed
