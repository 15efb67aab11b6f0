"""What Transformers makes of a model's folder, and how far our results are from that."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Evaluation(NamedTuple):
    """A model's results on the held-out windows."""

    loss: float  # In nats per token.
    logits: NDArray[np.float32]  # [tokens, vocabulary], of the first window.


def in_transformers(folder: Path, windows: NDArray[np.int64]) -> Evaluation:
    """Evaluate in float32. Call it in a process without Paddle, whose libraries may clash."""
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))  # Paddle's import asks for one.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.from_numpy(windows)
    with torch.no_grad():
        logits = model(tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    del model
    gc.collect()  # The other process is about to need the memory.
    return Evaluation(loss.item(), logits[0].numpy())


def distance(what: str, ours: Evaluation, theirs: Evaluation) -> float:
    """Print the relative differences of the tokens' logits, and return their median.

    Where two experts nearly tie, rounding decides between them. That moves a few tokens by far
    more than rounding itself does.
    """
    norm = np.linalg.norm
    errors = norm(ours.logits - theirs.logits, axis=-1) / norm(theirs.logits, axis=-1)
    median = float(np.median(errors))
    print(f"{what}: logits differ by {median:.1e} at the median token, {errors.max():.1e} at most")
    return median
