"""Cuts a text into windows of tokens, and holds its last tenth out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from paddle_moe.demo.text import TextError

CONTEXT = 128
BATCH = 2
HELD_OUT_WINDOWS = 4
PIECE = 2048  # Characters that are tokenised at once.

Windows = NDArray[np.int64]  # [count, CONTEXT + 1]: each token but the last predicts the next.


class Corpus(NamedTuple):
    """A batch of windows for each step, and windows that no step sees."""

    batches: list[Windows]
    held_out: Windows


def split(text: str, tokenizer: Tokenizer, steps: int) -> Corpus:
    """Draw the windows at random. Those of a short text come round again."""
    rng, border = np.random.default_rng(0), len(text) * 9 // 10
    train, held_out = (
        np.array(list(itertools.islice(_windows(part, tokenizer, rng), count)), np.int64)
        for part, count in ((text[:border], steps * BATCH), (text[border:], HELD_OUT_WINDOWS))
    )
    if not len(train) or not len(held_out):
        raise TextError(
            f"it is too short, at {len(text):,} characters: both its last tenth and the rest need "
            f"{CONTEXT + 1} tokens, which takes about 7,000 characters of English"
        )
    train = np.resize(rng.permutation(train), (steps, BATCH, CONTEXT + 1))
    return Corpus(list(train), held_out)


def _windows(text: str, tokenizer: Tokenizer, rng: np.random.Generator) -> Iterator[list[int]]:
    """Tokenise only as much as is asked for, so that a large file costs no more than a small."""
    for start in rng.permutation(range(0, len(text), PIECE)):
        tokens = tokenizer.encode(text[start : start + PIECE], add_special_tokens=False).ids
        for end in range(CONTEXT + 1, len(tokens) + 1, CONTEXT + 1):
            yield tokens[end - CONTEXT - 1 : end]
