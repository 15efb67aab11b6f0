"""The main table as a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

COLOURS = {"paddle_moe": "#1f5fbf", "sonic": "#e8a33d", "grouped": "#b8bcc4"}


def draw(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """Draw each layer's step time as a multiple of the dense products'."""
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes, width = figure.subplots(), 0.28
    for place, (layer, colour) in enumerate(COLOURS.items()):
        mine = [row for row in rows if row["layer"] == layer]
        centres = [shapes.index(row["shape"]) + (place - 1) * width for row in mine]
        bars = axes.bar(centres, [row["ratio"] for row in mine], width, color=colour, label=layer)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="dense products alone")
    axes.set_xticks(range(len(shapes)), shapes)
    axes.set(title=title, ylabel="step time / dense (lower is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
