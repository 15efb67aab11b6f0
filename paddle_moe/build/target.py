"""What a library is built for: one Paddle, one Python, one state of the sources, some GPUs."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds its sources; in a checkout they lie beside it.
SOURCES = next(p for p in (_PACKAGE / "custom_ops", _PACKAGE.parent / "custom_ops") if p.is_dir())
PREBUILT = _PACKAGE / "lib"

OLDEST_ARCH = 75


class BuildError(ImportError):
    """The operator library cannot be built; the message says why."""


class Release(NamedTuple):
    """A release of CUDA."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    def runs_on(self, driver: Release) -> bool:
        """Say whether this toolkit's code does. Without PTX, only the major release counts."""
        return self.major <= driver.major


@dataclass(frozen=True)
class Paddle:
    """An installed Paddle, read from its files."""

    root: Path
    version: str
    commit: str
    cuda: str | None

    @classmethod
    def at(cls, root: Path) -> Paddle:
        """Describe the Paddle whose `paddle` package folder is `root`."""
        version_file = root / "version" / "__init__.py"
        if not version_file.is_file():
            raise BuildError(
                f"{root} is not a Paddle package folder: it has no version/__init__.py"
            )
        fields = dict(re.findall(r"^(\w+) *= *'(.*)'", version_file.read_text("utf-8"), re.M))
        cuda = None if fields["cuda_version"] == "False" else fields["cuda_version"]
        return cls(root.resolve(), fields["full_version"], fields["commit"], cuda)


@dataclass(frozen=True)
class Target:
    """One build of the library. Without `archs` it has no CUDA kernels, and no `toolkit`."""

    paddle: Paddle
    archs: tuple[int, ...] = ()
    toolkit: Release | None = None

    @property
    def platform(self) -> str:
        """All that a library must match exactly, or it may crash the process."""
        paddle = self.paddle
        device = f"cuda{paddle.cuda}" if paddle.cuda else "cpu"
        python = sysconfig.get_config_var("SOABI")
        return f"paddle{paddle.version}-{paddle.commit[:8]}-{device}-{python}"

    @property
    def name(self) -> str:
        """The platform, the toolkit and the architectures."""
        toolkit = f"-nvcc{self.toolkit}" if self.toolkit else ""
        return self.platform + toolkit + "".join(f"-sm{arch}" for arch in self.archs)


def target_for(paddle: Paddle, cards: tuple[int, ...] = ()) -> Target:
    """Build for PADDLE_MOE_CUDA_ARCHS and the given cards; with neither, for the CPU alone."""
    if not paddle.cuda:
        return Target(paddle)
    usable_cards = {arch for arch in cards if arch >= OLDEST_ARCH}
    archs = usable_cards | parse_archs(os.environ.get("PADDLE_MOE_CUDA_ARCHS", ""))
    return Target(paddle, tuple(sorted(archs)))


def visible_cards() -> tuple[int, ...]:
    """Return the compute capabilities of this machine's GPUs, as the driver reports them."""
    if shutil.which("nvidia-smi") is None or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return ()
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    report = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return tuple(int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", report, re.M))


def parse_archs(text: str) -> set[int]:
    """Read a list such as "80,90" or "8.0;9.0a"."""
    archs = set()
    for word in re.findall(r"[^\s,;]+", text):
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", word)
        if not match or int(match[1] + match[2]) < OLDEST_ARCH:
            raise BuildError(
                f"PADDLE_MOE_CUDA_ARCHS must list compute capabilities from {OLDEST_ARCH} up, "
                f"such as '80,90'; got {word!r}"
            )
        archs.add(int(match[1] + match[2]))
    return archs


def sources_digest() -> str:
    """Fingerprint the sources and the recipe."""
    sources = sorted(p for p in SOURCES.rglob("*") if p.suffix in {".h", ".cc", ".cu", ".cuh"})
    digest = hashlib.sha256()
    for path in [*sources, Path(__file__).with_name("recipe.py")]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
