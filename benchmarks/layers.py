"""The main table: our layer beside its peers, in bfloat16."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle

from .data import random_layer, relative_errors
from .report import print_table, run_peers
from .shapes import ACCURACY, SHAPES
from .workload import Workload

OURS = "paddle_moe"
Row = dict[str, Any]


def report(shapes: list[str], peers: list[str], chart: Path | None) -> None:
    """Check our results at each shape, then time every layer."""
    rows: list[Row] = []
    for name in shapes:
        workload = Workload(SHAPES[name])
        workload.check()
        rows.append({"shape": name, "layer": OURS, **workload.measure()})
        del workload
        paddle.device.cuda.empty_cache()
    if peers:
        rows += run_peers(",".join(peers), *shapes)
    rows.sort(key=lambda row: shapes.index(row["shape"]))
    dense = {row["shape"]: row["step_ms"] for row in rows if row["layer"] == "dense"}
    for row in rows:
        row["ratio"] = row["step_ms"] / dense[row["shape"]] if dense else None

    header = ["Shape", "Layer", "Forward ms", "Step ms", "TFLOP/s", "Step / dense", "Held MiB"]
    title = f"{paddle.device.cuda.get_device_name()}, Paddle {paddle.__version__}, bfloat16"
    print_table(title, header, map(_cells, rows))
    if "grouped" in peers:
        _report_errors()
    if chart:
        from .chart import draw

        draw([row for row in rows if row["layer"] != "dense"], title, chart)


def _cells(row: Row) -> list[str]:
    return [
        row["shape"],
        row["layer"],
        f"{row['forward_ms']:.3f}",
        f"{row['step_ms']:.3f}",
        f"{SHAPES[row['shape']].flops / row['step_ms'] / 1e9:.0f}",
        f"{row['ratio']:.2f}" if row["ratio"] else "",
        f"{row['held_mib']:.0f}" if "held_mib" in row and row["layer"] != "dense" else "",
    ]


def _report_errors() -> None:
    workload = Workload(ACCURACY)
    results = workload.results(workload.y_grad)
    ours = relative_errors(ACCURACY, random_layer(ACCURACY, "bfloat16"), results)
    (grouped,) = run_peers("errors")
    rows = [
        [layer, *(f"{errors[name]:.4f}" for name in ours)]
        for layer, errors in ((OURS, ours), ("grouped", grouped))
    ]
    print_table("Relative error of the output and each gradient", ["Layer", *ours], rows)
