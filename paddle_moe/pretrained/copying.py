"""Copying a model into a draft: as it is, or with its quantised weights expanded to bfloat16."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from .._paddle.arrays import Array
from .draft import Draft
from .files import CONFIG, ModelFiles
from .formats import Weight, open_quantized, rounded, weight_key
from .shards import Shards, flush

_CHUNK_BYTES = 2**24
Advance = Callable[[int], object]  # Told of each run of bytes that is done.


class ModelCopy:
    """The copy of `source` in `draft`. Each shard may be written by another rank.

    Attributes:
        names: Those of its shards.
        shards: The copy's tensors.
    """

    def __init__(self, source: ModelFiles, draft: Draft) -> None:
        self._source, self._draft = source, draft
        self.names = sorted(set(source.shards.shard_of.values()))
        self.shards = source.shards.copied_to(draft.path)

    def source_size(self, name: str) -> int:
        """Return the bytes of one of the source's shards."""
        return self._source.path(name).stat().st_size

    def weight_for(self, weight: Weight) -> Weight:
        """Return what encodes values for the copy of one of the source's weights."""
        return weight

    def write_shard(self, name: str, advance: Advance) -> None:
        """Write one shard."""
        self._source.shards.header(name)  # Refuses a damaged one.
        _copy_file(self._source.path(name), self._draft.new_file(name), advance)

    def write_companions(self) -> None:
        """Write the tokenizer's files and such."""
        for name, path in self._source.companions().items():
            _copy_file(path, self._draft.new_file(name))

    def write_config(self) -> None:
        """Write the index and the configuration. Do it last, since the draft then loads."""
        for name in filter(None, (self._source.index, CONFIG)):
            _copy_file(self._source.path(name), self._draft.new_file(name))


class ExpandedCopy(ModelCopy):
    """A copy that is no longer quantised. It holds one shard in memory at a time."""

    def __init__(self, source: ModelFiles, draft: Draft) -> None:
        super().__init__(source, draft)
        listed = source.shards.shard_of
        self._weights: dict[str, Weight] = {}
        for key in dict.fromkeys(weight_key(key, listed) for key in listed):
            if (weight := open_quantized(source.shards, key, source.config)) is not None:
                self._weights[key] = weight
        source.shards.require_listed("")  # Only listed tensors are written.
        # A weight goes where its first tensor lay, so a shard of nothing but scales disappears.
        replaced = {key for weight in self._weights.values() for key in weight.keys}
        shard_of = {key: shard for key, shard in listed.items() if key not in replaced}
        shard_of |= {key: listed[weight.keys[0]] for key, weight in self._weights.items()}
        self.names = sorted(set(shard_of.values()))
        self.shards = Shards(shard_of, draft.path.joinpath)

    def weight_for(self, weight: Weight) -> Weight:
        """As for `ModelCopy`, once the shards are written."""
        return Weight(self.shards, weight.key, (weight.key,))

    def write_shard(self, name: str, advance: Advance) -> None:
        """As for `ModelCopy`."""
        source, tensors = self._source.shards, {}
        for key in (key for key, shard in self.shards.shard_of.items() if shard == name):
            weight = self._weights.get(key)
            tensors[key] = np.array(source.read(key)) if weight is None else _expanded(weight)
        path = self._draft.new_file(name)
        save_file(tensors, path, source.header(name).metadata)
        path.chmod(self._draft.path.stat().st_mode & 0o666)  # The library ignores the umask.
        flush(path)
        advance(self.source_size(name))

    def write_config(self) -> None:
        """As for `ModelCopy`."""
        if (name := self._source.index) is not None:
            index = self._source.json(name)
            index["weight_map"] = self.shards.shard_of
            size = sum(self.shards.read(key).nbytes for key in self.shards.shard_of)
            index["metadata"] = (index.get("metadata") or {}) | {"total_size": size}
            _write_json(self._draft.new_file(name), index)
        _write_json(self._draft.new_file(CONFIG), _unquantized(self._source.config.whole))


def _expanded(weight: Weight) -> Array:
    values = np.empty(weight.shape, ml_dtypes.bfloat16)
    for row in range(len(values)) if values.ndim > 2 else (...,):
        values[row] = rounded(weight.key, weight.decode(row), values.dtype)
    return values


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    corrected = {name: value for name, value in config.items() if name != "quantization_config"}
    for name in ("dtype", "torch_dtype"):
        if str(config.get(name)).startswith("float8"):
            corrected[name] = "bfloat16"
    if config.get("text_config"):
        corrected["text_config"] = _unquantized(config["text_config"])
    return corrected


def _copy_file(source: Path, target: Path, advance: Advance = lambda _: None) -> None:
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(_CHUNK_BYTES):
            advance(writer.write(chunk))
    flush(target)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    flush(path)
