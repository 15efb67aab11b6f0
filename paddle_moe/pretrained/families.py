"""What differs between the families of open models.

Sizes are not here: they are read from the tensors. Keys follow "model.layers.{layer}.", and where a
family has several spellings, from older and newer Transformers, any of them may be the one present.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..checks import require_count, require_factor, require_flag
from ..ops.library import native
from ..routing.options import RouterOptions

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """One family's keys and routing."""

    options: Callable[[Config], RouterOptions]
    blocks: tuple[str, ...] = ("mlp",)
    top_k: tuple[str, ...] = ("num_experts_per_tok",)  # In the configuration.
    router: tuple[str, ...] = ("gate",)
    selection_bias: tuple[str, ...] = ()
    # One tensor for each expert and projection: gate, up and down.
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Or two for all experts.
    stacked_up: tuple[str, ...] = ("experts.gate_up_proj",)
    stacked_down: tuple[str, ...] = ("experts.down_proj",)
    shared: str | None = None
    shared_gate: str | None = None
    # Biases, weights stored as [in, out], gate and up columns in turn, and a clamped activation.
    like_gpt_oss: bool = False


def _renormalizes(norm_topk_prob: object) -> bool:
    return norm_topk_prob is not None and require_flag("norm_topk_prob", norm_topk_prob)


def _softmax(config: Config) -> RouterOptions:
    return RouterOptions(renormalize=_renormalizes(config.get("norm_topk_prob")))


def _deepseek(config: Config) -> RouterOptions:
    return RouterOptions(
        scoring="sigmoid",
        renormalize=_renormalizes(config["norm_topk_prob"]),
        scale=require_factor("routed_scaling_factor", config["routed_scaling_factor"]),
        num_groups=require_count("n_group", config["n_group"], native.max_expert_groups),
        top_groups=require_count("topk_group", config["topk_group"], native.max_expert_groups),
        selection_bias=True,
    )


FAMILIES = {
    "mixtral": Family(
        options=lambda config: RouterOptions(
            renormalize=True, jitter=config.get("router_jitter_noise", 0.0)
        ),
        blocks=("block_sparse_moe", "mlp"),
        projections=("w1", "w3", "w2"),
    ),
    "qwen2_moe": Family(options=_softmax, shared="shared_expert", shared_gate="shared_expert_gate"),
    "qwen3_moe": Family(options=_softmax),
    "deepseek_v3": Family(
        options=_deepseek,
        selection_bias=("gate.e_score_correction_bias",),
        shared="shared_experts",
    ),
    "ernie4_5_moe": Family(
        options=lambda _: RouterOptions(renormalize=True, selection_bias=True),
        top_k=("moe_k",),
        selection_bias=(
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ),
        shared="shared_experts",
    ),
    "granitemoe": Family(
        options=lambda _: RouterOptions(renormalize=True),
        blocks=("block_sparse_moe",),
        router=("router.layer", "router"),
        stacked_up=("input_linear.weight", "experts.gate_up_proj"),
        stacked_down=("output_linear.weight", "experts.down_proj"),
    ),
    "gpt_oss": Family(
        options=lambda _: RouterOptions(renormalize=True, bias=True),
        top_k=("num_experts_per_tok", "experts_per_token"),
        router=("router",),
        like_gpt_oss=True,
    ),
}
