"""Checks results, then measures speed and memory. Without a GPU, only `loop` and `placement` run.

On several ranks, under paddle.distributed.launch, it counts the bytes that they exchange.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import paddle

from . import (
    crowding,
    exchange,
    fp8,
    layers,
    link,
    loop,
    options,
    placement,
    quantized,
    routing,
    variants,
)
from .shapes import SHAPES, STANDING

SECTIONS = (
    "layers",
    "crowding",
    "link",
    "loop",
    "variants",
    "fp8",
    "quantized",
    "options",
    "routing",
    "placement",
)
PEERS = ("dense", "grouped", "sonic")


def main() -> None:
    """Run the chosen sections."""
    on_gpu = paddle.get_device() != "cpu"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)

    def add_list(flag: str, choices: tuple[str, ...], default: tuple[str, ...]) -> None:
        def parse(text: str) -> list[str]:
            names = [name for name in text.split(",") if name]
            if not set(names) <= set(choices):
                raise argparse.ArgumentTypeError(f"takes any of {','.join(choices)}; got {text!r}")
            return names

        help_text = f"any of {','.join(choices)} (default: %(default)s)"
        parser.add_argument(flag, type=parse, default=",".join(default), help=help_text)

    sections: tuple[str, ...] = SECTIONS if on_gpu else ("loop", "placement")
    if paddle.distributed.get_world_size() > 1:
        sections = ("exchange",)
    add_list("--sections", sections, sections)
    add_list("--shapes", tuple(SHAPES), tuple(STANDING))
    add_list("--peers", PEERS, PEERS[:2])
    parser.add_argument("--chart", type=Path, help="draw the main table into this picture")
    parser.add_argument(
        "--routing", type=Path, help="an .npz file with expert_ids[layers, tokens, 8] of 32 experts"
    )
    parser.add_argument(
        "--products-only", action="store_true", help="of the Paddle loop, time only its products"
    )
    arguments = parser.parse_args()
    if arguments.chart and "dense" not in arguments.peers:
        parser.error("--chart needs dense among the --peers")
    if arguments.sections == ["placement"] and not arguments.routing:
        parser.error("the placement section needs --routing")

    if "layers" in arguments.sections:
        layers.report(arguments.shapes, arguments.peers, arguments.chart)
    if "crowding" in arguments.sections:
        crowding.report(arguments.shapes)
    if "link" in arguments.sections:
        link.report()
    if "loop" in arguments.sections:
        loop.report(
            with_peers=on_gpu and bool(arguments.peers), with_whole_loop=not arguments.products_only
        )
    if "variants" in arguments.sections:
        variants.report(arguments.shapes, arguments.routing, "dense" in arguments.peers)
    if "fp8" in arguments.sections:
        fp8.report(arguments.shapes)
    if "quantized" in arguments.sections:
        quantized.report()
    if "options" in arguments.sections:
        options.report()
    if "exchange" in arguments.sections:
        exchange.report(arguments.shapes)
    if "routing" in arguments.sections:
        routing.report()
    if "placement" in arguments.sections and arguments.routing:
        placement.report(arguments.routing, with_times=on_gpu)


if __name__ == "__main__":
    main()
