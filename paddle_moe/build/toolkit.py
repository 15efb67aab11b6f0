"""The CUDA toolkit, and whether it suits the cards and the driver."""

from __future__ import annotations

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from .target import BuildError, Release

OLDEST_TOOLKIT = Release(12, 0)


@dataclass(frozen=True)
class Toolkit:
    """An installed toolkit."""

    nvcc: str
    release: Release

    @classmethod
    def find(cls) -> Toolkit:
        """Return the one in CUDA_HOME, on the path or in its usual place."""
        home = os.environ.get("CUDA_HOME")
        name = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        remedy = f"the CUDA toolkit ({OLDEST_TOOLKIT} or later), or set CUDA_HOME"
        nvcc = find_program(name, remedy)
        report = _ask(nvcc, "--version")
        found = re.search(r"release (\d+)\.(\d+)", report)
        if found is None:
            raise BuildError(f"{nvcc} --version names no release: {report}")
        if (release := Release(*map(int, found.groups()))) < OLDEST_TOOLKIT:
            raise BuildError(f"{nvcc} is of CUDA {release}, which is too old: install {remedy}")
        return cls(nvcc, release)

    def flags(self, variable: str) -> list[str]:
        """Return its "INCLUDES" or "LIBRARIES". nvcc's own path may be that of a wrapper."""
        plan = _ask(self.nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        return shlex.split(" ".join(re.findall(rf"^#\$ \w*{variable}=(.*)", plan, re.M)))

    def require_fit(self, archs: tuple[int, ...], driver: Release | None) -> None:
        """Raise BuildError unless it compiles for `archs`, and `driver` can run the result."""
        if driver is not None and not self.release.runs_on(driver):
            raise BuildError(
                f"{self.nvcc} is of CUDA {self.release}, but the driver supports only CUDA "
                f"{driver}, so the kernels would not start. Update the driver, or set CUDA_HOME to "
                f"a CUDA {driver.major} toolkit. To build for another machine, set "
                "CUDA_VISIBLE_DEVICES to nothing and list its cards in PADDLE_MOE_CUDA_ARCHS"
            )
        known = set(map(int, re.findall(r"sm_(\d+)", _ask(self.nvcc, "--list-gpu-code"))))
        if known and (unknown := set(archs) - known):
            raise BuildError(
                f"{self.nvcc} is of CUDA {self.release}, which cannot compile for "
                f"sm_{min(unknown)}: set CUDA_HOME to a toolkit that can"
            )


def driver_release() -> Release | None:
    """Return the newest CUDA that the driver knows, or None without one. It starts no GPU."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else Release(version.value // 1000, version.value % 1000 // 10)


def find_program(name: str, remedy: str) -> str:
    """Return its path, or raise BuildError that says to install `remedy`."""
    path = shutil.which(name)
    if path is None:
        raise BuildError(f"paddle_moe cannot build its operators without {name}: install {remedy}")
    return path


def _ask(*command: str) -> str:
    return subprocess.getoutput(shlex.join(command))
