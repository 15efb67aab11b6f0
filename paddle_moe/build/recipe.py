"""The one build recipe: a target's sources and flags, written as a ninja file."""

from __future__ import annotations

import os
import shlex
import sysconfig
from collections.abc import Sequence

import pybind11
from ninja import ninja_syntax

from .target import SOURCES, Target
from .toolkit import Toolkit, find_program

LIBRARY = "library.so"
HOPPER = 90
HOPPER_TOOLKIT = (12, 1)  # Older ones build only the portable kernels.

_COMMON_FLAGS = ["-std=c++17", "-DNDEBUG", f"-I{SOURCES}"]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]


def write_recipe(
    target: Target, ninja: ninja_syntax.Writer, last_flags: Sequence[str] = ()
) -> None:
    """Describe how to build `LIBRARY` for `target`. `last_flags` are for the host's sources."""
    cxx = find_program(os.environ.get("CXX", "c++"), "a C++17 compiler, such as g++, or set CXX")
    objects: list[str] = []

    def compile_all(rule: str, pattern: str, command: list[str]) -> None:
        ninja.rule(
            rule,
            f"{_shell(command)} -MMD -MF $out.d -c $in -o $out",
            description="$out",
            depfile="$out.d",
            deps="gcc",
        )
        for source in sorted(SOURCES.glob(pattern)):
            output = str(source.relative_to(SOURCES).with_suffix(".o"))
            ninja.build([output], rule, [str(source)])
            objects.append(output)

    host = [cxx, *_COMMON_FLAGS, *_HOST_FLAGS]
    # No run path, so that the library can move to another machine: Paddle is loaded before it.
    link = [f"-L{target.paddle.root}/base", "-l:libpaddle.so", "-ldl"]
    if target.archs:
        toolkit = Toolkit.find()
        host += ["-DPADDLE_MOE_WITH_CUDA", *toolkit.flags("INCLUDES")]
        link += [*toolkit.flags("LIBRARIES"), "-lcudart_static", "-lrt", "-lpthread"]

        cuda = [toolkit.nvcc, *_COMMON_FLAGS, "-O3", "-ccbin", cxx]
        cuda += ["-Xcompiler", ",".join(_HOST_FLAGS)]
        if HOPPER in target.archs and toolkit.release >= HOPPER_TOOLKIT:
            cuda.append("-DPADDLE_MOE_WITH_SM90")
            compile_all("sm90", "kernels/sm90/**/*.cu", [*cuda, _gencode("90a")])
        for folder in ("portable", "cuda"):
            compile_all(folder, f"kernels/{folder}/*.cu", [*cuda, *map(_gencode, target.archs)])
    with_paddle = [*host, "-O2", *_binding_flags(target), *last_flags]
    compile_all("binding", "bindings/**/*.cc" if target.archs else "bindings/*.cc", with_paddle)
    compile_all("comm", "comm/*.cc", with_paddle)
    compile_all("cpu", "kernels/cpu/*.cc", [*host, "-O3", "-fno-math-errno", *last_flags])
    ninja.rule("link", f"{_shell([cxx])} -shared $in {_shell(link)} -o $out", description="$out")
    ninja.build([LIBRARY], "link", objects)


def _binding_flags(target: Target) -> list[str]:
    headers = target.paddle.root / "include"
    includes = [headers, headers / "third_party", pybind11.get_include()]
    return [
        *(f"-isystem{folder}" for folder in [*includes, sysconfig.get_path("include")]),
        "-DPADDLE_NO_PYTHON",  # Otherwise Paddle 3 includes its PyTorch compatibility headers.
        "-DPADDLE_WITH_CUSTOM_KERNEL",
        f'-DPADDLE_MOE_BUILT_FOR="{target.name}"',
    ]


def _gencode(arch: int | str) -> str:
    # No PTX: a kernel compiled for an older card lacks the waits that newer ones launch it with.
    return f"-gencode=arch=compute_{arch},code=sm_{arch}"


def _shell(words: list[str]) -> str:
    return str(ninja_syntax.escape(shlex.join(words)))
