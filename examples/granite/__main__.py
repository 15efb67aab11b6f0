"""Tunes the experts of IBM's Granite with LoRA, and hands the model back to Transformers.

python examples/granite --text notes.txt --output tuned
"""

from __future__ import annotations

import argparse
import gc
import importlib.util
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

if not all(importlib.util.find_spec(name) for name in ("tokenizers", "torch", "transformers")):
    sys.exit('This example compares with Transformers: pip install ".[test-pretrained]"')

import huggingface_hub
import paddle
from comparison import Evaluation, distance, in_transformers
from corpus import Corpus, split
from decoder import Checkpoint, Decoder
from tokenizers import Tokenizer
from tuning import evaluate, tune

import paddle_moe
from paddle_moe.demo.text import TextError, python_reference, read_text

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLOAT32_TOLERANCE = 1e-3
BFLOAT16_TOLERANCE = 2**-7  # The widest step between two bfloat16 values.


def main() -> None:
    """Exit with a message if any check fails."""
    arguments = parse_arguments()
    checkpoint, corpus = read_inputs(arguments)
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Else a GPU's float32 products keep only 10 bits.
    paddle.seed(0)

    # The two frameworks take turns, so that only one copy of the model is in memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        print("Running the source in Transformers", flush=True)
        source = other_process.submit(in_transformers, checkpoint.folder, corpus.held_out).result()
        tuned = tune_and_export(checkpoint, corpus, source, arguments)
        gc.collect()
        print("Running the export in Transformers", flush=True)
        export = other_process.submit(in_transformers, arguments.output, corpus.held_out).result()

    print(f"Held-out loss in Transformers: {source.loss:.4f} before, {export.loss:.4f} after")
    error = distance("Tuned model against the export", tuned, export)
    require(error <= BFLOAT16_TOLERANCE, f"{arguments.output} does not give the tuned logits")
    require(export.loss < source.loss, "rounding to the source's type has undone the tuning")
    print(f"The tuned model is in {arguments.output}")


def tune_and_export(
    checkpoint: Checkpoint, corpus: Corpus, source: Evaluation, arguments: argparse.Namespace
) -> Evaluation:
    """Return the results of the tuned model, from before its adapters are merged."""
    model = Decoder(checkpoint)
    before = evaluate(model, corpus.held_out)
    error = distance("Decoder against the source", before, source)
    require(error <= FLOAT32_TOLERANCE, "the decoder does not give Transformers' logits")

    tune(model, corpus, arguments.rate)
    after = evaluate(model, corpus.held_out)
    print(f"Held-out loss in Paddle: {before.loss:.4f} before, {after.loss:.4f} after")
    distance("Tuned model against the source", after, source)
    require(
        after.loss < before.loss,
        "held-out loss did not fall, so nothing was exported; try a lower --rate or a longer text",
    )

    paddle_moe.merge_lora(model)
    blocks = {layer: block.moe for layer, block in enumerate(model.blocks)}
    paddle_moe.export_pretrained(blocks, checkpoint.folder, arguments.output)
    return after


def parse_arguments() -> argparse.Namespace:
    """Refuse now what would otherwise fail after minutes of work."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference manual)")
    add("--output", type=Path, required=True, metavar="FOLDER", help="a new or empty one")
    add("--model", default=MODEL, help="a folder, or a name on the hub (%(default)s)")
    add("--steps", type=int, default=8, help="training steps (%(default)s)")
    add("--rate", type=float, default=1e-3, help="the first step's learning rate (%(default)s)")
    arguments = parser.parse_args()
    for name in ("steps", "rate"):
        if not 0 < getattr(arguments, name) < math.inf:
            parser.error(f"--{name} must be positive, got {getattr(arguments, name)}")
    output = arguments.output.resolve()
    nearest = next(path for path in (output, *output.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        parser.error(f"--output cannot be written: {nearest} is not a folder that you may write to")
    if nearest == output and any(output.iterdir()):
        parser.error(f"--output must be a new or empty folder, and {output} is not empty")
    if output.is_relative_to(Path(arguments.model).resolve()):
        parser.error("--output must be outside --model")
    return arguments


def read_inputs(arguments: argparse.Namespace) -> tuple[Checkpoint, Corpus]:
    """The text comes first, so that a mistake in it does not wait for the download."""
    try:
        text = read_text(arguments.text) if arguments.text else python_reference()
        tokenizer = Tokenizer.from_str(
            (fetch(arguments.model, "tokenizer.json") / "tokenizer.json").read_text("utf-8")
        )
        corpus = split(text, tokenizer, arguments.steps)
        return Checkpoint(fetch(arguments.model, "*")), corpus
    except TextError as error:
        sys.exit(f"Cannot learn from --text {arguments.text}: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use --model {arguments.model}: {error}")


def fetch(model: str, pattern: str) -> Path:
    """Return a folder that has those of the model's files that match."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise FileNotFoundError("there is no such folder")
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=pattern))


def require(holds: bool, message: str) -> None:
    """Exit with `message` otherwise."""
    if not holds:
        sys.exit(f"Failed: {message}")


if __name__ == "__main__":
    main()
