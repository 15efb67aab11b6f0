"""Gates with FastMoE's and Paddle's constructors and loss interface, on the fused router."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import paddle
from paddle import Tensor, nn

from .._paddle.fleet import Group
from .._paddle.modes import end_traced_graph, in_reentrant_recompute
from ..checks import require_count, require_factor
from ..ops import random_routing
from ..ops.library import native
from ..ops.link import refusing_gradients
from ..ops.ranks import ALONE, Ranks, ranks_of, world_group
from ..ops.router import RouterArguments, Routing, route
from ..ops.weights import Weights
from ..routing.capacity import CapacityGroup, ceil_of, exact, prune
from ..routing.options import RouterOptions, settings_for

_NO_GRADIENT = (
    "a gate's loss has no gradient under reentrant recompute, whose first pass records nothing: "
    "pass use_reentrant=False to recompute, or return the loss from the function that you recompute"
)


def spread_over(name: str, group: Group | None, world_size: int) -> Ranks:
    """Return the ranks of `group`, by default all, of which there must be `world_size`."""
    if world_size == 1:
        return ALONE
    ranks = ranks_of(name, world_group() if group is None else group)
    if ranks.size != world_size:
        raise ValueError(
            f"world_size is {world_size}, but {name} has {ranks.size} rank(s): start that many "
            "with paddle.distributed.launch, and call init_parallel_env() first"
        )
    return ranks


class BaseGate(nn.Layer):
    """A gate, which keeps the auxiliary loss of its latest call.

    Args:
        num_expert: The experts on each rank.
        world_size: The number of ranks.
    """

    def __init__(self, num_expert: int, world_size: int) -> None:
        super().__init__()
        self.num_expert = require_count("num_expert", num_expert, native.max_experts)
        self.world_size = require_count("world_size", world_size, native.max_experts)
        self.tot_expert = self.num_expert * self.world_size
        self.loss: Tensor | None = None
        self._loss_is_unrecorded = False
        self.gate_context = GateContext()

    def set_loss(self, loss: Tensor) -> None:
        """Replace the kept loss."""
        self.loss, self._loss_is_unrecorded = loss, self.training and in_reentrant_recompute()

    def get_loss(self, clear: bool = True) -> Tensor | None:
        """Return the kept loss, which is differentiable."""
        loss = self.loss
        if clear:
            self.loss = None
        is_lost = self._loss_is_unrecorded and paddle.is_grad_enabled()
        return (
            refusing_gradients(loss, _NO_GRADIENT) if is_lost and isinstance(loss, Tensor) else loss
        )

    @property
    def has_loss(self) -> bool:
        """Whether a loss is kept."""
        return self.loss is not None


@dataclass
class GateContext:
    """What a layer tells its gate, since a subclass's `forward` takes only the tokens.

    Attributes:
        capacity_group: By default, all ranks.
        routed: False for the tokens that take no capacity and no part in losses.
    """

    capacity_group: CapacityGroup | None = None
    routed: Tensor | None = None


class LinearGate(BaseGate):
    """Scores tokens by `gate`, a linear layer."""

    def __init__(
        self, d_model: int, num_expert: int, world_size: int, top_k: int, bias: bool = True
    ) -> None:
        super().__init__(num_expert, world_size)
        self.top_k = require_count("top_k", top_k, self.tot_expert)
        d_model = require_count("d_model", d_model, native.max_width)
        self.gate = nn.Linear(d_model, self.tot_expert, bias_attr=None if bias else False)

    def _route(
        self, x: Tensor, top_k: int, options: RouterOptions, mask: Tensor | None = None
    ) -> Routing:
        return route(x, self._arguments(top_k, options), mask)

    def _arguments(self, top_k: int, options: RouterOptions) -> RouterArguments:
        settings = settings_for(options, self.tot_expert, top_k, self.training, "auto")
        end_traced_graph()  # Until then, an object that the tracer has built has no attributes.
        return RouterArguments(Weights(self.gate.weight, self.gate.bias), settings)

    def _route_and_balance(
        self, x: Tensor, options: RouterOptions, counted_choices: int
    ) -> tuple[Tensor, Tensor]:
        """Keep N * sum(mean probability * choices per token), of each token's first few."""
        routed = self.gate_context.routed
        ids, scores, loss = self._route(x, self.top_k, options)
        if routed is not None or counted_choices != self.top_k:
            loss = self._route(x, counted_choices, options, routed).aux_loss
        self.set_loss(loss * counted_choices)
        if routed is not None:
            ids = paddle.where(routed.unsqueeze(-1), ids, paddle.full_like(ids, -1))
        return ids, scores

    def _rate(self, capacity: tuple[float, float]) -> Fraction:
        return exact(min(capacity[0 if self.training else 1], 2**16))

    def _prune(self, ids: Tensor, rate: Fraction, group: Group | None = None) -> Tensor:
        """Let an expert take `rate` times a rank's mean number of tokens, from all ranks."""
        sharing = self._sharing(group)
        share = rate / (self.top_k * len(sharing.distinct))
        return prune(ids, self.tot_expert, lambda slots: ceil_of(share, slots), sharing)

    def _sharing(self, group: Group | None = None) -> CapacityGroup:
        """Return the ranks that hold the experts."""
        if (sharing := self.gate_context.capacity_group) is not None:
            return sharing
        return CapacityGroup(spread_over("the gate's group", group, self.world_size))

    def _drop_at_random(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.training or ids.shape[0] == 0:
            return ids
        return random_routing(ids, scores.detach(), paddle.rand(ids.shape[:1], "float32"))


def require_capacity(capacity: tuple[float, float]) -> tuple[float, float]:
    """Return the rates for training and for evaluation."""
    if not isinstance(capacity, tuple | list) or len(capacity) != 2:
        raise TypeError(f"capacity must be a pair, for training and evaluation; got {capacity!r}")
    return require_factor("capacity[0]", capacity[0]), require_factor("capacity[1]", capacity[1])


def require_top(gate: BaseGate, topk: int, expected: int) -> None:
    """Raise unless `topk` is the one that this kind of gate has."""
    if topk != expected:
        raise ValueError(f"topk must be {expected} for {type(gate).__name__}, got {topk!r}")
