"""A model's files, in a folder or on the hub, chosen as Transformers chooses them."""

from __future__ import annotations

import fnmatch
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from .config import Config
from .shards import Shards, read_header
from .stacked_scales import scales_within_stacks

CONFIG = "config.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_LFS_POINTER = b"version https://git-lfs"
_WEIGHT_SUFFIXES = ("safetensors", "bin", "pt", "pth", "pdparams", "gguf", "onnx", "h5", "msgpack")
_WEIGHT_FILES = [f"*.{suffix}{end}" for suffix in _WEIGHT_SUFFIXES for end in ("", ".index*.json")]


class ModelFiles:
    """One model. From the hub, a file is fetched when it is first needed.

    Attributes:
        name: The folder or the name on the hub.
        is_local: Whether it is a folder.
        config: Its settings.
        index: The name of the file that lists the shards, or None if there is one shard.
        shards: Its tensors.
    """

    def __init__(self, argument: str, folder_or_hub_name: str | os.PathLike[str]) -> None:
        if not isinstance(folder_or_hub_name, str | os.PathLike):
            raise TypeError(f"{argument} must be a path or a name, got {folder_or_hub_name!r}")
        self.name = os.fspath(folder_or_hub_name)
        self.is_local = Path(self.name).is_dir()
        if not self.is_local and (
            not isinstance(folder_or_hub_name, str) or self.name.startswith(("/", ".", "~"))
        ):
            raise FileNotFoundError(f"there is no folder {self.name}")
        self._fetched: dict[str, Path] = {}  # Each call to the hub is a request, even if cached.
        if self._has(_ADAPTER):
            raise ValueError(
                f"{self.name} holds an adapter ({_ADAPTER}), which Transformers would apply: merge "
                "it into the weights first, or move it away"
            )
        self.config = Config(self.name, self.json(CONFIG))
        weights = self._choose_weights()
        self.index = weights if weights.endswith(".json") else None
        if self.index is None:
            shard_of = dict.fromkeys(read_header(self.path(weights)).entries, weights)
        else:
            shard_of = self._read_index(weights)
        self.shards = Shards(shard_of, self.path, scales_within_stacks(shard_of))

    def path(self, name: str) -> Path:
        """Return where one of its files is on this machine."""
        path = self._fetch(name)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(
                    f"{path} is a git-lfs pointer, not the file itself: run `git lfs pull` there"
                )
        return path

    def json(self, name: str) -> dict[str, Any]:
        """Return the content of one of its files."""
        content = (path := self.path(name)).read_bytes()
        try:
            parsed = json.loads(content)
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(parsed, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return parsed

    def companions(self) -> dict[str, Path]:
        """Return the tokenizer's files and such: all but weights and the folders that hold them."""
        top = Path(
            self.name
            if self.is_local
            else huggingface_hub.snapshot_download(self.name, ignore_patterns=_WEIGHT_FILES)
        )
        found: dict[str, Path] = {}
        for folder, inner, names in os.walk(top):
            inner[:] = [name for name in inner if not name.startswith(".")]
            weights = {name for kind in _WEIGHT_FILES for name in fnmatch.filter(names, kind)}
            if weights and Path(folder) != top:
                inner.clear()
                continue
            paths = [Path(folder, name) for name in names if name not in weights]
            found |= {path.relative_to(top).as_posix(): path for path in paths}
        own = {CONFIG, self.index, *self.shards.shard_of.values()}
        return {name: path for name, path in sorted(found.items()) if name not in own}

    def _choose_weights(self) -> str:
        if (named := self.config.whole.get("transformers_weights")) is not None:
            return _require_inner(f"transformers_weights in {self.config.name}", named)
        if self._has(_SINGLE):
            return _SINGLE
        try:
            self._fetch(_INDEX)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} lacks the file {_SINGLE}, and {_INDEX} too; only safetensors can be "
                "read"
            ) from error
        return _INDEX

    def _read_index(self, name: str) -> dict[str, str]:
        shard_of = self.json(name).get("weight_map")
        if not isinstance(shard_of, dict):
            raise ValueError(f"the {name} of {self.name} lacks 'weight_map'")
        for shard in shard_of.values():
            _require_inner(f"a shard in the {name} of {self.name}", shard)
        return shard_of

    def _has(self, name: str) -> bool:
        try:
            self._fetch(name)
        except FileNotFoundError:
            return False
        return True

    def _fetch(self, name: str) -> Path:
        missing = f"{self.name} lacks the file {name}"
        if self.is_local:
            if not Path(self.name, name).is_file():
                raise FileNotFoundError(missing)
            return Path(self.name, name)
        if name not in self._fetched:
            try:
                self._fetched[name] = Path(huggingface_hub.hf_hub_download(self.name, name))
            except EntryNotFoundError as error:
                raise FileNotFoundError(f"{missing}: {error}") from error
        return self._fetched[name]


def _require_inner(what: str, name: object) -> str:
    """An export writes under these names, so none may lead out of its folder."""
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"{what} must name a file within the model's folder, got {name!r}")
    return name
