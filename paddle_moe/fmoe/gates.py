"""FastMoE's gates. Each maps `[tokens, d_model]` to ids and scores, both `[tokens, top_k]`."""

from __future__ import annotations

import math
from fractions import Fraction

import paddle
from paddle import Tensor
from paddle.nn import functional

from ..adapters.gates import BaseGate, LinearGate, require_capacity, require_top
from ..checks import require_count, require_tensors
from ..ops.precision import without_autocast
from ..ops.ranks import ALONE
from ..routing.capacity import CapacityGroup, ceil_of, prune
from ..routing.logits import picked, ranked_logits
from ..routing.options import RouterOptions
from .swipe import swipe

__all__ = [
    "BaseGate",
    "DCGate",
    "GShardGate",
    "NaiveGate",
    "NoisyGate",
    "SwipeGate",
    "SwitchGate",
    "ZeroGate",
]

_AFTER_TOP_K = RouterOptions(renormalize=True)
_BEFORE_TOP_K = RouterOptions(renormalize=False)
_BALANCED = RouterOptions(renormalize=True, balance_loss=1.0)


class NaiveGate(LinearGate):
    """A softmax over the top-k logits. Its loss is 0.

    With `top_k` 1 that score is constant. `full_softmax` takes it from a softmax over all experts
    instead, which gives the gate a gradient.
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        top_k: int = 2,
        gate_bias: bool = True,
        *,
        full_softmax: bool = False,
    ) -> None:
        super().__init__(d_model, num_expert, world_size, top_k, gate_bias)
        self._options = _BEFORE_TOP_K if full_softmax else _AFTER_TOP_K

    def forward(self, inp: Tensor, return_all_scores: bool = False) -> tuple[Tensor, ...]:
        """With `return_all_scores`, also return all the logits, `[tokens, experts]`."""
        ids, scores, zero = self._route(inp, self.top_k, self._options)
        self._set_no_loss(zero)
        return (ids, scores, self.gate(inp)) if return_all_scores else (ids, scores)

    def _set_no_loss(self, zero: Tensor) -> None:
        self.set_loss(zero)
        self._loss_is_unrecorded = False  # It has no gradient to lose.


class DCGate(NaiveGate):
    """Top-2, balanced by first choices. An expert takes ceil(rate * tokens) from all ranks."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: tuple[float, float] = (1.2, 2.4),
        random_routing: bool = True,
        gate_bias: bool = True,
    ) -> None:
        require_top(self, topk, 2)
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        self.capacity, self.random_routing = require_capacity(capacity), random_routing

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A dropped slot has the id -1."""
        ids, scores = self._route_and_balance(x, _BALANCED, counted_choices=1)
        ids = self._prune(ids, self._rate(self.capacity))
        return self._drop_at_random(ids, scores) if self.random_routing else ids, scores


class GShardGate(DCGate):
    """As `DCGate`, but an expert takes ceil(2 * ceil(rate * tokens) / experts) from each rank."""

    def _prune(self, ids: Tensor, rate: Fraction, group: None = None) -> Tensor:
        def capacity_for(slots: Tensor) -> Tensor:
            return ceil_of(Fraction(2, self.tot_expert), ceil_of(rate / 2, slots))

        return prune(ids, self.tot_expert, capacity_for, CapacityGroup(ALONE))


class SwitchGate(NaiveGate):
    """Top-1 by probability. An expert takes ceil(rate * tokens / num_expert) from all ranks."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: tuple[float, float] = (1.2, 2.4),
        gate_bias: bool = True,
    ) -> None:
        require_top(self, topk, 1)
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        self.switch_eps, self.capacity = switch_eps, require_capacity(capacity)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A dropped slot has the id -1."""
        options = RouterOptions(jitter=self.switch_eps, balance_loss=1.0)
        ids, scores = self._route_and_balance(inp, options, counted_choices=1)
        return self._prune(ids, self._rate(self.capacity) / self.num_expert), scores


class SwipeGate(NaiveGate):
    """In training, each rank receives as many slots as it sends. Nothing is dropped; its loss is 0.

    A token whose rank is full goes to one with room, and takes its best expert there. It never gets
    an expert twice, so the balance is exact only if `top_k` is at most `num_expert`. In evaluation,
    and on one rank, this is `NaiveGate`.
    """

    def __init__(
        self, d_model: int, num_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True
    ) -> None:
        super().__init__(d_model, num_expert, world_size, top_k, gate_bias)

    def forward(self, inp: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        """The scores are a softmax over the final experts' logits. Every rank must call it."""
        if not self.training or self.world_size == 1:
            return super().forward(inp)
        require_tensors(inp=inp)
        if not paddle.in_dynamic_mode():
            raise RuntimeError("SwipeGate trains in dygraph mode only")
        if inp.ndim != 2:
            raise ValueError(f"inp must have shape [tokens, d_model], got {list(inp.shape)}")
        ranks, routed = self._sharing().ranks, self.gate_context.routed
        ids, logits = ranked_logits(inp, self._arguments(self.top_k, _AFTER_TOP_K), routed)
        if inp.shape[0] == 0:  # The peers still wait for this rank's counts.
            swipe(paddle.full([1, self.tot_expert], -1, "int64"), self.top_k, ranks)
            return super().forward(inp)
        homes = paddle.where(ids < 0, ids, ids // paddle.full_like(ids, self.num_expert))
        places = swipe(homes, self.top_k, ranks)
        self._set_no_loss(paddle.zeros([], logits.dtype))
        with without_autocast():
            return picked(ids, places), functional.softmax(picked(logits, places))


class NoisyGate(BaseGate):
    """Top-k after learned noise. Its loss is the squared variation of importance and of load."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        self.top_k = require_count("top_k", top_k, self.tot_expert)
        shape, dtype = [d_model, self.tot_expert], paddle.get_default_dtype()
        self.w_gate = self.create_parameter(shape, dtype=dtype)
        self.w_noise = self.create_parameter(shape, dtype=dtype)
        self.noise_epsilon = 1e-2

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        """In evaluation mode no noise is drawn."""
        wide = "float64" if inp.dtype == paddle.float64 else "float32"
        clean = paddle.matmul(inp, self.w_gate).astype(wide)
        spread = functional.softplus(paddle.matmul(inp, self.w_noise).astype(wide))
        spread += self.noise_epsilon
        logits = clean + paddle.randn(clean.shape, wide) * spread if self.training else clean
        top_logits, top_ids = logits.topk(min(self.top_k + 1, self.tot_expert))
        ids, scores = top_ids[:, : self.top_k], functional.softmax(top_logits[:, : self.top_k])

        choices = functional.one_hot(ids, self.tot_expert).astype(wide)
        importance, load = (choices * scores.unsqueeze(-1)).sum(1), choices.sum(1)
        if self.top_k < self.tot_expert:  # The chance of being chosen, were its noise redrawn.
            to_beat = load * top_logits[:, -1:] + (1 - load) * top_logits[:, -2:-1]
            load = (1 + paddle.erf((clean - to_beat) / (spread * math.sqrt(2)))) / 2
        if (routed := self.gate_context.routed) is not None:
            importance, load = (rows * routed.astype(wide)[:, None] for rows in (importance, load))
        self.set_loss(_squared_variation(importance.sum(0)) + _squared_variation(load.sum(0)))
        return ids, scores


class ZeroGate(BaseGate):
    """Sends every slot to expert 0, with equal scores."""

    def __init__(self, _d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        self.top_k = top_k

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        """It keeps no loss."""
        shape = [inp.shape[0], self.top_k]
        wide = "float64" if inp.dtype == paddle.float64 else "float32"
        return paddle.zeros(shape, "int64"), paddle.full(shape, 1 / self.top_k, wide)


def _squared_variation(values: Tensor) -> Tensor:
    mean = values.mean()
    return (values - mean).square().sum() / max(1, len(values) - 1) / (mean.square() + 1e-10)
