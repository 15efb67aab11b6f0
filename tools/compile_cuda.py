"""Compiles the CUDA build against each given Paddle folder, with or without a GPU.

A CPU wheel's headers will do. The result is thrown away, since that wheel could not load it.
"""

import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import ninja

from paddle_moe.build.cache import run_ninja
from paddle_moe.build.recipe import write_recipe
from paddle_moe.build.target import SOURCES, Paddle, Target

# Together they take every branch in the kernels. sm_86 and sm_89 take those of sm_80 and sm_120.
ARCHS = (75, 80, 90, 100, 120)


def main(first: str, *others: str) -> None:
    """Build and link all of it once. For further Paddles, compile what their CPU builds do not."""
    with tempfile.TemporaryDirectory() as workshop:
        # Only an optimised build of these shows whether ptxas has to serialise their products.
        build(Path(first), Path(workshop), objects_of(SOURCES.glob("kernels/sm90/**/*.cu")))
        os.environ["NVCC_APPEND_FLAGS"] = "--Ofast-compile=max"  # Twice as quick, or more.
        build(Path(first), Path(workshop))
        for folder in others:
            build(Path(folder), Path(workshop), where_paddle_meets_cuda())


def build(paddle: Path, workshop: Path, outputs: Sequence[str] = ()) -> None:
    """Make these outputs, or all. The host's code is never run, so it is not optimised."""
    with (workshop / "build.ninja").open("w", encoding="utf-8") as file:
        write_recipe(Target(Paddle.at(paddle), ARCHS), ninja.Writer(file), ["-O0"])
    if not run_ninja(workshop, outputs):
        raise SystemExit(f"the CUDA build against {paddle} failed")


def where_paddle_meets_cuda() -> list[str]:
    """Return the objects of the bindings that have CUDA code of their own."""
    return objects_of(
        source
        for source in (*SOURCES.glob("bindings/**/*.cc"), *SOURCES.glob("comm/*.cc"))
        if source.parent.name == "cuda" or "PADDLE_MOE_WITH_CUDA" in source.read_text("utf-8")
    )


def objects_of(sources: Iterable[Path]) -> list[str]:
    """Return their names in the recipe."""
    return [str(source.relative_to(SOURCES).with_suffix(".o")) for source in sources]


if __name__ == "__main__":
    main(*sys.argv[1:])
