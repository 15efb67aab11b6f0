"""Finding a target's library, and building it into the cache if there is none."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import ninja

from .recipe import LIBRARY, write_recipe
from .stamp import Library, checksum_of, libraries_in, name_for
from .target import PREBUILT, SOURCES, BuildError, Release, Target
from .toolkit import Toolkit

_STANDARD_ERROR = 2


def library_for(target: Target, driver: Release | None = None) -> Path:
    """Return the library for `target`: shipped with the package, cached, or built now.

    `driver` is that of the cards that it must run on, if they are in this machine.
    """
    cache = cache_folder()
    if shipped := _find(PREBUILT, target, driver):
        return shipped
    if target.archs:
        try:
            toolkit = Toolkit.find()
            toolkit.require_fit(target.archs, driver)
        except BuildError:
            # Nothing can be built here, so a library of any toolkit will do.
            if carried := _find(cache, target, driver):
                return carried
            raise
        target = replace(target, toolkit=toolkit.release)
    return _find(cache, target, driver) or _build(target, cache, driver)


def cache_folder() -> Path:
    """Return the folder of finished libraries and their object files."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_moe"
    return Path(os.environ.get("PADDLE_MOE_CACHE") or default).absolute()


def run_ninja(workshop: Path, outputs: Sequence[str] = (), held_files: Sequence[int] = ()) -> bool:
    """Bring these outputs, or all, up to date on all of the cores. Say whether that worked."""
    command = [str(Path(ninja.BIN_DIR) / "ninja"), f"-j{len(os.sched_getaffinity(0))}", *outputs]
    done = subprocess.run(command, cwd=workshop, stdout=_STANDARD_ERROR, pass_fds=held_files)
    return done.returncode == 0


def _find(folder: Path, target: Target, driver: Release | None) -> Path | None:
    def suits(library: Library) -> bool:
        toolkit = library.built_for.toolkit
        runs = toolkit is None or driver is None or toolkit.runs_on(driver)
        return runs and target.toolkit in (None, toolkit) and library.is_whole()

    return next((found.path for found in libraries_in(folder, target) if suits(found)), None)


def _build(target: Target, cache: Path, driver: Release | None) -> Path:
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
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if built_meanwhile := _find(cache, target, driver):
            return built_meanwhile
        for line in _announcement(target, cache, driver):
            print(f"paddle_moe: {line}", file=sys.stderr, flush=True)
        with (workshop / "build.ninja").open("w", encoding="utf-8") as file:
            write_recipe(target, ninja.Writer(file))
        with _only_whole_outputs(workshop):
            # The compilers hold the lock too, since they outlive this process if it is killed.
            if not run_ninja(workshop, held_files=[lock.fileno()]):
                raise BuildError(
                    f"building for {target.name} failed; the compiler's report is above"
                )
        # A rename, so that no process ever loads half a library.
        finished = Path(shutil.copy(workshop / LIBRARY, workshop / "finished"))
        return finished.replace(cache / name_for(finished, target))


def _announcement(target: Target, cache: Path, driver: Release | None) -> Iterator[str]:
    for library in (*libraries_in(PREBUILT, target), *libraries_in(cache, target)):
        if not library.is_whole():
            yield f"{library.path} is damaged."
    if target.toolkit and driver and target.toolkit > driver:
        yield (
            f"the toolkit is of CUDA {target.toolkit}, and the driver of {driver}. NVIDIA supports "
            "that within a major release; if the kernels do not start, update the driver."
        )
    yield (
        f"building operators for {target.name} in {cache}. "
        "This happens once and takes a few minutes at most."
    )


@contextmanager
def _only_whole_outputs(workshop: Path) -> Iterator[None]:
    """Drop outputs that have changed since a build made them. ninja looks only at their times."""
    record = workshop / "checksums.json"

    def checksums() -> dict[str, str | None]:
        outputs = (*workshop.rglob("*.o"), *workshop.glob(LIBRARY))
        return {str(path.relative_to(workshop)): checksum_of(path) for path in outputs}

    try:
        recorded = json.loads(record.read_bytes())
    except (OSError, ValueError):
        recorded = {}
    for name, _ in checksums().items() - recorded.items():
        (workshop / name).unlink()
    try:
        yield
    finally:
        record.write_text(json.dumps(checksums()), "utf-8")
