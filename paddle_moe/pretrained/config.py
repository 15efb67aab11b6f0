"""A model's config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..checks import require_flag

_REQUIRED = object()


class Config:
    """The settings of a language model, alone or within a multimodal one.

    Attributes:
        name: For messages.
        whole: All that the file holds.
        values: The language model's settings.
    """

    def __init__(self, model_name: str, whole: Mapping[str, Any]) -> None:
        self.name, self.whole = f"the config.json of {model_name}", whole
        self.values: Mapping[str, Any] = whole.get("text_config") or whole
        if not isinstance(self.values, Mapping):
            raise ValueError(f"text_config in {self.name} must be a JSON object")

    def get(self, *names: str, default: Any = _REQUIRED) -> Any:
        """Return a setting that goes by several names. Those that are not null must agree."""
        found = {name: self.values[name] for name in names if name in self.values}
        if not found and default is _REQUIRED:
            raise ValueError(f"{self.name} lacks {names[0]!r}")
        given = [value for value in found.values() if value is not None]
        if any(value != given[0] for value in given[1:]):
            raise ValueError(f"{self.name} gives one setting different values: {found}")
        return given[0] if given else None if found else default

    def flag(self, name: str, default: Any = _REQUIRED) -> bool:
        """Return a Boolean setting. Null is false, as in Transformers."""
        value = self.get(name, default=default)
        return value is not None and require_flag(name, value)

    def quantization(self) -> Mapping[str, Any]:
        """Return how the weights are quantised, which is empty if they are not."""
        found = self.whole.get("quantization_config") or self.values.get("quantization_config")
        if not isinstance(found or {}, Mapping):
            raise ValueError(f"quantization_config in {self.name} must be a JSON object")
        return found or {}
