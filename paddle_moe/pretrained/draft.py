"""The folder of an export. It is built in a hidden folder within, and loads only once complete."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from .files import CONFIG, ModelFiles
from .shards import flush

_DRAFT = ".unfinished-export"


class Draft:
    """One rank opens it and commits or discards it. All may write into it in between.

    Attributes:
        path: Where the files go for now.
    """

    def __init__(self, folder: str | os.PathLike[str], source: ModelFiles) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder must be a path, got {folder!r}")
        self._folder = Path(folder).resolve()
        if source.is_local and self._folder.is_relative_to(Path(source.name).resolve()):
            raise ValueError(f"folder must lie outside the source {source.name}, got {folder}")
        self.path = self._folder / _DRAFT
        self._is_open = self._is_new = False
        self._moved: list[Path] = []

    def open(self) -> str:
        """Claim the folder, and return a mark by which other ranks can tell that they see it."""
        self._is_new = not self._folder.exists()
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self.path.mkdir()  # Of two exports into one folder, this stops the second.
        except FileExistsError:
            raise FileExistsError(
                f"another export into {self._folder} is running, or was killed; if it was, remove "
                f"{self.path}"
            ) from None
        self._is_open = True
        if others := sorted(set(os.listdir(self._folder)) - {_DRAFT}):
            raise FileExistsError(
                f"folder must be new or empty, but {self._folder} has {others[0]}"
            )
        self._mark = self.path / uuid.uuid4().hex
        self._mark.touch()
        return self._mark.name

    def require_seen(self, mark: str) -> None:
        """Raise ValueError unless this is the folder that was opened."""
        if not (self.path / mark).exists():
            raise ValueError(f"folder must be one that all ranks share, but {self._folder} is not")

    def new_file(self, name: str) -> Path:
        """Return the place for one of the model's files."""
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit(self) -> None:
        """Move the files into the folder, and last of all the one without which nothing loads."""
        self._mark.unlink()
        for name in sorted(os.listdir(self.path), key=lambda name: name == CONFIG):
            if name == CONFIG:
                flush(self._folder)
            self._moved.append((self.path / name).rename(self._folder / name))
        self._is_open = False
        self.path.rmdir()
        flush(self._folder)

    def discard(self) -> None:
        """Leave things as they were before `open`, unless it has been committed."""
        if not self._is_open:
            return
        with contextlib.suppress(OSError):  # The error that led here is the one to report.
            for path in reversed(self._moved):
                path.rename(self.path / path.name)
            shutil.rmtree(self.path)
            if self._is_new:
                self._folder.rmdir()
