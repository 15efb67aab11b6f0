"""The file that says what a checkpoint holds, and where."""

from __future__ import annotations

import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from .errors import CheckpointError
from .pieces import Piece, flaw_in

VERSION = 3
MANIFEST = "checkpoint.json"
SHARD_FOLDER, SHARD_FILE = r"shards-[0-9a-f]{32}", r"rank-\d+\.safetensors"

_FORMAT = "paddle_moe checkpoint"
_OPENING = json.dumps({"format": _FORMAT})[:-1].encode()
_STATE = ("optimizer", "schedule", "scaler", "extra")


class Stored(NamedTuple):
    """A piece in a shard. Version 1 has only the first two fields.

    Attributes:
        block_rows: How many indices of the first axis each checksum covers.
        name: Its name in the shard, if that is not its key, as when the shard has several pieces.
    """

    piece: Piece
    shard: str
    dtype: str | None = None
    block_rows: int | None = None
    checksums: list[int] | None = None
    name: str | None = None


class Manifest(NamedTuple):
    """One checkpoint.

    Attributes:
        shards: The size of each.
        state: All that is not a tensor, as JSON values.
    """

    shards: dict[str, int]
    tensors: dict[str, list[Stored]]
    state: dict[str, Any]
    version: int = VERSION

    def text(self) -> str:
        """Return the file's content."""
        tensors = {key: list(map(_flat, pieces)) for key, pieces in self.tensors.items()}
        # Earlier releases can read what needs nothing newer.
        has_names = any(stored.name for pieces in self.tensors.values() for stored in pieces)
        head = {"format": _FORMAT, "version": self.version if has_names else min(self.version, 2)}
        fields = head | {"shards": self.shards, "tensors": tensors} | self.state
        return json.dumps(fields | {"checksum": _checksum(fields)})


def read_manifest(folder: Path) -> Manifest:
    """Return the folder's, if it is whole and its pieces cover each tensor."""
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a {_FORMAT}")
    if (version := fields.get("version")) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} is of format version {version}, and this release reads up to "
            f"{VERSION}: upgrade paddle_moe"
        )
    try:
        return _parsed(fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is damaged: {cause}") from error


def is_ours(path: Path) -> bool:
    """Say whether this file is a manifest, whole or cut."""
    content = path.read_bytes() if path.is_file() else b""
    try:
        return content.startswith(_OPENING) or json.loads(content)["format"] == _FORMAT
    except (KeyError, TypeError, ValueError):
        return False


def _parsed(fields: dict[str, Any]) -> Manifest:
    has_checksum = fields["version"] > 1 or "checksum" in fields
    if has_checksum and fields.pop("checksum") != _checksum(fields):
        raise ValueError("its checksum is wrong")
    shards = fields.pop("shards")
    for shard in shards:
        if not re.fullmatch(f"{SHARD_FOLDER}/{SHARD_FILE}", shard):
            raise ValueError(f"{shard} is not the name of a shard")
    tensors = {key: list(map(_nested, pieces)) for key, pieces in fields.pop("tensors").items()}
    for key, pieces in tensors.items():
        if flaw := flaw_in([stored.piece for stored in pieces]):
            raise ValueError(f"{key} is not whole: {flaw}")
        if unlisted := {stored.shard for stored in pieces} - shards.keys():
            raise KeyError(min(unlisted))
    return Manifest(shards, tensors, fields | {n: fields[n] for n in _STATE}, fields["version"])


def _flat(stored: Stored) -> dict[str, Any]:
    fields = stored._asdict()
    if stored.name is None:
        del fields["name"]
    return fields.pop("piece")._asdict() | fields


def _nested(entry: dict[str, Any]) -> Stored:
    piece = Piece(tuple(entry["shape"]), entry["axis"], entry["start"], entry["stop"])
    return Stored(piece, entry["shard"], *map(entry.get, Stored._fields[2:]))


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
