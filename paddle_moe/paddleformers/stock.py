"""The MoE blocks of PaddleFormers that we know, and how each routes.

Settings are read from the blocks and their gates, since each ignores some of the configuration.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from paddle import nn

from ..routing.options import RouterOptions
from .ernie_loss import ErnieLoss


@dataclass(frozen=True)
class StockRouting:
    """What a stock block's gate computes.

    Attributes:
        top_k: How many experts each token gets.
        options: The same arithmetic in our terms.
        gate_name: Its name in the block.
        out_in: Whether its weight is `[experts, d_model]`.
        bias_holder: The name of the block's sublayer with the selection bias.
        extra_loss: A loss that `options` cannot express.
        nominal_length: The balance loss divides twice by this, where ours divides by the number of
            tokens that it balances.
    """

    top_k: int
    options: RouterOptions
    gate_name: str = "gate"
    out_in: bool = False
    bias_holder: str = "gate"
    extra_loss: ErnieLoss | None = None
    nominal_length: int | None = None


def require_settings(owner: object, **wanted: object) -> None:
    """Raise ValueError unless each setting that `owner` has is as wanted. None counts as off."""
    for name, value in wanted.items():
        given = getattr(owner, name, value)
        if given != value and (given or value):
            raise ValueError(f"{name} must be {value!r}, got {given!r}")


def _qwen(block: nn.Layer) -> StockRouting:
    return StockRouting(block.top_k, RouterOptions(renormalize=bool(block.norm_topk_prob)))


def _gpt_oss(block: nn.Layer) -> StockRouting:
    options = RouterOptions(renormalize=True, bias=True)
    return StockRouting(block.router.top_k, options, gate_name="router", out_in=True)


def _grouped_sigmoid(gate: nn.Layer) -> RouterOptions:
    return RouterOptions(
        scoring="sigmoid",
        renormalize=bool(gate.norm_topk_prob),
        scale=gate.routed_scaling_factor,
        num_groups=gate.n_group,
        top_groups=gate.topk_group,
        selection_bias=True,
        keep_float32=True,
    )


def _deepseek(block: nn.Layer) -> StockRouting:
    return StockRouting(block.gate.top_k, _grouped_sigmoid(block.gate))


def _glm(block: nn.Layer) -> StockRouting:
    return replace(_deepseek(block), out_in=True)


def _spread_deepseek(block: nn.Layer) -> StockRouting:
    require_settings(block.gate, scoring_func="sigmoid", topk_method="noaux_tc")
    require_settings(block.config, moe_router_force_load_balancing=False)
    if weight := block.config.router_aux_loss_coef:
        require_settings(block.config, seq_aux=True)
    options = replace(_grouped_sigmoid(block.gate), balance_loss=weight, balance_over="sequence")
    length = block.config.seq_length if weight else None
    return StockRouting(block.gate.top_k, options, nominal_length=length)


def _spread_glm(block: nn.Layer) -> StockRouting:
    return replace(_spread_deepseek(block), out_in=True)


def _modular(block: nn.Layer) -> StockRouting:
    gate = block.gate
    require_settings(gate, moe_expert_capacity_factor=0)
    if gate.topk_method == "noaux_tc":
        require_settings(gate, scoring_func="sigmoid")
        options = _grouped_sigmoid(gate)
    else:
        require_settings(gate, scoring_func="softmax", topk_method="greedy")
        options = RouterOptions(
            renormalize=bool(gate.norm_topk_prob),
            scale=gate.routed_scaling_factor,
            keep_float32=True,
        )
    options = replace(options, balance_loss=block.router_aux_loss_coef)
    if gate.num_experts_per_tok == 1:  # Its two dispatchers then disagree about renormalising.
        require_settings(gate, norm_topk_prob=False)
    return StockRouting(
        gate.num_experts_per_tok,
        options,
        out_in=gate.transpose_gate_weight,
        nominal_length=gate.seq_length,
    )


def _ernie(block: nn.Layer) -> StockRouting:
    config = block.config
    require_settings(
        config,
        moe_world_size=1,
        moe_group_experts=False,
        moe_dropout_prob=0,
        moe_all_to_all_dropout=0,
        moe_use_token_type_bias=False,
        multimodel_experts=False,
        enable_delay_scale_loss=True,
        scoring_func="softmax",
    )
    if min(block.gate.cap) < config.moe_num_experts:
        raise ValueError(
            f"moe_capacity must be at least {config.moe_num_experts}, so that no token is dropped, "
            f"got {block.gate.cap}"
        )
    options = RouterOptions(
        renormalize=bool(block.gate.norm_gate_logits),
        selection_bias=block.use_correction_bias,
        z_loss=config.router_z_loss_coef or 0.0,
        keep_float32=True,
    )
    weights = config.router_aux_loss_coef or 0.0, config.moe_orthogonal_loss_lambda or 0.0
    loss = ErnieLoss(*weights) if any(weights) else None
    return StockRouting(block.k, options, bias_holder="moe_statics", extra_loss=loss)


# By name, since most of these modules cannot be imported without PaddleFleet.
_KNOWN: dict[str, Callable[[nn.Layer], StockRouting]] = {
    "transformers.qwen2_moe.modeling.Qwen2MoeSparseMoeBlock": _qwen,
    "transformers.qwen3_moe.modeling.Qwen3MoeSparseMoeBlock": _qwen,
    "transformers.gpt_oss.modeling.GptOssMLP": _gpt_oss,
    "transformers.deepseek_v3.modeling.DeepseekV3MoE": _deepseek,
    "transformers.glm4_moe.modeling.Glm4MoeMoE": _glm,
    "transformers.ernie4_5_moe.modeling.Ernie4_5_MoeSparseMoeBlock": _ernie,
    # What the models build instead under expert parallelism.
    "transformers.deepseek_v3.modeling.DeepseekV3MoEFlexToken": _spread_deepseek,
    "transformers.glm4_moe.modeling.Glm4MoeFlexMoE": _spread_glm,
    "nn.moe_deepep.modular_moe_layer.ModularMoELayer": _modular,
}


def class_path(layer: nn.Layer) -> str:
    """Name its class, with the module; one of PaddleFormers from within that package."""
    return f"{type(layer).__module__}.{type(layer).__qualname__}".removeprefix("paddleformers.")


def is_moe_block(layer: nn.Layer) -> bool:
    """Say whether it holds routed experts, be its class known or not."""
    names = [name for name, _ in layer.named_children()]
    return any("experts" in name and "shared" not in name for name in names)


def routing_of(block: nn.Layer) -> StockRouting:
    """Raise TypeError for an unknown class, and ValueError for a setting that we cannot follow."""
    if class_path(block) not in _KNOWN:
        known = ", ".join(path.rpartition(".")[2] for path in _KNOWN)
        raise TypeError(f"{class_path(block)} is an unknown MoE block; the known ones are {known}")
    return _KNOWN[class_path(block)](block)
