"""Paddle's gates. Each maps `[tokens, d_model]` to scores and then ids, both `[tokens, topk]`."""

from __future__ import annotations

from paddle import Tensor

from .._paddle.fleet import Group
from ..adapters.gates import BaseGate, LinearGate, require_capacity, require_top
from ..routing.options import RouterOptions

__all__ = ["BaseGate", "GShardGate", "NaiveGate", "SwitchGate"]

_RAW = RouterOptions(scoring="logits")
_RAW_AND_BALANCED = RouterOptions(scoring="logits", balance_loss=1.0)


class NaiveGate(LinearGate):
    """Top-k, with the raw logits as scores. It keeps no loss."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, topk: int = 2) -> None:
        super().__init__(d_model, num_expert, world_size, topk)
        for parameter in self.gate.parameters():  # The names that saved optimizer states use.
            parameter.name = f"gate_{parameter.name}"

    def forward(self, inp: Tensor, return_all_scores: bool = False) -> tuple[Tensor, ...]:
        """With `return_all_scores`, also return all the logits, `[tokens, experts]`."""
        ids, scores, _ = self._route(inp, self.top_k, _RAW)
        return (scores, ids, self.gate(inp)) if return_all_scores else (scores, ids)


class GShardGate(NaiveGate):
    """Top-2, balanced by both choices. An expert takes ceil(rate * tokens) from all ranks."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: tuple[float, float] = (1.2, 2.4),
        random_routing: bool = True,
        group: Group | None = None,
    ) -> None:
        require_top(self, topk, 2)
        super().__init__(d_model, num_expert, world_size, topk)
        self.capacity, self.random_routing = require_capacity(capacity), random_routing
        self.group = group

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A dropped slot has the id -1."""
        ids, scores = self._route_and_balance(x, _RAW_AND_BALANCED, counted_choices=2)
        ids = self._prune(ids, self._rate(self.capacity), self.group)
        return scores, self._drop_at_random(ids, scores) if self.random_routing else ids


class SwitchGate(NaiveGate):
    """Top-1 by probability. An expert takes ceil(rate * tokens) from all ranks."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: tuple[float, float] = (1.2, 2.4),
        group: Group | None = None,
    ) -> None:
        require_top(self, topk, 1)
        super().__init__(d_model, num_expert, world_size, topk)
        self.switch_eps, self.capacity, self.group = switch_eps, require_capacity(capacity), group

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A dropped slot has the id -1."""
        options = RouterOptions(jitter=self.switch_eps, balance_loss=1.0)
        ids, scores = self._route_and_balance(inp, options, counted_choices=1)
        return scores, self._prune(ids, self._rate(self.capacity), self.group)
