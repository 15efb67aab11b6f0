"""FP8 scales that lie in a stack of all experts, under another name than their weights.

Transformers saves a model so if it has quantised it itself: the weights go back to the family's own
keys, while their scales keep the keys that they have in memory.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from .formats import FP8_SCALES
from .shards import Part

_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"
_OF_ONE_EXPERT = re.compile(r"(.*\.)experts\.([0-9]+)\.(\w+)\.weight")
_OF_ALL_EXPERTS = re.compile(r"(.*\.)(input|output)_linear\.weight")
# For each projection: its stack, and which half of the rows it has there, if not all.
_PROJECTIONS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("gate_proj", "w1"), (_UP, 0)),
    **dict.fromkeys(("up_proj", "w3"), (_UP, 1)),
    **dict.fromkeys(("down_proj", "w2"), (_DOWN, None)),
}


def scales_within_stacks(keys: Collection[str]) -> dict[str, Part]:
    """Return where such scales lie, by the keys that they would have beside their weights."""
    parts = {key + FP8_SCALES: _part_for(key) for key in keys if key.endswith(".weight")}
    return {
        key: part for key, part in parts.items() if part and part.of in keys and key not in keys
    }


def _part_for(key: str) -> Part | None:
    if (found := _OF_ONE_EXPERT.fullmatch(key)) and found[3] in _PROJECTIONS:
        stack, half = _PROJECTIONS[found[3]]
        return Part(found[1] + stack + FP8_SCALES, int(found[2]), half)
    if found := _OF_ALL_EXPERTS.fullmatch(key):
        return Part(found[1] + (_UP if found[2] == "input" else _DOWN) + FP8_SCALES)
    return None
