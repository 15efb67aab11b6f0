"""Statistics of each router's choices, summed on the device and read only when asked."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np
from paddle import Tensor, nn

from .._paddle.tensors import beside
from ..checks import require_layer
from ..dispatch.placement import Placement
from .router import Router


@dataclass(frozen=True)
class RoutingStats:
    """One router's choices over some calls, on all ranks together.

    Attributes:
        tokens: How many it routed, not counting padding.
        expert_load: The slots that each expert was chosen for, before any were dropped.
        rank_load: The same, summed over each rank's experts, as they are placed at the read.
        dropped_share: The share of the slots that a capacity dropped.
        imbalance: The busiest expert's load over the mean load; 1 is even.
        dead_experts: How many experts got nothing.
        entropy: The mean entropy of a token's preferences, in nats; log(experts) is indifference.
    """

    tokens: int
    expert_load: tuple[int, ...]
    rank_load: tuple[int, ...]
    dropped_share: float
    imbalance: float
    dead_experts: int
    entropy: float

    def scalars(self) -> dict[str, float]:
        """Return the single numbers by name, for `add_scalar` in VisualDL or TensorBoard."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, tuple)}


class RoutingMonitor:
    """Watches every `Router` in a model, in training and in evaluation.

    Make it before tracing the model with `to_static` or capturing it in a CUDA graph.
    """

    def __init__(self, model: nn.Layer) -> None:
        require_layer("model", model)
        layers = dict(model.named_sublayers(include_self=True))
        self._routers = {name: layer for name, layer in layers.items() if isinstance(layer, Router)}
        self._blocks = {id(getattr(layer, "router", None)): layer for layer in layers.values()}
        self._at_last_read = {name: router.totals() for name, router in self._routers.items()}
        self._latest: dict[str, RoutingStats] = {}
        self._imbalance: dict[str, list[tuple[int, float]]] = {name: [] for name in self._routers}

    def read(self, step: int | None = None) -> dict[str, RoutingStats]:
        """Return each router's statistics since the last read, by its name in the model.

        This waits for the device, and every rank must call it. `step` labels it in the picture.
        """
        for name, router in self._routers.items():
            totals = router.totals()
            since = totals - beside(totals, self._at_last_read[name])
            self._at_last_read[name] = totals
            stats = _stats(router.sum_over_batches(since), self._placement_behind(router))
            self._latest[name] = stats
            history = self._imbalance[name]
            history.append((len(history) if step is None else step, stats.imbalance))
        return dict(self._latest)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the latest read's loads, and every read's imbalance. Needs the "plot" extra."""
        if not self._latest:
            raise RuntimeError("there is nothing to draw before read() has found a router")
        from .picture import draw  # Imports matplotlib.

        loads = {name: stats.expert_load for name, stats in self._latest.items()}
        rank_loads = {name: stats.rank_load for name, stats in self._latest.items()}
        draw(loads, rank_loads, self._imbalance, path)

    def _placement_behind(self, router: Router) -> Placement:
        """Return that of the experts beside it, which may have moved."""
        experts = getattr(self._blocks.get(id(router)), "experts", None)
        placement = getattr(experts, "placement", None)
        return placement if isinstance(placement, Placement) else router.placement()


def _stats(totals: Tensor, placement: Placement) -> RoutingStats:
    *counts, tokens, entropy, dropped = totals.tolist()
    load = np.array(counts, "int64")
    slots = max(1, load.sum())
    return RoutingStats(
        tokens=int(tokens),
        expert_load=tuple(load.tolist()),
        rank_load=placement.rank_load(load.tolist()),
        dropped_share=float(dropped / slots),
        imbalance=float(load.max() * len(load) / slots),
        dead_experts=int((load == 0).sum()),
        entropy=entropy / max(1, tokens),
    )
