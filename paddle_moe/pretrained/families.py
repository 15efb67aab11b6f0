"""What differs between the families of open models. Sizes are not here: the tensors have them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..checks import require_count, require_factor
from ..ops.library import native
from ..routing.options import RouterOptions
from .config import Config
from .layouts import (
    EACH_EXPERT,
    ROUTED,
    SHARED,
    combinations,
    router,
    selection_bias,
    shared_gate,
    stacked,
    stacked_interleaved_with_biases,
    three_linears,
    two_linears,
)
from .weight_map import WeightMap


@dataclass(frozen=True, kw_only=True)
class Family:
    """One family's tensors and arithmetic.

    Attributes:
        maps: Each way in which its files store a block.
        options: Reads its routing from the configuration.
        prefixes: What may come before "layers.{layer}." in a key.
        blocks: What may come after.
        activation: Its own, or None for that of `hidden_act`.
        fixed: Settings of its own for which only one value can be followed.
        top_k: The names of that setting.
        d_hidden: The setting for an expert's width.
        shared_count: The setting for the number of shared experts.
        shared_width: Or that for the width of the one that it always has.
        prediction_layers: Whether layers for multi-token prediction follow the last.
    """

    maps: tuple[WeightMap, ...]
    options: Callable[[Config], RouterOptions]
    prefixes: tuple[str, ...] = ("model.", "")  # The second if it was saved without its head.
    blocks: tuple[str, ...] = ("mlp",)
    activation: str | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    top_k: tuple[str, ...] = ("num_experts_per_tok",)
    d_hidden: str = "moe_intermediate_size"
    shared_count: str | None = None
    shared_width: str | None = None
    prediction_layers: bool = False


def _softmax(config: Config, renormalizes_by_default: bool = False) -> RouterOptions:
    return RouterOptions(renormalize=config.flag("norm_topk_prob", renormalizes_by_default))


def _jitter(config: Config) -> float:
    jitter = require_factor("router_jitter_noise", config.get("router_jitter_noise", default=0.0))
    if jitter:
        warnings.warn(
            f"{config.name} sets router_jitter_noise. In training, that noise reaches only the "
            "router here, and the experts too in Transformers",
            stacklevel=1,
        )
    return jitter


def _deepseek(config: Config) -> RouterOptions:
    return RouterOptions(
        scoring="sigmoid",
        renormalize=config.flag("norm_topk_prob"),
        scale=require_factor("routed_scaling_factor", config.get("routed_scaling_factor")),
        num_groups=require_count("n_group", config.get("n_group"), native.max_expert_groups),
        top_groups=require_count("topk_group", config.get("topk_group"), native.max_expert_groups),
        selection_bias=True,
        keep_float32=True,
    )


# Transformers stacks the experts in memory, and saves them either way.
_EXPERTS = (three_linears(ROUTED, EACH_EXPERT), stacked())
_NUMBERED_EXPERTS = (three_linears(ROUTED, EACH_EXPERT, ("w1", "w3", "w2")), stacked())
_SHARED_EXPERTS = three_linears(SHARED, "shared_experts")
_ERNIE_BIAS, _ERNIE_BIAS_IN_GATE = (
    selection_bias(f"{owner}moe_statics.e_score_correction_bias", as_row=True)
    for owner in ("", "gate.")
)

_QWEN2 = Family(
    maps=combinations(
        router(),
        _EXPERTS,
        three_linears(SHARED, "shared_expert"),
        shared_gate("shared_expert_gate"),
    ),
    options=_softmax,
    shared_width="shared_expert_intermediate_size",
)
_QWEN3_5 = replace(
    _QWEN2,
    options=lambda _: RouterOptions(renormalize=True),
    prefixes=("model.language_model.", "language_model.", "model.", ""),
)
_DEEPSEEK = Family(
    maps=combinations(
        router(), selection_bias("gate.e_score_correction_bias"), _EXPERTS, _SHARED_EXPERTS
    ),
    options=_deepseek,
    shared_count="n_shared_experts",
    prediction_layers=True,
)

FAMILIES = {
    "mixtral": Family(
        maps=combinations(router(), _NUMBERED_EXPERTS),
        options=lambda config: RouterOptions(renormalize=True, jitter=_jitter(config)),
        blocks=("block_sparse_moe", "mlp"),
        d_hidden="intermediate_size",
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": Family(maps=combinations(router(), _EXPERTS), options=_softmax),
    "qwen3_next": replace(
        _QWEN2, options=functools.partial(_softmax, renormalizes_by_default=True)
    ),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "ernie4_5_moe": Family(
        maps=combinations(router(), (_ERNIE_BIAS, _ERNIE_BIAS_IN_GATE), _EXPERTS, _SHARED_EXPERTS)
        + combinations(
            router(out_in=False),
            _ERNIE_BIAS,
            two_linears(ROUTED, EACH_EXPERT),
            two_linears(SHARED, "shared_experts"),
        ),
        options=lambda config: RouterOptions(
            renormalize=True,
            selection_bias=config.flag("moe_use_aux_free", True),
            keep_float32=True,
        ),
        prefixes=("model.", "ernie.", ""),
        fixed={"moe_norm_min": 1e-12},
        top_k=("moe_k", "num_experts_per_tok"),
        shared_count="moe_num_shared_experts",
    ),
    "granitemoe": Family(
        maps=combinations(
            (router("router.layer"), router("router")),
            (stacked("input_linear.weight", "output_linear.weight"), stacked()),
        ),
        options=lambda _: RouterOptions(renormalize=True),
        blocks=("block_sparse_moe",),
        d_hidden="intermediate_size",
    ),
    "gpt_oss": Family(
        maps=combinations(router("router", bias=True), stacked_interleaved_with_biases()),
        options=lambda _: RouterOptions(renormalize=True, bias=True),
        activation="clamped_swiglu",
        fixed={"hidden_act": "silu", "swiglu_alpha": 1.702, "swiglu_limit": 7},
        top_k=("num_experts_per_tok", "experts_per_token"),
        d_hidden="intermediate_size",
    ),
    "olmoe": Family(
        maps=combinations(router(), _EXPERTS), options=_softmax, d_hidden="intermediate_size"
    ),
    "minimax_m2": Family(
        maps=combinations(router(), selection_bias("e_score_correction_bias"), _NUMBERED_EXPERTS),
        options=lambda config: RouterOptions(
            scoring="sigmoid", renormalize=True, selection_bias=True, jitter=_jitter(config)
        ),
        blocks=("block_sparse_moe", "mlp"),
        d_hidden="intermediate_size",
    ),
}


def family_of(config: Config) -> Family:
    """Return the family that `model_type` names."""
    name = config.whole.get("model_type")
    if name is None:
        raise ValueError(f"{config.name} lacks 'model_type'")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"{config.name} names the unknown family {name!r}; the known ones are "
            f"{', '.join(FAMILIES)}"
        )
    return FAMILIES[name]
