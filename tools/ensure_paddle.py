"""Sees that this Python has a Paddle that suits the machine, or says exactly what to install."""

import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

# By path, since importing the package needs Paddle.
BUILD = Path(__file__).parents[1] / "paddle_moe" / "build"
GPU_CHECK = "import paddle; paddle.set_device('gpu'); assert (paddle.ones([2]) + 1).sum() == 4"


def main() -> None:
    """Install Paddle's CPU build where there is no GPU; otherwise check the installed one."""
    cards = runpy.run_path(str(BUILD / "target.py"))["visible_cards"]()
    if not cards:
        if importlib.util.find_spec("paddle") is None:
            command = [sys.executable, "-m", "pip", "install", "--quiet", "paddlepaddle"]
            subprocess.run(command, check=True)
    elif subprocess.run([sys.executable, "-c", GPU_CHECK], capture_output=True).returncode:
        raise SystemExit(runpy.run_path(str(BUILD / "advice.py"))["for_card"](cards[0]))


if __name__ == "__main__":
    main()
