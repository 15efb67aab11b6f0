"""Finding a target's library, and building it into the cache if there is none."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import ninja

from .recipe import LIBRARY, write_recipe
from .target import PREBUILT, SOURCES, BuildError, Target

_STANDARD_ERROR = 2


def library_for(target: Target) -> Path:
    """Return the library for `target`: shipped with the package, cached, or built now."""
    cache = cache_folder()
    return target.find_library(PREBUILT) or target.find_library(cache) or _build(target, cache)


def cache_folder() -> Path:
    """Return the folder of finished libraries and their object files."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_moe"
    return Path(os.environ.get("PADDLE_MOE_CACHE") or default).absolute()


def run_recipe(target: Target, workshop: Path, held_files: Sequence[int] = ()) -> None:
    """Bring the objects and the library in `workshop` up to date, on all of the cores."""
    with (workshop / "build.ninja").open("w", encoding="utf-8") as file:
        write_recipe(target, ninja.Writer(file))
    command = [str(Path(ninja.BIN_DIR) / "ninja"), f"-j{len(os.sched_getaffinity(0))}"]
    if subprocess.run(
        command, cwd=workshop, stdout=_STANDARD_ERROR, pass_fds=held_files
    ).returncode:
        raise BuildError(f"building for {target.name} failed; the compiler's report is above")


def _build(target: Target, cache: Path) -> Path:
    # Each copy of the sources has its own objects, so that an edit rebuilds only what it touches.
    checkout = hashlib.sha256(bytes(SOURCES)).hexdigest()[:8]
    workshop = cache / "objects" / f"{checkout}-{target.name}"
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        lock = (workshop / "lock").open("w")
    except OSError as error:
        raise BuildError(
            f"cannot build in {cache}; set PADDLE_MOE_CACHE to a writable folder: {error}"
        ) from None
    library = cache / target.library_name()
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():  # Another process built it while this one waited.
            return library
        print(
            f"paddle_moe: building operators for {target.name} in {cache}. "
            "This happens once and takes a few minutes at most.",
            file=sys.stderr,
            flush=True,
        )
        # The compilers hold the lock too, since they outlive this process if it is killed.
        run_recipe(target, workshop, [lock.fileno()])
        # A rename, so that no process ever loads half a library.
        Path(shutil.copy(workshop / LIBRARY, workshop / "finished.so")).replace(library)
    return library
