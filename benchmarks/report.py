"""Markdown tables, and the figures of the peers' process."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is measured."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def run_peers(*arguments: str) -> list[dict[str, Any]]:
    """Run `benchmarks.peers`, which needs PyTorch, and return its lines."""
    command = [sys.executable, "-m", "benchmarks.peers", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise SystemExit("the peers failed, as reported above; --peers '' runs without them")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
