"""A checkpoint on disk: a manifest, and a folder of safetensors shards that it names.

A save writes a new folder, then replaces the manifest in one step, then removes the old folder.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..._paddle.arrays import Array

VERSION = 1
MANIFEST = "checkpoint.json"
_FORMAT = "paddle_moe checkpoint"


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or loaded; the message says why."""


class Piece(NamedTuple):
    """The part of a tensor that a rank holds: from `start` to `stop` along `axis`."""

    shape: tuple[int, ...]  # Of the whole.
    axis: int = 0
    start: int = 0
    stop: int | None = None  # None for the whole.


def write_shard(path: Path, arrays: dict[str, Array]) -> int:
    """Write a shard through to the disk, and return its size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(arrays, path)
    _flush(path, path.parent)
    return path.stat().st_size


def commit(
    folder: Path,
    sizes: dict[str, int],
    pieces: dict[str, dict[Piece, str]],
    state: dict[str, Any],
) -> None:
    """Make the given shards the checkpoint. `pieces` says which holds each piece of each tensor."""
    _require_shards(folder, sizes, ": all ranks must save to one shared folder")
    tensors = {
        key: [piece._asdict() | {"shard": shard} for piece, shard in of_key.items()]
        for key, of_key in pieces.items()
    }
    manifest = {"format": _FORMAT, "version": VERSION, "shards": sizes, "tensors": tensors} | state
    draft = folder / f"{MANIFEST}.partial"
    draft.write_text(json.dumps(manifest), "utf-8")
    _flush(draft)
    draft.replace(folder / MANIFEST)
    _flush(folder)
    in_use = {Path(shard).parent.name for shard in sizes}
    for old in folder.iterdir():
        if re.fullmatch("shards-[0-9a-f]{32}", old.name) and old.name not in in_use:
            shutil.rmtree(old, ignore_errors=True)


class Reader(ExitStack):
    """An open checkpoint, all of whose shards are there and whole."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.manifest = _read_manifest(folder / MANIFEST)
        self.tensors: dict[str, list[dict[str, Any]]] = self.manifest["tensors"]
        _require_shards(folder, self.manifest["shards"])
        self._shards = {}
        for shard in self.manifest["shards"]:
            try:
                self._shards[shard] = self.enter_context(safe_open(folder / shard, "numpy"))
            except SafetensorError as error:
                raise CheckpointError(f"the shard {folder / shard} is damaged: {error}") from error

    def shape(self, key: str) -> tuple[int, ...]:
        """Return that of a whole tensor."""
        return tuple(self.tensors[key][0]["shape"])

    def read(self, key: str, wanted: Piece) -> Array:
        """Put a piece together, reading only the parts of the saved ones that lie within it."""
        saved = self.tensors[key]
        if not wanted.shape:
            return self._shards[saved[0]["shard"]].get_tensor(key)
        low, high = _corners(wanted)
        values = None
        for entry in saved:
            first, last = _corners(
                Piece(wanted.shape, entry["axis"], entry["start"], entry["stop"])
            )
            start, stop = np.maximum(low, first), np.minimum(high, last)
            if any(start >= stop):
                continue
            part = self._shards[entry["shard"]].get_slice(key)[_box(start - first, stop - first)]
            if values is None:
                values = np.empty(high - low, part.dtype)
            values[_box(start - low, stop - low)] = part
        return np.empty(high - low) if values is None else values


def _corners(piece: Piece) -> tuple[Array, Array]:
    low, high = np.zeros(len(piece.shape), int), np.array(piece.shape)
    if piece.stop is not None:
        low[piece.axis], high[piece.axis] = piece.start, piece.stop
    return low, high


def _box(low: Array, high: Array) -> tuple[slice, ...]:
    return tuple(map(slice, low.tolist(), high.tolist()))


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a {_FORMAT}")
    if manifest.get("version") != VERSION:
        raise CheckpointError(
            f"{path} is of format version {manifest.get('version')}, and this release reads up to "
            f"{VERSION}: upgrade paddle_moe"
        )
    return manifest


def _require_shards(folder: Path, sizes: dict[str, int], hint: str = "") -> None:
    for shard, size in sizes.items():
        path = folder / shard
        if not path.is_file():
            raise CheckpointError(f"the shard {path} is missing{hint}")
        if (found := path.stat().st_size) != size:
            raise CheckpointError(f"the shard {path} has {found} bytes, and should have {size}")


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
