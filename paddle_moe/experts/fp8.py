"""Sharing one cast of the weights among the micro-batches of an optimizer step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from paddle import nn

from ..checks import require_layer


@contextmanager
def keep_fp8_weights(model: nn.Layer) -> Iterator[None]:
    """Within this `with` block, each FP8 layer casts its weights once, and not in every call.

    Put it around the micro-batches of one optimizer step, or around an evaluation, and change no
    weights inside it. If you do, they are cast again as soon as Paddle counts the write, or one of
    a sample of the values differs. The copies are freed when the block ends. A CUDA graph
    does not share them: it casts in every replay.

    Args:
        model: A whole model, or one layer. Layers without `precision="fp8"` are left alone.
    """
    require_layer("model", model)
    layers = model.sublayers(include_self=True)
    kept = [copies for layer in layers if (copies := getattr(layer, "fp8_copies", None))]
    for copies in kept:
        copies.keep()
    try:
        yield
    finally:
        for copies in kept:
            copies.release()
