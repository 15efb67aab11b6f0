"""The routing monitor's picture."""

from __future__ import annotations

import os

import numpy as np

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("the routing picture needs matplotlib: pip install matplotlib") from error

_MOST_LABELS = 24
_UNITS = ("expert", "rank")


def draw(
    expert_loads: dict[str, tuple[int, ...]],
    rank_loads: dict[str, tuple[int, ...]],
    imbalance: dict[str, list[tuple[int, float]]],
    path: str | os.PathLike[str],
) -> None:
    """Draw layers by experts, layers by ranks if there are several, and imbalance over time."""
    # A dollar sign would start a formula.
    labels = [name.removesuffix(".router").replace("$", r"\$") or "router" for name in imbalance]
    labelled = range(0, len(labels), -(-len(labels) // _MOST_LABELS))
    widths = (3, 2, 2) if any(len(load) > 1 for load in rank_loads.values()) else (3, 2)
    size = 2.4 * sum(widths), 3 + min(len(labels), _MOST_LABELS) / 6
    figure = Figure(size, layout="constrained")
    *grids, curves = figure.subplots(1, len(widths), width_ratios=widths)

    for grid, loads, unit in zip(grids, (expert_loads, rank_loads), _UNITS, strict=False):
        _draw_loads(grid, list(loads.values()), unit)
        grid.set_yticks(labelled, [labels[row] if grid is grids[0] else "" for row in labelled])

    colours = colormaps["viridis"](np.linspace(0, 0.85, len(labels)))
    for row, history in enumerate(imbalance.values()):
        curves.plot(*zip(*history, strict=True), ".-", color=colours[row])
    shown = range(0, len(labels), -(-len(labels) // 8))
    curves.legend([curves.lines[row] for row in shown], [labels[row] for row in shown], fontsize=8)
    curves.axhline(1, color="grey", linestyle=":")
    curves.set(title="Imbalance", xlabel="step", ylabel="busiest expert / mean")
    for axes in (*grids, curves):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)


def _draw_loads(grid: Axes, loads: list[tuple[int, ...]], unit: str) -> None:
    relative = np.full((len(loads), max(map(len, loads))), np.nan)
    for row, load in enumerate(loads):
        relative[row, : len(load)] = np.array(load) * len(load) / max(1, sum(load))
    scale = TwoSlopeNorm(1, 0, max(2, np.nanmax(relative)))
    image = grid.imshow(relative, "RdBu_r", scale, aspect="auto", interpolation="nearest")
    idle_layers, idle = np.nonzero(relative == 0)
    grid.scatter(idle, idle_layers, 12, "white", marker="x")
    grid.figure.colorbar(image, label="load / even load")
    grid.set(title=f"Load of each {unit} (a cross marks none)", xlabel=unit)
