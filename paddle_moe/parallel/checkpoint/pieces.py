"""The parts of a tensor that ranks hold."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Piece(NamedTuple):
    """The part of a tensor from `start` to `stop` along `axis`."""

    shape: tuple[int, ...]  # Of the whole.
    axis: int = 0
    start: int = 0
    stop: int | None = None  # None for the whole.

    def ranges(self) -> list[range]:
        """Return its indices along each axis of the whole."""
        ranges = [range(size) for size in self.shape]
        if self.stop is not None:
            ranges[self.axis] = range(self.start, self.stop)
        return ranges

    def own_shape(self) -> tuple[int, ...]:
        """Return the shape of the part."""
        return tuple(map(len, self.ranges()))


def flaw_in(pieces: Collection[Piece]) -> str | None:
    """Say why these do not make up one whole tensor, or return None if they do."""
    shapes = sorted({piece.shape for piece in pieces})
    if len(shapes) != 1:
        return f"it has the shapes {[list(shape) for shape in shapes]}"
    (shape,), parts = shapes, [piece for piece in pieces if piece.stop is not None]
    if not parts:
        return None
    axis, spans = parts[0].axis, sorted((part.start, part.stop or 0) for part in parts)
    if any(part.axis != axis for part in parts) or axis not in range(len(shape)):
        return "its pieces are not cut along one of its axes"
    if not all(0 <= start <= stop <= shape[axis] for start, stop in spans):
        return "a piece lies outside it"
    covered = 0 if len(parts) == len(pieces) else shape[axis]
    for start, stop in (*spans, (shape[axis], shape[axis])):
        if start > covered:
            return f"no piece holds {covered} to {start} along axis {axis}"
        covered = max(covered, stop)
    return None
