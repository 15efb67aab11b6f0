"""The routing monitor's picture."""

from __future__ import annotations

import os

import numpy as np

try:
    from matplotlib import colormaps
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("the routing picture needs matplotlib: pip install matplotlib") from error

_MOST_LABELS = 24


def draw(
    loads: dict[str, tuple[int, ...]],
    imbalance: dict[str, list[tuple[int, float]]],
    path: str | os.PathLike[str],
) -> None:
    """Draw layers by experts on the left, and imbalance over time on the right."""
    # A dollar sign would start a formula.
    labels = [name.removesuffix(".router").replace("$", r"\$") or "router" for name in loads]
    labelled = range(0, len(labels), -(-len(labels) // _MOST_LABELS))
    figure = Figure((12, 3 + min(len(labels), _MOST_LABELS) / 6), layout="constrained")
    grid, curves = figure.subplots(1, 2, width_ratios=(3, 2))

    relative = np.full((len(loads), max(map(len, loads.values()))), np.nan)
    for row, load in enumerate(loads.values()):
        relative[row, : len(load)] = np.array(load) * len(load) / max(1, sum(load))
    scale = TwoSlopeNorm(1, 0, max(2, np.nanmax(relative)))
    image = grid.imshow(relative, "RdBu_r", scale, aspect="auto", interpolation="nearest")
    dead_layers, dead_experts = np.nonzero(relative == 0)
    grid.scatter(dead_experts, dead_layers, 12, "white", marker="x")
    figure.colorbar(image, label="load / even load")
    grid.set(title="Load of each expert (a cross marks none)", xlabel="expert")
    grid.set_yticks(labelled, [labels[row] for row in labelled])

    colours = colormaps["viridis"](np.linspace(0, 0.85, len(labels)))
    for row, history in enumerate(imbalance.values()):
        curves.plot(*zip(*history, strict=True), ".-", color=colours[row])
    shown = range(0, len(labels), -(-len(labels) // 8))
    curves.legend([curves.lines[row] for row in shown], [labels[row] for row in shown], fontsize=8)
    curves.axhline(1, color="grey", linestyle=":")
    curves.set(title="Imbalance", xlabel="step", ylabel="busiest expert / mean")
    for axes in (grid, curves):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)
