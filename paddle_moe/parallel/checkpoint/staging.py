"""Reading all that a rank will load into host memory, so that a fault changes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from ..._paddle import arrays
from ..._paddle.arrays import Array
from ..._paddle.tensors import dtype_name
from .errors import CheckpointError
from .files import Reader, checksum_of
from .pieces import Piece
from .slices import cut_to_slice
from .slots import MASTER_WEIGHT, Slots, slot_key
from .state import Held


class Staged(NamedTuple):
    """A tensor's new values, in its own type."""

    key: str
    tensor: Tensor
    values: Array


def stage(reader: Reader, of_model: Mapping[str, Held], slots: Slots) -> list[Staged]:
    """Return the values of each of this rank's tensors, or raise if any does not fit."""
    sources = list(_sources(reader, of_model, slots))
    for source, held in sources:
        _require_fit(reader, source, held)
    staged: dict[int, Staged] = {}
    for source, held in sources:
        if held.size == 0:
            continue
        values = _converted(source, _read(reader, source, held), dtype_name(held.tensor))
        values = cut_to_slice(values, held)
        first = staged.setdefault(id(held.tensor), Staged(source, held.tensor, values))
        if first.values is not values and checksum_of(first.values) != checksum_of(values):
            raise CheckpointError(
                f"{first.key} and {source} are one tensor here, but differ in {reader.folder}"
            )
    # A parameter that was frozen then has no saved slots, and starts afresh.
    for key, held in slots.by_key().items():
        if key in slots.starts:
            staged[id(held.tensor)] = Staged(key, held.tensor, arrays.read(slots.starts[key]))
    return list(staged.values())


def _sources(
    reader: Reader, of_model: Mapping[str, Held], slots: Slots
) -> Iterator[tuple[str, Held]]:
    def source_of_weight(key: str, held: Held) -> str:
        # A weight and its master stand in for each other, when the precision changes.
        master, is_wide = slot_key(key, MASTER_WEIGHT), dtype_name(held.tensor)[-2:] in ("32", "64")
        return master if is_wide and master in reader.manifest.tensors else key

    for key, held in of_model.items():
        yield source_of_weight(key, held), held
        own, saved = dict(slots.held.get(key, {})), slots.saved.get(key, set())
        if (master := own.pop(MASTER_WEIGHT, None)) is not None:
            yield source_of_weight(key, master), master
        if own and saved and saved != own.keys():
            raise CheckpointError(
                f"the optimizer keeps {sorted(own)} for {key}, but {reader.folder} holds "
                f"{sorted(saved)}"
            )
        yield from ((slot_key(key, name), slot) for name, slot in own.items() if name in saved)


def _require_fit(reader: Reader, source: str, held: Held) -> None:
    if source not in reader.manifest.tensors:
        raise CheckpointError(f"{reader.folder} lacks {source}")
    if reader.shape(source) != held.piece.shape and not _is_one_ranks_power(reader, source):
        raise CheckpointError(
            f"{source} has shape {list(reader.shape(source))} in {reader.folder}, but "
            f"{list(held.piece.shape)} here"
        )
    arrays.require_started(held.tensor)


def _is_one_ranks_power(reader: Reader, source: str) -> bool:
    """NAdam and RAdam repeat a power of beta for each element. Version 1 kept one rank's."""
    return reader.manifest.version == 1 and source.endswith("_pow")


def _read(reader: Reader, source: str, held: Held) -> Array:
    if reader.shape(source) == held.piece.shape:
        parts = [reader.read(source, piece) for piece, _ in held.pieces()]
        if held.experts is None:
            return parts[0]
        free_rows = held.piece.own_shape()[held.piece.axis] - len(parts)
        return np.concatenate(parts + parts[-1:] * free_rows, held.piece.axis)
    power = reader.read(source, Piece(reader.shape(source), 0, 0, 1)).flat[0]
    return np.full(held.piece.own_shape(), power)


def _converted(source: str, values: Array, dtype: str) -> Array:
    """Floats may be rounded. Nothing else may change a value."""
    if values.dtype == dtype:
        return values
    is_float = "float" in dtype
    if is_float == ("float" in values.dtype.name):
        with np.errstate(over="ignore"):
            result = values.astype(dtype)
        same = np.isfinite(result) == np.isfinite(values) if is_float else result == values
        if same.all():
            return result
    raise CheckpointError(f"{source} was saved as {values.dtype}, and does not fit {dtype}")
