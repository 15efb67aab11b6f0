"""A library's file name, which says what it was built from and for, and ends in its checksum.

It is checked before the file is loaded, since a wrong or cut library crashes the process.
"""

from __future__ import annotations

import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .target import Release, Target, sources_digest


class Library(NamedTuple):
    """A file, and what its name says."""

    path: Path
    built_for: Target
    checksum: str

    def is_whole(self) -> bool:
        """Say whether it still holds what was built."""
        return checksum_of(self.path) == self.checksum


def name_for(built: Path, target: Target) -> str:
    """Return the name under which to keep a library that has just been built."""
    return f"{sources_digest()}-{target.name}-{checksum_of(built)}.so"


def libraries_in(folder: Path, target: Target) -> list[Library]:
    """Return those that serve `target`, maybe among other GPUs; of the newest toolkit first."""
    stem = f"{sources_digest()}-{target.platform}"
    pattern = re.escape(stem) + r"(?:-nvcc(\d+)\.(\d+))?((?:-sm\d+)*)-([0-9a-f]{8})\.so"
    found = []
    for path in sorted(folder.glob(f"{stem}*.so")):
        if match := re.fullmatch(pattern, path.name):
            major, minor, listed, checksum = match.groups()
            archs = tuple(map(int, re.findall(r"\d+", listed)))
            toolkit = Release(int(major), int(minor)) if major else None
            if set(target.archs) <= set(archs):
                found.append(Library(path, replace(target, archs=archs, toolkit=toolkit), checksum))
    return sorted(found, key=lambda library: library.built_for.toolkit or (), reverse=True)


def checksum_of(path: Path) -> str | None:
    """Return a file's CRC-32, or None if it cannot be read."""
    try:
        return f"{zlib.crc32(path.read_bytes()):08x}"
    except OSError:
        return None
