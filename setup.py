"""Builds the operator library into the package, if there is a Paddle to build it against.

That is the one named by PADDLE_MOE_PADDLE_DIR, or else the one that this Python can import. pip's
isolated build sees neither; the package then holds only the sources, and builds on first import.
"""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path(__file__).parent / "paddle_moe"


def find_paddle() -> Path | None:
    """Return Paddle's package folder, without importing it."""
    if given := os.environ.get("PADDLE_MOE_PADDLE_DIR"):
        return Path(given)
    spec = importlib.util.find_spec("paddle")
    return Path(spec.origin).parent if spec and spec.origin else None


class BuildLibrary(build_ext):
    """Runs the recipe that a first import would."""

    def run(self) -> None:
        # A bare stand-in for the package, whose own import needs Paddle and the library.
        sys.modules["paddle_moe"] = ModuleType("paddle_moe")
        sys.modules["paddle_moe"].__path__ = [str(PACKAGE)]
        from paddle_moe.build.ahead import library_to_ship
        from paddle_moe.build.target import PREBUILT, Paddle

        if (paddle := find_paddle()) is None:
            return
        library = library_to_ship(Paddle.at(paddle))
        folder = PREBUILT if self.inplace else Path(self.build_lib, PACKAGE.name, PREBUILT.name)
        if library.parent != folder:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            shutil.copy(library, folder)


class BinaryIfBuilt(Distribution):
    """Tags the wheel for this platform only when it holds a library."""

    def has_ext_modules(self) -> bool:
        return find_paddle() is not None


setup(cmdclass={"build_ext": BuildLibrary}, distclass=BinaryIfBuilt)
