"""What a configuration says that a block computes. Each setting is followed or refused."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..checks import require_choice, require_count
from ..ops.library import native
from ..routing.options import RouterOptions
from .config import Config
from .families import Family

_GATED = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu", "gelu_python"), "geglu"),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"),
        "geglu_tanh",
    ),
}
_NUM_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Arithmetic(NamedTuple):
    """The arguments of `MoE` that are not sizes."""

    top_k: int
    activation: str
    bias: bool
    router: RouterOptions


class Sizes(NamedTuple):
    """A block's, from its tensors. `d_shared` is 0 if there is no shared expert."""

    d_model: int
    d_hidden: int
    num_experts: int
    d_shared: int


def arithmetic_of(config: Config, family: Family) -> Arithmetic:
    """Read it, and raise ValueError if any setting asks for something else."""
    hidden_act = config.get("hidden_act", default="silu")
    arithmetic = Arithmetic(
        require_count(family.top_k[0], config.get(*family.top_k), native.max_experts),
        family.activation or _GATED[require_choice("hidden_act", hidden_act, _GATED)],
        "experts.up_bias" in family.maps[0].parameters,
        family.options(config),
    )
    for name, value in {**_in_other_words(arithmetic), **family.fixed}.items():
        given = config.get(name, default=value)
        if given != value and (given is not None or name in family.fixed):
            wanted = "left out" if value is None else repr(value)
            raise ValueError(
                f"{name} must be {wanted} for this family, but {config.name} has {given!r}"
            )
    return arithmetic


def expects_shared_expert(config: Config, family: Family) -> bool:
    """Say whether the block is incomplete without one."""
    if family.shared_width is not None:
        return config.get(family.shared_width, default=None) != 0
    return family.shared_count is not None and bool(config.get(family.shared_count, default=0))


def require_sizes(config: Config, family: Family, sizes: Sizes) -> None:
    """Raise ValueError unless the sizes that the configuration gives are those of the tensors."""
    found: dict[str, float] = dict.fromkeys(_NUM_EXPERTS, sizes.num_experts)
    found |= {"hidden_size": sizes.d_model, family.d_hidden: sizes.d_hidden}
    if family.shared_width is not None:
        found[family.shared_width] = sizes.d_shared
    if family.shared_count is not None:
        found[family.shared_count] = sizes.d_shared / max(sizes.d_hidden, 1)
    for name, size in found.items():
        if (given := config.get(name, default=None)) not in (None, size):
            raise ValueError(f"{name} is {given!r} in {config.name}, but {size:g} in the tensors")

    # Paddle's ERNIE gives an expert room for this many times tokens / experts.
    capacity = config.get("moe_capacity", default=None) or []
    factors = capacity if isinstance(capacity, list) else [capacity]
    if not all(isinstance(f, int | float) and f >= sizes.num_experts for f in factors):
        raise ValueError(
            f"moe_capacity must be left out or at least {sizes.num_experts}, so that no token is "
            f"dropped, but {config.name} has {capacity!r}"
        )


def _in_other_words(arithmetic: Arithmetic) -> dict[str, Any]:
    """Describe it in the settings of all families and libraries.

    One library ignores what another follows, so a block that contradicts any of them is ambiguous.
    """
    router = arithmetic.router
    return {
        **dict.fromkeys(("scoring_func", "moe_gate_act"), router.scoring),
        **dict.fromkeys(("norm_topk_prob", "moe_norm_gate_logits"), router.renormalize),
        **dict.fromkeys(("use_routing_bias", "moe_use_aux_free"), router.selection_bias),
        # Where the experts always have biases, these speak of other layers.
        **dict.fromkeys(() if arithmetic.bias else ("use_bias", "mlp_bias"), False),
        **dict.fromkeys(("swiglu_alpha", "swiglu_limit"), None),
        "topk_method": "noaux_tc" if router.selection_bias else "greedy",
        "routed_scaling_factor": router.scale,
        "n_group": router.num_groups,
        "topk_group": router.top_groups or 1,
        "router_jitter_noise": router.jitter,
        **dict.fromkeys(("moe_group_experts", "moe_router_force_load_balancing"), False),
        **dict.fromkeys(("moe_dropout_prob", "moe_expert_capacity_factor"), 0),
    }
