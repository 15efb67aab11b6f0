"""How tokens are routed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ..checks import require_choice, require_count, require_factor, require_flag
from ..ops.library import native
from ..ops.router import RouterSettings

SCORINGS = tuple(native.Scoring.__members__)


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """How tokens are routed.

    Attributes:
        scoring: What turns logits into scores: "softmax", "sigmoid", or "logits" for nothing.
        renormalize: Whether a token's scores are scaled to sum to 1; for softmax, that is a softmax
            after the top-k. By default they are, unless they are logits or `top_k` is 1, where a
            constant score would give the router nothing to learn from.
        scale: A factor on the final scores.
        bias: Whether the logits have a trained bias.
        jitter: In training, the router's input is multiplied by uniform noise this close to 1.
        num_groups: The experts form this many groups of neighbours.
        top_groups: A token chooses within this many groups, ranked by their best two scores.
        selection_bias: Whether a float32 bias is added to the scores for choosing only.
        bias_update_rate: How far `update_selection_bias` moves that bias; 0.001 is usual.
        balance_loss: The weight of the balance loss; 0.01 is usual.
        balance_over: "batch", "sequence" to balance each run along the axis before the last, or
            "global" to sum the load over the data ranks and a step's micro-batches.
        z_loss: The weight of the mean squared log-sum-exp of the logits; 0.001 is usual.
        capacity_factor: An expert takes at most this many times its even share of the slots,
            rounded up, and later tokens are dropped. None means no limit.
        keep_float32: Whether the router's parameters and its product stay in float32 in a 16-bit
            model, as ERNIE's do.
        return_logits: Whether the router's `Routing` has `logits`, which are differentiable.
    """

    scoring: str = "softmax"
    renormalize: bool | None = None
    scale: float = 1.0
    bias: bool = False
    jitter: float = 0.0
    num_groups: int = 1
    top_groups: int | None = None
    selection_bias: bool = False
    bias_update_rate: float = 0.0
    balance_loss: float = 0.0
    balance_over: str = "batch"
    z_loss: float = 0.0
    capacity_factor: float | None = None
    keep_float32: bool = False
    return_logits: bool = False

    def __post_init__(self) -> None:
        require_choice("scoring", self.scoring, SCORINGS)
        require_choice("balance_over", self.balance_over, ("batch", "sequence", "global"))
        for name in ("scale", "jitter", "bias_update_rate", "balance_loss", "z_loss"):
            require_factor(name, getattr(self, name))
        for name in ("bias", "selection_bias", "keep_float32", "return_logits"):
            require_flag(name, getattr(self, name))
        require_count("num_groups", self.num_groups, native.max_expert_groups)
        if self.renormalize is not None:
            require_flag("renormalize", self.renormalize)
        if self.capacity_factor is not None:
            require_factor("capacity_factor", self.capacity_factor)
        if self.top_groups is not None:
            require_count("top_groups", self.top_groups, self.num_groups)

        if self.scale == 0:
            raise ValueError("scale must be positive, got 0")
        if self.jitter >= 1:
            raise ValueError(f"jitter must be less than 1, got {self.jitter}")
        if self.renormalize and self.scoring == "logits":
            raise ValueError("renormalize cannot be True when scoring is 'logits'")
        if self.num_groups > 1 and self.top_groups is None:
            raise ValueError("top_groups must be given with num_groups")
        if self.bias_update_rate > 0 and not self.selection_bias:
            raise ValueError("bias_update_rate needs selection_bias=True")


def renormalizes(options: RouterOptions, top_k: int) -> bool:
    """Say whether a token's scores are scaled to sum to 1."""
    if options.renormalize is None:
        return top_k > 1 and options.scoring != "logits"
    return options.renormalize


@functools.lru_cache(maxsize=1024)
def settings_for(
    options: RouterOptions, num_experts: int, top_k: int, training: bool, gemm: str
) -> RouterSettings:
    """Return what the router's operator takes."""
    return RouterSettings(
        num_experts,
        in_float32=options.keep_float32,
        top_k=top_k,
        scoring=options.scoring,
        renormalize=renormalizes(options, top_k),
        scale=float(options.scale),
        num_groups=int(options.num_groups),
        top_groups=int(options.top_groups or 1),
        balance_loss=float(options.balance_loss),
        balance_by_sequence=options.balance_over == "sequence",
        z_loss=float(options.z_loss),
        jitter=float(options.jitter) if training else 0.0,
        gemm=gemm,
        tensor_group=0,
        context_group=0,
        averages_context=False,
        part=0,
    )


def require_fit(options: RouterOptions, num_experts: int, top_k: int) -> None:
    """Raise unless these are options under which a token can choose `top_k` of the experts."""
    if not isinstance(options, RouterOptions):
        raise TypeError(f"router options must be a RouterOptions, got {options!r}")
    group_size, left_over = divmod(num_experts, options.num_groups)
    if left_over:
        raise ValueError(
            f"num_groups must divide num_experts = {num_experts}, got {options.num_groups}"
        )
    if top_k > (allowed := group_size * (options.top_groups or 1)):
        raise ValueError(f"top_k must be at most the {allowed} experts of top_groups, got {top_k}")
