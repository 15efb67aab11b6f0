"""Replacing the checkpoint in a folder, which may hold other files too.

A save takes the lock, writes a new folder of shards, replaces the manifest in one step, and then
removes the old shards.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...pretrained.shards import flush
from .errors import CheckpointError
from .files import require_shards
from .manifest import MANIFEST, SHARD_FILE, SHARD_FOLDER, Manifest, is_ours, read_manifest

LOCK = ".paddle_moe.lock"
PATIENCE_SECONDS = 600  # The other ranks wait in a collective, which Paddle ends after 1800.

_DRAFT = f"{MANIFEST}.partial"
# The last is safetensors' name for a file that it has not finished.
_OURS_AMONG_SHARDS = re.compile(rf"{SHARD_FILE}|{re.escape(_DRAFT)}|\.tmp\w{{6}}")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other saves out. Before and after, remove the shards that the manifest does not name."""
    import filelock  # Slow to import, and only a save needs it.

    folder.mkdir(parents=True, exist_ok=True)
    _require_replaceable(folder / MANIFEST)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(PATIENCE_SECONDS)
    except filelock.Timeout:
        raise CheckpointError(
            f"another save has held {folder / LOCK} for over {PATIENCE_SECONDS} seconds"
        ) from None
    with lock:
        _sweep(folder)  # First too: the remains of killed saves may fill the disk.
        try:
            yield
        finally:
            _sweep(folder)


def commit(folder: Path, manifest: Manifest) -> None:
    """Make the shards that `manifest` names the checkpoint."""
    require_shards(folder, manifest.shards, ": all ranks must save to one shared folder")
    draft = (folder / min(manifest.shards)).with_name(_DRAFT)
    draft.write_text(manifest.text(), "utf-8")
    flush(draft, folder)
    _require_replaceable(folder / MANIFEST)
    draft.replace(folder / MANIFEST)
    flush(folder)


def _require_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not is_ours(path):
        raise CheckpointError(
            f"{path} is not the manifest of a checkpoint, and a save would replace it: move it "
            "away, or choose another folder"
        )


def _sweep(folder: Path) -> None:
    try:
        shards = read_manifest(folder).shards if os.path.lexists(folder / MANIFEST) else {}
    except CheckpointError:
        return  # Any shard may be the only copy of something.
    in_use = {Path(shard).parent.name for shard in shards}
    for path in folder.iterdir():
        with suppress(OSError):  # What cannot go now costs only space.
            if path.name == _DRAFT and is_ours(path):  # Version 1 drafted it here.
                path.unlink()
            elif re.fullmatch(SHARD_FOLDER, path.name) and path.name not in in_use:
                _remove_shards(path)


def _remove_shards(folder: Path) -> None:
    if not folder.is_symlink():
        for path in folder.iterdir():
            if _OURS_AMONG_SHARDS.fullmatch(path.name):
                path.unlink()
        folder.rmdir()
