"""Whether the installed Paddle suits this machine's GPUs."""

from __future__ import annotations

import functools
import os
import warnings

import paddle

from .._paddle.modes import eagerly
from ..build import advice
from ..build.target import OLDEST_ARCH, visible_cards


def cards() -> tuple[int, ...]:
    """Return the compute capability of each GPU that Paddle sees, such as 90."""
    cuda = paddle.device.cuda
    capabilities = map(cuda.get_device_capability, range(cuda.device_count()))
    return tuple(10 * major + minor for major, minor in capabilities)


def warn_of_an_unused_gpu() -> None:
    """Warn if this machine has a GPU, and the CPU build of Paddle."""
    if paddle.is_compiled_with_cuda() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return
    if unused := visible_cards():
        message = f"paddle_moe will run on the CPU only. {advice.for_card(unused[0])}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def require_usable(device: str) -> None:
    """Raise RuntimeError if `device` is a GPU that Paddle or the kernels have no code for."""
    if not device.startswith("gpu"):
        return
    arch = cards()[int(device.partition(":")[2] or 0)]
    if arch < OLDEST_ARCH:
        raise RuntimeError(
            f"paddle_moe needs a GPU from sm_{OLDEST_ARCH} on, and {device} is sm_{arch}; "
            'paddle.set_device("cpu") runs without it'
        )
    try:
        with eagerly():  # A launch that fails is not always reported, so check the result.
            works = (paddle.ones([2], "float32") + 1).tolist() == [2, 2]
    except (OSError, RuntimeError) as error:
        raise RuntimeError(advice.for_card(arch)) from error
    if not works:
        raise RuntimeError(advice.for_card(arch))
