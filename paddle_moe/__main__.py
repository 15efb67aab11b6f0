"""The command line: `python -m paddle_moe demo`, `info` and `bench`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from .cli import bench, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m paddle_moe")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"demo": demo, "info": info, "bench": bench}.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(own)
        own.set_defaults(run=command.run, refuse=own.error)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


if __name__ == "__main__":
    raise SystemExit(main())
