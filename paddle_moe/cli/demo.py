"""Train a small byte-level MoE language model, on one rank or under paddle.distributed.launch."""

from __future__ import annotations

import argparse
import contextlib
import io
from pathlib import Path

import paddle.distributed as dist

from ..demo import text, train
from ..demo.model import NUM_EXPERTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference manual)")
    add("--steps", type=int, default=500, help="training steps (%(default)s)")
    add("--picture", type=Path, default="routing.png", help="of the routing (%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if the model beats a bigram model."""
    if arguments.steps < 1:
        arguments.refuse(f"--steps must be at least 1, got {arguments.steps}")
    if NUM_EXPERTS % (ranks := dist.get_world_size()):
        arguments.refuse(f"its {NUM_EXPERTS} experts cannot be spread evenly over {ranks} ranks")
    try:
        content = text.read_text(arguments.text) if arguments.text else text.python_reference()
        corpus = text.Corpus.from_text(content)
    except text.TextError as error:
        arguments.refuse(f"cannot learn from --text {str(arguments.text)!r}: {error}")

    leads = dist.get_rank() == 0
    with contextlib.nullcontext() if leads else contextlib.redirect_stdout(io.StringIO()):
        loss, bigram_loss = train.run(corpus, arguments.steps, arguments.picture if leads else None)
        verdict = "beats" if loss < bigram_loss else "does not beat"
        print(f"Held-out loss {loss:.3f} {verdict} the bigram model's {bigram_loss:.3f}.")
    return 0 if loss < bigram_loss else 1
