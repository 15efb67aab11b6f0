"""A model's files, in a folder or on the hub. A shard is fetched and opened only when needed."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open

from .._paddle.arrays import Array

_SINGLE = "model.safetensors"
_INDEX = f"{_SINGLE}.index.json"
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
}


class ModelFiles:
    """The configuration, and each tensor as a map of its file, which is read only where indexed."""

    def __init__(self, folder_or_hub_name: str | os.PathLike[str]) -> None:
        if not isinstance(folder_or_hub_name, str | os.PathLike):
            raise TypeError(
                f"folder_or_hub_name must be a path or a name, got {folder_or_hub_name!r}"
            )
        self.name = os.fspath(folder_or_hub_name)
        self._is_local = Path(self.name).is_dir()
        if not self._is_local and (
            not isinstance(folder_or_hub_name, str) or self.name.startswith(("/", ".", "~"))
        ):
            raise FileNotFoundError(f"there is no folder {self.name}")
        self._headers: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        self.config = self._json("config.json")
        try:
            self._shard_of: dict[str, str] = self._json(_INDEX)["weight_map"]
        except KeyError:
            raise ValueError(f"the {_INDEX} of {self.name} lacks 'weight_map'") from None
        except FileNotFoundError:
            self._shard_of = dict.fromkeys(self._header(_SINGLE)[2], _SINGLE)

    def __contains__(self, key: str) -> bool:
        return key in self._shard_of

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`."""
        return [key for key in self._shard_of if key.startswith(prefix)]

    def __getitem__(self, key: str) -> Array:
        if key not in self._shard_of:
            raise ValueError(f"{self.name} lacks the tensor {key}")
        path, start, header = self._header(self._shard_of[key])
        if key not in header:
            raise ValueError(f"the shard {path} lacks {key}, which the index puts there")
        entry = header[key]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{key} is quantised as {entry['dtype']}, which cannot be read")
        # The library's own reader has no FP8 type for NumPy.
        offset = start + entry["data_offsets"][0]
        return np.memmap(path, _DTYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))

    def _header(self, shard: str) -> tuple[Path, int, dict[str, Any]]:
        if shard not in self._headers:
            path = self._path(shard)
            try:
                safe_open(path, "numpy")  # Checks the header against the file.
            except SafetensorError as error:
                raise ValueError(f"the shard {path} is damaged or cut short: {error}") from error
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._headers[shard] = path, file.tell(), header
        return self._headers[shard]

    def _json(self, name: str) -> dict[str, Any]:
        path = self._path(name)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def _path(self, name: str) -> Path:
        missing = FileNotFoundError(f"{self.name} lacks the file {name}")
        if self._is_local:
            if not Path(self.name, name).is_file():
                raise missing
            return Path(self.name, name)
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except EntryNotFoundError as error:
            raise FileNotFoundError(f"{missing}: {error}") from error
