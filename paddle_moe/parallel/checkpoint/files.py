"""The shards: safetensors files, with a checksum for each block of rows.

A block is small, so that a rank can check what it needs without reading whole tensors.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..._paddle.arrays import Array
from ...pretrained.shards import flush
from .errors import CheckpointError
from .manifest import Stored, read_manifest
from .pieces import Piece

BLOCK_BYTES = 2**24


def write_shard(
    folder: Path, shard: str, parts: dict[tuple[str, Piece], Array]
) -> tuple[int, list[tuple[str, Stored]]]:
    """Write contiguous arrays through to the disk. Return the size, and the manifest's entries."""
    path, counts = folder / shard, Counter(key for key, _ in parts)
    entries, named = [], {}
    for (key, piece), values in parts.items():
        name = f"{key}[{piece.start}]" if counts[key] > 1 else None
        entries.append((key, _entry(shard, piece, values)._replace(name=name)))
        named[name or key] = _storable(values)
    path.parent.mkdir(parents=True, exist_ok=True)
    # safetensors makes its files private. An empty one shows what the umask asks for.
    path.touch(exist_ok=False)
    mode = path.stat().st_mode
    save_file(named, path)
    if path.stat().st_mode != mode:
        path.chmod(mode)
    flush(path, path.parent)
    return path.stat().st_size, entries


def checksum_of(values: Array) -> int:
    """Return the CRC-32 of their bytes."""
    return zlib.crc32(values.ravel().view("uint8").data)


def require_shards(folder: Path, sizes: dict[str, int], hint: str = "") -> None:
    """Raise unless each is there, at its size."""
    for shard, size in sizes.items():
        path = folder / shard
        if not path.is_file():
            raise CheckpointError(f"the shard {path} is missing{hint}")
        if (found := path.stat().st_size) != size:
            raise CheckpointError(f"the shard {path} has {found} bytes, and should have {size}")


class Reader(ExitStack):
    """An open checkpoint, all of whose shards are there."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.manifest = folder, read_manifest(folder)
        require_shards(folder, self.manifest.shards)
        self._shards: dict[str, Any] = {}
        for shard in self.manifest.shards:
            try:
                self._shards[shard] = self.enter_context(safe_open(folder / shard, "numpy"))
            except SafetensorError as error:
                raise self._damaged(shard, error) from error

    def shape(self, key: str) -> tuple[int, ...]:
        """Return that of a whole tensor."""
        return self.manifest.tensors[key][0].piece.shape

    def read(self, key: str, wanted: Piece) -> Array:
        """Put a piece, which is not empty, together from the checked blocks that overlap it."""
        values = None
        for stored in self.manifest.tensors[key]:
            try:
                for ranges, block in self._blocks(key, stored, wanted.ranges()):
                    if values is None:
                        values = np.empty(wanted.own_shape(), block.dtype)
                    common = _overlap(ranges, wanted.ranges())
                    values[_within(wanted.ranges(), common)] = block[_within(ranges, common)]
            except SafetensorError as error:
                raise self._damaged(stored.shard, error) from error
        assert values is not None, "the manifest covers each tensor"
        return values

    def _blocks(
        self, key: str, stored: Stored, wanted: list[range]
    ) -> Iterator[tuple[list[range], Array]]:
        ranges, shard = stored.piece.ranges(), self._shards[stored.shard]
        if not all(common := _overlap(ranges, wanted)):
            return
        saved = shard.get_slice(stored.name or key)
        if tuple(saved.get_shape()) != stored.piece.own_shape():
            raise self._damaged(stored.shard, f"its part of {key} has shape {saved.get_shape()}")
        if not ranges:
            yield [], self._checked(key, stored, 0, shard.get_tensor(key))
            return
        rows, needed = ranges[0], _within(ranges, common)[0]
        step = stored.block_rows or len(common[0])
        for first in range(needed.start // step * step, needed.stop, step):
            own = slice(first, min(first + step, len(rows)))
            yield [rows[own], *ranges[1:]], self._checked(key, stored, first // step, saved[own])

    def _checked(self, key: str, stored: Stored, index: int, block: Array) -> Array:
        if stored.checksums is not None and checksum_of(block) != stored.checksums[index]:
            raise self._damaged(stored.shard, f"the checksum of {key} is wrong")
        return block.view(stored.dtype or block.dtype)

    def _damaged(self, shard: str, cause: object) -> CheckpointError:
        return CheckpointError(f"the shard {self.folder / shard} is damaged: {cause}")


def _storable(values: Array) -> Array:
    # safetensors cannot read these back into NumPy. The manifest has the true type.
    return values.view("uint8") if values.dtype.name.startswith("float8") else values


def _entry(shard: str, piece: Piece, values: Array) -> Stored:
    rows = np.atleast_1d(values)
    step = max(1, BLOCK_BYTES // max(1, rows[:1].nbytes))
    checksums = [checksum_of(rows[first : first + step]) for first in range(0, len(rows), step)]
    return Stored(piece, shard, values.dtype.name, step, checksums)


def _overlap(these: list[range], those: list[range]) -> list[range]:
    pairs = zip(these, those, strict=True)
    return [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in pairs)
