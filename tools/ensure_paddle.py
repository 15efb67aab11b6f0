"""Sees that this Python has a Paddle that suits the machine, or says exactly what to install."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]
PADDLE_INDEX = "https://www.paddlepaddle.org.cn/packages/stable"
INSTALL_PAGE = "https://www.paddlepaddle.org.cn/en/install/quick"
GPU_CHECK = "import paddle; paddle.set_device('gpu'); assert (paddle.ones([2]) + 1).sum() == 4"


def gpu_capability() -> float | None:
    """Return the first GPU's compute capability, if there is a GPU."""
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return float(result.stdout.split()[0]) if result.returncode == 0 else None


def advice(capability: float) -> str:
    """Name the build for this card. PyPI's only GPU build, 2.6.2, has no code for Hopper."""
    index = f"{PADDLE_INDEX}/{'cu129' if capability >= 10 else 'cu126'}/"
    return (
        f"This GPU (compute capability {capability}) needs a Paddle build that can drive it:\n\n"
        f"  {shlex.join([*PIP, 'uninstall', '-y', 'paddlepaddle', 'paddlepaddle-gpu'])}\n"
        f"  {shlex.join([*PIP, 'install', 'paddlepaddle-gpu', '-i', index])}\n\n"
        f"Then run make again. Builds for other CUDA versions: {INSTALL_PAGE}\n"
        "To use the CPU instead, run make with CUDA_VISIBLE_DEVICES set to nothing."
    )


def main() -> None:
    """Install Paddle's CPU build where there is no GPU; otherwise check the installed one."""
    capability = None if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else gpu_capability()
    if capability is None:
        if importlib.util.find_spec("paddle") is None:
            subprocess.run([*PIP, "install", "--quiet", "paddlepaddle"], check=True)
        return
    check = subprocess.run([sys.executable, "-c", GPU_CHECK], capture_output=True, check=False)
    if check.returncode:
        raise SystemExit(advice(capability))


if __name__ == "__main__":
    main()
