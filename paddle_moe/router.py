"""The router: chooses each token's experts, and owns what keeps their load even."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group

from .aux_loss import WithAuxLoss
from .capacity import Senders, prune_by_factor
from .checks import require_choice, require_count, require_layer
from .experts import GEMM_CHOICES
from .ops import fused, transport
from .ops.fused import Routing
from .ops.library import native
from .ops.ranks import Ranks, ranks_of, world_group
from .router_options import RouterOptions, kernel_settings

# Running sums of each expert's slots, of the tokens, and of their entropy.
TALLIES = ("_training_tally", "_evaluation_tally")


class Router(WithAuxLoss):
    """Top-k routing.

    Args:
        d_model: The width of a token.
        num_experts: The number of experts.
        top_k: How many experts each token gets.
        options: See `RouterOptions`.
        ep_group: The ranks whose tokens share each expert's capacity.
        gemm: "portable" passes over the Hopper kernels.

    Attributes:
        weight: `[d_model, num_experts]`.
        bias: `[num_experts]`, or None.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        options: RouterOptions | None = None,
        ep_group: Group | None = None,
        gemm: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(options, RouterOptions | None):
            raise TypeError(f"router options must be a RouterOptions, got {options!r}")
        self.d_model = require_count("d_model", d_model, native.max_width)
        self.num_experts = num_experts = require_count(
            "num_experts", num_experts, native.max_experts
        )
        self.top_k = require_count("top_k", top_k, num_experts)
        self.options = options = options or RouterOptions()
        if num_experts * self.d_model >= 2**31:
            raise ValueError(
                f"num_experts * d_model must be below 2**31, got {num_experts} * {d_model}"
            )
        _require_groups(options, num_experts, self.top_k)
        self._portable = require_choice("gemm", gemm, GEMM_CHOICES) == "portable"
        self._senders = Senders.all_of(ranks_of("ep_group", ep_group))
        self._data_ranks: list[Ranks] | None = None  # Those with other tokens, once prepared.

        dtype = paddle.get_default_dtype()
        self.weight = self.create_parameter([self.d_model, num_experts], dtype=dtype)
        self.bias = None
        if options.bias:
            self.bias = self.create_parameter([num_experts], dtype=dtype, is_bias=True)
        self._expect_aux_loss()
        if options.selection_bias:
            self._add_fixed("selection_bias", num_experts, 0.0, "float32", saved=True)
        if options.bias_update_rate > 0:
            self._start_sums(TALLIES[0], num_experts + 2)
            self._start_sums("_load_at_update", num_experts)

    @property
    def selection_bias(self) -> Tensor | None:
        """`[num_experts]` float32, whatever the layer is cast to; or None."""
        return self._find_fixed("selection_bias")

    def forward(self, x: Tensor, return_aux: bool = False, mask: Tensor | None = None) -> Routing:
        """Route `x`, of shape `[..., d_model]`. `mask`, of shape `[...]`, is zero for padding.

        With `return_aux`, the result's `aux_loss` is differentiable, for the caller to add to the
        loss. Without, it is detached, and in training mode the backward pass adds its gradient.
        """
        routing = fused.route(x, *self._arguments(x, return_aux), mask, not return_aux)
        if self.options.capacity_factor is None:
            return routing
        factor, dropped = float(self.options.capacity_factor), self._find_fixed("_dropped")
        return prune_by_factor(*routing, dropped, self.num_experts, factor, *self._senders)

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return f"d_model={self.d_model}, num_experts={self.num_experts}, top_k={self.top_k}"

    def _arguments(self, x: Tensor, return_aux: bool) -> fused.RouterArguments:
        options, training, bias = self.options, self.training, self.bias
        adds_gradient = training and options.balance_loss + options.z_loss > 0 and not return_aux
        return (
            [self.weight] if bias is None else [self.weight, bias],
            kernel_settings(options, self.top_k, training=training, portable=self._portable),
            self._loss_scale_for(x) if adds_gradient else None,
            self._find_fixed("selection_bias"),
            self._find_fixed(TALLIES[0 if training else 1]),
        )

    def _start_monitoring(self) -> None:
        for name in TALLIES:
            self._start_sums(name, self.num_experts + 2)
        self._start_sums("_dropped", 1)

    def _start_sums(self, name: str, size: int) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("a router keeps statistics in dygraph mode and under to_static only")
        if name not in self._fixed:
            self._add_fixed(name, size, 0.0, "float64", saved=False)
            if self.weight._is_initialized():
                self._fixed[name] = self._fixed[name]._copy_to(self.weight.place, True)

    def _sum_over_data(self, values: Tensor) -> Tensor:
        data_ranks = self._data_ranks
        for ranks in [ranks_of("", world_group())] if data_ranks is None else data_ranks:
            values = transport.sum_over_ranks(values, ranks.id)
        return values


def update_selection_bias(model: nn.Layer) -> None:
    """Move each router's selection bias towards an even load, by its `bias_update_rate`.

    Call this on every rank after each optimizer step; `parallel.prepare`'s optimizer does it for
    you. The load is that of all ranks' training calls since the last update.
    """
    require_layer("model", model)
    for router in model.sublayers(include_self=True):
        if isinstance(router, Router) and "_load_at_update" in router._fixed:
            fixed = router._fixed
            total = fixed[TALLIES[0]][: router.num_experts].clone()
            load = router._sum_over_data(total - fixed["_load_at_update"])
            fixed["_load_at_update"] = total
            direction = paddle.sign(load.sum() - load * router.num_experts).astype("float32")
            fixed["selection_bias"].add_(router.options.bias_update_rate * direction)


def _require_groups(options: RouterOptions, num_experts: int, top_k: int) -> None:
    group_size, left_over = divmod(num_experts, options.num_groups)
    if left_over:
        raise ValueError(
            f"num_groups must divide num_experts = {num_experts}, got {options.num_groups}"
        )
    if top_k > (allowed := group_size * (options.top_groups or 1)):
        raise ValueError(f"top_k must be at most the {allowed} experts of top_groups, got {top_k}")
