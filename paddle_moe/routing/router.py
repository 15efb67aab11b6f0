"""The router: chooses each token's experts, and owns what keeps their load even."""

from __future__ import annotations

import warnings

import paddle
from paddle import Tensor, nn

from .._paddle.fleet import Group
from .._paddle.layers import parameter
from .._paddle.modes import call_eagerly_under_old_tracers
from .._paddle.tensors import beside, dtype_name, has_values, is_given
from ..checks import require_choice, require_count, require_layer
from ..dispatch.layer_plan import LayerPlan, PlannedLayer
from ..dispatch.placement import Placement
from ..ops.collectives import sum_over_ranks
from ..ops.library import GEMM_CHOICES, native
from ..ops.ranks import ALONE, Ranks, ranks_of, world_ranks
from ..ops.router import RouterArguments, Routing, route
from ..ops.weights import Weights
from .aux_loss import WithAuxLoss
from .capacity import CapacityGroup, CapacityLimit
from .global_load import GlobalLoad
from .logits import handed_out, route_with_logits, with_logits
from .options import RouterOptions, require_fit, settings_for
from .peers import Peers
from .stepwise import route_in_steps
from .tape import Tape

# Running sums of each expert's slots, then of the tokens and of their entropy.
_TRAINING_TALLY, _EVALUATION_TALLY = "_training_tally", "_evaluation_tally"


class Router(WithAuxLoss, PlannedLayer):
    """Top-k routing.

    Args:
        d_model: The width of a token.
        num_experts: The number of experts.
        top_k: How many experts each token gets.
        options: See `RouterOptions`.
        ep_group: The ranks whose tokens share each expert's capacity.
        gemm: "portable" skips the Hopper kernels.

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
        self.d_model = d_model = require_count("d_model", d_model, native.max_width)
        self.num_experts = num_experts = require_count(
            "num_experts", num_experts, native.max_experts
        )
        self._top_k = require_count("top_k", top_k, num_experts)
        self._options = options = RouterOptions() if options is None else options
        if num_experts * d_model >= 2**31:
            raise ValueError(
                f"num_experts * d_model must be below 2**31, got {num_experts} * {d_model}"
            )
        require_fit(options, num_experts, self._top_k)
        self._gemm = require_choice("gemm", gemm, GEMM_CHOICES)
        self._capacity_group = CapacityGroup(ranks_of("ep_group", ep_group))
        self._token_groups: tuple[Ranks, ...] | None = None  # Until a plan says, all ranks.
        self._peers = self._share_peers = Peers()
        self._is_given_a_share = False
        # Scattered ranks all route the tokens that they gather, and only one must count those.
        self._is_scattered, self._counts_gathered = False, True
        self.is_in_a_program = False
        self.tape, self.global_load = Tape(), GlobalLoad()

        dtype = paddle.get_default_dtype()
        dtype = "float32" if options.keep_float32 and dtype != "float64" else dtype
        self.weight = self.create_parameter([d_model, num_experts], dtype=dtype)
        self.bias = None
        if options.bias:
            self.bias = self.create_parameter([num_experts], dtype=dtype, is_bias=True)
        self._expect_aux_loss()
        self._configure()

    @property
    def options(self) -> RouterOptions:
        """Assign new ones to change them, all but `bias`."""
        return self._options

    @options.setter
    def options(self, options: RouterOptions) -> None:
        require_fit(options, self.num_experts, self._top_k)
        if options.bias != self._options.bias:
            raise ValueError("bias cannot be changed, since it is a parameter: build a new router")
        if options.keep_float32 and (dtype := dtype_name(self.weight)) in ("float16", "bfloat16"):
            raise ValueError(f"keep_float32 comes too late: the weight is already {dtype}")
        self._warn_if_traced()
        self._options = options
        self._configure()

    @property
    def top_k(self) -> int:
        """How many experts each token gets."""
        return self._top_k

    @top_k.setter
    def top_k(self, top_k: int) -> None:
        top_k = require_count("top_k", top_k, self.num_experts)
        require_fit(self._options, self.num_experts, top_k)
        self._warn_if_traced()
        self._top_k = top_k
        self._configure()

    @property
    def selection_bias(self) -> Tensor | None:
        """`[num_experts]` float32, whatever the layer is cast to; or None."""
        return self._find_fixed("selection_bias")

    def forward(self, x: Tensor, return_aux: bool = False, mask: Tensor | None = None) -> Routing:
        """Route `x`, of shape `[..., d_model]`. `mask`, of shape `[...]`, is zero for padding.

        With `return_aux`, the result's `aux_loss` is differentiable, for the caller to add to the
        loss. Without, it is detached, and in training mode the backward pass adds its gradient.
        """
        arguments, peers = self.arguments(x, return_aux), self._peers
        if self._is_given_a_share:
            peers = self._share_peers
            settings = peers.added_to(arguments.settings)
            arguments = arguments._replace(settings=settings, tally=self._tally())
        forced, record_in = None, None
        if self.tape.concerns_call():
            forced, record_in = self.tape.take_turn(x, self._top_k, mask)
        logits, is_global = None, self._balances_globally and self.training
        if is_global or is_given(forced) or (self._sums_losses and not paddle.in_dynamic_mode()):
            load = self.global_load if is_global else None
            ids, scores, loss, logits = route_in_steps(
                x, arguments, mask, not return_aux, forced, peers, load
            )
        elif self._options.return_logits:
            ids, scores, loss, logits = route_with_logits(x, arguments, mask, not return_aux)
        else:
            ids, scores, loss = route(x, arguments, mask, not return_aux)
        if record_in is not None:
            record_in.append(ids)
        routing = Routing(ids, scores, loss)
        if self.capacity_limit is not None:
            dropped = self._find_fixed("_dropped") if self._counts_gathered else None
            routing = self.capacity_limit.apply(routing, dropped)
        if not self._options.return_logits:
            return routing
        return with_logits(routing, handed_out(logits) if self.training else logits)

    def is_one_operator(self) -> bool:
        """Say whether the next call's ids and scores need nothing but the router's operator."""
        return self._options_fit_operator and not self.tape.concerns_call()

    def can_route_a_share(self) -> bool:
        """Say whether the next call can do without the other tensor ranks' tokens.

        Those ranks must agree, so hooks, which one may have alone, make no difference.
        """
        if not self._is_scattered or not paddle.in_dynamic_mode():
            return False
        needs_all = self.capacity_limit is not None or self._options.return_logits
        is_plain = getattr(self.forward, "__func__", None) is Router.forward
        return is_plain and not needs_all and not self.tape.concerns_call()

    def route_share(self, x: Tensor, return_aux: bool, mask: Tensor | None) -> Routing:
        """Make such a call. The loss and the parameters' gradients are those of all the tokens."""
        self._is_given_a_share = True
        try:
            return self(x, return_aux=return_aux, mask=mask)
        finally:
            self._is_given_a_share = False

    def extra_repr(self) -> str:
        """Describe the sizes, for `print(model)`."""
        return f"d_model={self.d_model}, num_experts={self.num_experts}, top_k={self.top_k}"

    def arguments(self, x: Tensor, return_aux: bool) -> RouterArguments:
        """Return what the operators need of this router, for a call on `x`."""
        if not paddle.in_dynamic_mode():
            self.is_in_a_program = True
        training = self.training
        adds_gradient = training and self._has_loss and not return_aux
        return RouterArguments(
            Weights(parameter(self, "weight"), self.bias),
            self._training_settings if training else self._evaluation_settings,
            self._loss_scale_for(x) if adds_gradient else None,
            self._find_fixed("selection_bias"),
            self._tally() if self._counts_gathered else None,
        )

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`."""
        self._token_groups, scattered = plan.token_groups, plan.token_split.scattered_over
        self._is_scattered, self._counts_gathered = scattered.size > 1, scattered.rank == 0
        self._peers = Peers(ALONE, plan.context, plan.averages_context)
        self._share_peers = Peers(scattered, plan.context, plan.averages_context)
        self.global_load.sum_over(plan.data_groups)
        if (ranks := self._capacity_group.ranks).size > 1:
            batches = [plan.batch_of_rank[rank] for rank in ranks.members]
            self._capacity_group = CapacityGroup(ranks, batches)
        self._configure()

    def placement(self) -> Placement:
        """Return where its experts are taken to live."""
        return Placement.in_order(self.num_experts, self._capacity_group.ranks)

    def totals(self) -> Tensor:
        """Count from now on, and return each expert's slots, the tokens, the entropy and drops."""
        for name in (_TRAINING_TALLY, _EVALUATION_TALLY):
            self._start_sums(name, self.num_experts + 2)
        self._start_sums("_dropped", 1)
        tally = self._fixed[_TRAINING_TALLY] + self._fixed[_EVALUATION_TALLY]
        return paddle.concat([tally, self._fixed["_dropped"]])

    def sum_over_batches(self, values: Tensor) -> Tensor:
        """Return the sum over the ranks with different tokens, all of which must call this."""
        groups = self._token_groups
        for ranks in [world_ranks()] if groups is None else groups:
            values = sum_over_ranks(values, ranks.id)
        return values

    def move_selection_bias(self) -> None:
        """Called by `update_selection_bias`."""
        bias = self.selection_bias
        if bias is None or self._options.bias_update_rate == 0:
            return
        total = self._training_load()
        load = self.sum_over_batches(total - self._fixed["_load_at_update"])
        self._fixed["_load_at_update"] = total
        direction = paddle.sign(load.sum() - load * self.num_experts).astype("float32")
        bias.add_(self._options.bias_update_rate * direction)

    def _warn_if_traced(self) -> None:
        if self.is_in_a_program:
            warnings.warn(
                "this router is part of a static program or a full_graph trace, which keeps the "
                "old values: build that again",
                stacklevel=4,
            )

    def _configure(self) -> None:
        """Work out all that follows from the options, so that a call need not."""
        options, factor = self._options, self._options.capacity_factor
        self._has_loss = options.balance_loss + options.z_loss > 0
        sizes = self.num_experts, self._top_k
        self._training_settings, self._evaluation_settings = (
            self._peers.added_to(settings_for(options, *sizes, training, self._gemm))
            for training in (True, False)
        )
        self._sums_losses = self._has_loss and self._peers.has_context
        self.capacity_limit = None
        if factor is not None:
            self.capacity_limit = CapacityLimit(factor, self.num_experts, self._capacity_group)
        self._balances_globally = options.balance_over == "global" and options.balance_loss > 0
        communicates = self._balances_globally or self._sums_losses
        self._options_fit_operator = factor is None and not communicates
        self._keep_type(options.keep_float32)

        if not options.selection_bias:
            self._drop_fixed("selection_bias")
        elif self.selection_bias is None:
            self._add_zeros("selection_bias", self.num_experts, "float32", saved=True)
        if options.bias_update_rate == 0:
            self._drop_fixed("_load_at_update")
        elif "_load_at_update" not in self._fixed:
            self._start_sums(_TRAINING_TALLY, self.num_experts + 2)
            self._fixed["_load_at_update"] = self._training_load()

    def _tally(self) -> Tensor | None:
        return self._find_fixed(_TRAINING_TALLY if self.training else _EVALUATION_TALLY)

    def _training_load(self) -> Tensor:
        return self._fixed[_TRAINING_TALLY][: self.num_experts].clone()

    def _start_sums(self, name: str, size: int) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("a router keeps statistics in dygraph mode and under to_static only")
        if name not in self._fixed:
            self._add_zeros(name, size, "float64", saved=False)

    def _add_zeros(self, name: str, size: int, dtype: str, *, saved: bool) -> None:
        self._add_fixed(name, size, 0.0, dtype, saved=saved)
        if paddle.in_dynamic_mode() and has_values(self.weight):
            self._fixed[name] = beside(self.weight, self._fixed[name])


call_eagerly_under_old_tracers(Router.forward)


def update_selection_bias(model: nn.Layer) -> None:
    """Move each router's selection bias towards an even load, by its `bias_update_rate`.

    Call this on every rank after each optimizer step; `parallel.prepare`'s optimizer does it for
    you. The load is that of all ranks' training calls since the last update.
    """
    require_layer("model", model)
    for router in model.sublayers(include_self=True):
        if isinstance(router, Router):
            router.move_selection_bias()
