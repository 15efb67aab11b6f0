"""Where a block's parameters lie among another library's tensors, as data that runs both ways.

Results have the type of what was given, and may be views of it.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from .._paddle.arrays import Array

Index = int | EllipsisType  # One along the first axis, or the whole.
Shape = tuple[int, ...]

EXPERT_ID = "{expert}"


class Columns(enum.Enum):
    """Which of a parameter's output columns, whose gate half comes first, a tensor holds."""

    ALL = enum.auto()
    GATE = enum.auto()
    UP = enum.auto()
    INTERLEAVED = enum.auto()  # All, as gate, up, gate, up and so on.


@dataclass(frozen=True)
class Stored:
    """How one parameter, or half of one, is stored.

    Attributes:
        parameter: Its key in the state dict of an `MoE`.
        key: The tensor's, within the block. With "{expert}" in it, each routed expert has a tensor
            of its own; without, they are stacked along the first axis.
        out_in: Whether a matrix is `[out, in]`, as PyTorch's linear layers have it.
        columns: Those that it holds.
        as_row: Whether a vector is `[1, n]`.
    """

    parameter: str
    key: str
    out_in: bool = False
    columns: Columns = Columns.ALL
    as_row: bool = False

    @property
    def is_routed(self) -> bool:
        """Whether it belongs to the routed experts."""
        return self.parameter.startswith("experts.")

    @property
    def is_stacked(self) -> bool:
        """Whether one tensor holds several routed experts."""
        return self.is_routed and EXPERT_ID not in self.key

    def matches(self, key: str) -> bool:
        """Say whether `key` is this one's, for any expert."""
        pattern = "[0-9]+".join(map(re.escape, self.key.split(EXPERT_ID)))
        return re.fullmatch(pattern, key) is not None

    def shape_for(self, shape: Sequence[int]) -> Shape:
        """Return the shape that `from_parameter` gives to values of this shape."""
        *rows, width = shape
        shape = (*rows, width // 2 if self.columns in (Columns.GATE, Columns.UP) else width)
        return (1, *shape) if self.as_row else shape[::-1] if self.out_in else shape

    def from_parameter(self, values: Array) -> Array:
        """Lay out a parameter's matrix or vector as it is stored."""
        half = values.shape[-1] // 2
        if self.columns is Columns.GATE:
            values = values[..., :half]
        elif self.columns is Columns.UP:
            values = values[..., half:]
        elif self.columns is Columns.INTERLEAVED:
            values = np.stack([values[..., :half], values[..., half:]], -1).reshape(values.shape)
        return values.reshape([1, -1]) if self.as_row else values.T if self.out_in else values

    def to_parameter(self, values: Array) -> Array:
        """Undo `from_parameter`. A half stays a half."""
        values = values.reshape([-1]) if self.as_row else values.T if self.out_in else values
        if self.columns is Columns.INTERLEAVED:
            return _side_by_side([values[..., ::2], values[..., 1::2]])
        return values


class Piece(NamedTuple):
    """One matrix or vector: `tensors[key][row]` is `stored.from_parameter(parameter[slot])`."""

    stored: Stored
    key: str
    row: Index
    slot: Index


@dataclass(frozen=True)
class WeightMap:
    """One way to store a block. Maps of its parts are joined with `+`.

    In the methods, `experts` are the ids of those in the parameters, in order: for a layer,
    `moe.experts.placement.local_experts`. No other expert is touched.
    """

    entries: tuple[Stored, ...] = ()

    def __add__(self, other: WeightMap) -> WeightMap:
        return WeightMap(self.entries + other.entries)

    @property
    def parameters(self) -> list[str]:
        """The keys in the state dict of an `MoE` that it covers."""
        return list(dict.fromkeys(stored.parameter for stored in self.entries))

    def without(self, prefix: str) -> WeightMap:
        """Leave out the parameters whose keys start so."""
        return WeightMap(tuple(s for s in self.entries if not s.parameter.startswith(prefix)))

    def pieces(self, experts: Sequence[int]) -> list[Piece]:
        """List all that is stored."""
        pieces = []
        for stored in self.entries:
            if not stored.is_routed:
                is_stack_of_one = stored.parameter.startswith("shared.expert.")
                pieces.append(Piece(stored, stored.key, ..., 0 if is_stack_of_one else ...))
                continue
            for slot, expert in enumerate(experts):
                row: Index = expert if stored.is_stacked else ...
                pieces.append(Piece(stored, stored.key.replace(EXPERT_ID, str(expert)), row, slot))
        return pieces

    def to_parameter(self, name: str, tensors: Mapping[str, Any], experts: Sequence[int]) -> Array:
        """Put one of `parameters` together. `tensors` are only indexed, so they may be lazy."""
        halves: dict[Index, list[Piece]] = {}
        for piece in self.pieces(experts):
            if piece.stored.parameter == name:
                halves.setdefault(piece.slot, []).append(piece)
        slots = [
            _side_by_side(
                piece.stored.to_parameter(tensors[piece.key][piece.row])
                for piece in sorted(pieces, key=lambda piece: piece.stored.columns is Columns.UP)
            )
            for pieces in halves.values()
        ]
        return slots[0] if ... in halves else np.stack(slots)


def closest_map(maps: Iterable[WeightMap], keys: Sequence[str]) -> WeightMap:
    """Return the first of the maps that explains the most keys."""
    return max(maps, key=lambda m: sum(any(s.matches(key) for s in m.entries) for key in keys))


def _side_by_side(halves: Iterable[Array]) -> Array:
    return np.ascontiguousarray(np.concatenate(list(halves), -1))
