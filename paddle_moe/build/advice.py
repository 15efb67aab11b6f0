"""What to install, for a machine whose Paddle is missing or does not suit its GPU."""

import shlex
import sys

_PIP = [sys.executable, "-m", "pip"]
_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
_INSTALL_PAGE = "https://www.paddlepaddle.org.cn/en/install/quick"

NO_PADDLE = (
    "paddle_moe needs PaddlePaddle. For a CPU, run `pip install paddlepaddle`; for a GPU, see "
    f"{_INSTALL_PAGE}"
)


def for_card(arch: int) -> str:
    """Name the build for a card such as 90. PyPI's only GPU build, 2.6.2, has no code for that."""
    index = f"{_INDEX}/{'cu129' if arch >= 100 else 'cu126'}/"
    return (
        f"This GPU (sm_{arch}) needs a Paddle build that can drive it:\n\n"
        f"  {shlex.join([*_PIP, 'uninstall', '-y', 'paddlepaddle', 'paddlepaddle-gpu'])}\n"
        f"  {shlex.join([*_PIP, 'install', 'paddlepaddle-gpu', '-i', index])}\n\n"
        f"Builds for other CUDA versions: {_INSTALL_PAGE}\n"
        "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
    )
