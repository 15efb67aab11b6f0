"""Building the benchmarks' own CUDA code, once, into the package's cache."""

from __future__ import annotations

import ctypes
import hashlib
import subprocess
from pathlib import Path

import paddle

from paddle_moe.build.cache import cache_folder
from paddle_moe.build.target import SOURCES, Paddle, sources_digest, target_for
from paddle_moe.build.toolkit import Toolkit
from paddle_moe.ops.hardware import cards

HERE = Path(__file__).parent


def load(*names: str) -> ctypes.CDLL:
    """Return a library of these files. They may include the package's headers."""
    target = target_for(Paddle.at(Path(paddle.__file__).parent), cards())
    texts = [path.read_bytes() for kind in ("*.cc", "*.cu", "*.h") for path in HERE.glob(kind)]
    digest = hashlib.sha256(repr((sorted(texts), names, sources_digest())).encode()).hexdigest()
    library = cache_folder() / f"benchmark-{digest[:12]}-{target.name}.so"
    if not library.exists():
        root = target.paddle.root
        flags = ["-shared", "-O2", "-std=c++17", "-w", "-Xcompiler=-fPIC", f"-I{SOURCES}"]
        flags += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in target.archs]
        flags += [f"-I{root}/include", f"-I{root}/include/third_party", "-DPADDLE_NO_PYTHON"]
        flags += ["-DPADDLE_WITH_CUSTOM_KERNEL", "-DPADDLE_MOE_WITH_CUDA"]
        flags += [f"-L{root}/base", "-l:libpaddle.so"]
        unfinished = library.with_suffix(".part")
        sources = [HERE / name for name in names]
        subprocess.run([Toolkit.find().nvcc, *sources, *flags, "-o", unfinished], check=True)
        unfinished.replace(library)
    return ctypes.CDLL(str(library))
