"""The command line: `python -m paddle_moe demo`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from .demo import text, train


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m paddle_moe")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="train a small byte-level MoE language model")
    demo.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference manual)"
    )
    demo.add_argument("--steps", type=int, default=500, help="training steps (%(default)s)")
    arguments = parser.parse_args(argv)

    if arguments.steps < 1:
        demo.error(f"--steps must be at least 1, got {arguments.steps}")
    try:
        content = text.read_text(arguments.text) if arguments.text else text.python_reference()
        corpus = text.Corpus.from_text(content)
    except text.TextError as error:
        demo.error(f"cannot learn from --text {str(arguments.text)!r}: {error}")

    loss, bigram_loss = train.run(corpus, arguments.steps)
    verdict = "beats" if loss < bigram_loss else "does not beat"
    print(f"Held-out loss {loss:.3f} {verdict} the bigram model's {bigram_loss:.3f}.")
    return 0 if loss < bigram_loss else 1


if __name__ == "__main__":
    raise SystemExit(main())
