"""Compiles and links the CUDA build against each given Paddle folder, with or without a GPU.

A CPU wheel's headers will do. The result is thrown away, since that wheel could not load it.
"""

import sys
import tempfile
from pathlib import Path

from paddle_moe.build.cache import run_recipe
from paddle_moe.build.target import Paddle, Target

# Each takes its own branch in the kernels.
ARCHS = (75, 80, 86, 90)


def main(*folders: str) -> None:
    """Share one workshop: the kernels include no Paddle header, so they are compiled once."""
    with tempfile.TemporaryDirectory() as workshop:
        for folder in folders:
            run_recipe(Target(Paddle.at(Path(folder)), ARCHS), Path(workshop))


if __name__ == "__main__":
    main(*sys.argv[1:])
