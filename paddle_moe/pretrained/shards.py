"""Tensors in safetensors files, read and overwritten in part, as they are stored."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from .._paddle.arrays import Array
from .weight_map import Index, Shape

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BOOL": "bool",
}


class Entry(NamedTuple):
    """One tensor of a file. `type_name` is the format's, such as "BF16"."""

    path: Path
    offset: int
    type_name: str
    shape: Shape


class Part(NamedTuple):
    """The tensor `of`, or one matrix of that stack, or the first or second half of its rows."""

    of: str
    matrix: int | None = None
    half: int | None = None

    def within(self, whole: Entry) -> Entry:
        """Say where it is stored."""
        if self.matrix is None:
            return whole
        cuts = 1 if self.half is None else 2
        if len(whole.shape) != 3 or self.matrix >= whole.shape[0] or whole.shape[1] % cuts:
            raise ValueError(
                f"{self.of} has shape {list(whole.shape)}, and should hold a matrix for expert "
                f"{self.matrix}" + (", with an even number of rows" if cuts > 1 else "")
            )
        shape = (whole.shape[1] // cuts, whole.shape[2])
        size = math.prod(shape) * _dtype_of(self.of, whole).itemsize
        offset = whole.offset + (self.matrix * cuts + (self.half or 0)) * size
        return whole._replace(offset=offset, shape=shape)


class Header(NamedTuple):
    """What a file holds."""

    entries: dict[str, Entry]
    metadata: dict[str, str] | None


class Shards:
    """A model's tensors. A file is asked for, by `path_of`, only when one of its own is needed.

    `parts` count as tensors of their own, in place of the `listed` ones that they lie in.

    Attributes:
        shard_of: The name of the file that holds each tensor.
    """

    def __init__(
        self,
        listed: Mapping[str, str],
        path_of: Callable[[str], Path],
        parts: Mapping[str, Part] | None = None,
    ) -> None:
        self._listed, self._path_of, self._parts = listed, path_of, parts or {}
        wholes = {part.of for part in self._parts.values()}
        self.shard_of = {key: shard for key, shard in listed.items() if key not in wholes}
        self.shard_of |= {key: listed[part.of] for key, part in self._parts.items()}
        self._headers: dict[str, Header] = {}

    def copied_to(self, folder: Path) -> Shards:
        """Return the same tensors, in copies of the files."""
        return Shards(self._listed, folder.joinpath, self._parts)

    def header(self, shard: str) -> Header:
        """Return that of a file."""
        if shard not in self._headers:
            self._headers[shard] = read_header(self._path_of(shard))
        return self._headers[shard]

    def entry(self, key: str) -> Entry:
        """Say where and how a tensor is stored."""
        if part := self._parts.get(key):
            return part.within(self.entry(part.of))
        entries = self.header(shard := self._listed[key]).entries
        if key not in entries:
            raise ValueError(
                f"the shard {self._path_of(shard)} lacks {key}, which the index puts there"
            )
        return entries[key]

    def require_listed(self, prefix: str) -> None:
        """Raise ValueError if an opened file has such a key unknown to the index.

        Transformers would load that tensor, since it takes only the files' names from the index.
        """
        for shard, header in self._headers.items():
            for key, entry in header.entries.items():
                if key.startswith(prefix) and self._listed.get(key) != shard:
                    raise ValueError(
                        f"the shard {entry.path} holds {key}, which the index does not put there"
                    )

    def read(self, key: str) -> Array:
        """Return a map of the tensor, which is read from the disk only where it is indexed."""
        return mapped(key, self.entry(key))

    def overwrite(self, key: str, row: Index, values: Array) -> None:
        """Replace a tensor, or one row of it, by as many bytes. Call `flush` on its file after."""
        entry = self.entry(key)
        shape = entry.shape if row is ... else entry.shape[1:]
        assert (values.shape, values.dtype) == (shape, np.dtype(_DTYPES[entry.type_name])), key
        with entry.path.open("r+b") as file:
            file.seek(entry.offset + (0 if row is ... else row * values.nbytes))
            file.write(values.tobytes())


def read_header(path: Path) -> Header:
    """Return what a file holds, if it is whole."""
    try:
        safe_open(path, "numpy")  # Checks the header against the file.
    except SafetensorError as error:
        raise ValueError(f"the shard {path} is damaged or cut short: {error}") from error
    # The library gives no offsets, and its reader has no FP8 type for NumPy.
    with path.open("rb") as file:
        content: dict[str, Any] = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    metadata = content.pop("__metadata__", None)
    entries = {
        key: Entry(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for key, entry in content.items()
    }
    return Header(entries, metadata)


def mapped(key: str, entry: Entry) -> Array:
    """Return a read-only map of a tensor."""
    if math.prod(entry.shape) == 0:
        return np.empty(entry.shape, _dtype_of(key, entry))
    return np.memmap(entry.path, _dtype_of(key, entry), "r", entry.offset, entry.shape)


def _dtype_of(key: str, entry: Entry) -> np.dtype[Any]:
    if entry.type_name not in _DTYPES:
        raise ValueError(f"{key} is quantised as {entry.type_name}, which cannot be read")
    return np.dtype(_DTYPES[entry.type_name])


def flush(*paths: Path) -> None:
    """Wait until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
