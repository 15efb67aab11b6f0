"""The text to learn from, and the bigram model that sets the bar."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

VOCABULARY = 256
SHORTEST_BYTES = 2_000
LONGEST_BYTES = 2**28

Bytes = NDArray[np.uint8]


class TextError(ValueError):
    """The text cannot be used; the message says why."""


@dataclass(frozen=True)
class Corpus:
    """A text's bytes, with the last tenth held out."""

    train: Bytes
    held_out: Bytes

    @classmethod
    def from_text(cls, text: str) -> Corpus:
        """Split `text`, encoded as UTF-8."""
        data = np.frombuffer(text.encode(), np.uint8)
        if len(data) < SHORTEST_BYTES:
            raise TextError(f"it has {len(data)} bytes, and at least {SHORTEST_BYTES} are needed")
        return cls(*np.split(data, [len(data) * 9 // 10]))

    def bigram_loss(self, windows: Bytes) -> float:
        """Return the nats per byte on `windows` of a smoothed model of the training byte pairs."""
        counts = np.full((VOCABULARY, VOCABULARY), 0.01)
        np.add.at(counts, (self.train[:-1], self.train[1:]), 1)
        probabilities = counts / counts.sum(axis=1, keepdims=True)
        return float(-np.log(probabilities[windows[:, :-1], windows[:, 1:]]).mean())


def python_reference() -> str:
    """Return Python's language reference, which ships with Python."""
    # Topics quote one another; a repeated paragraph would leak into the held-out part.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def read_text(path: Path) -> str:
    """Read a UTF-8 file. A byte-order mark and the kind of line ending make no difference."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_BYTES + 1)
    except OSError as error:
        raise TextError(error.strerror) from error
    except UnicodeDecodeError as error:
        raise TextError(f"it is not UTF-8 ({error.reason}); save it as UTF-8") from error
    if "\0" in text:
        raise TextError("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    if len(text) > LONGEST_BYTES:
        raise TextError(f"it is longer than {LONGEST_BYTES:,} characters; pass a part of it")
    return text
