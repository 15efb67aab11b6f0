"""A stock block's expert parameters, as the fused kernels take them.

The stock layers go on holding them, because the Trainer's checkpoints find an optimizer's state
through the very parameters in the state dict. Those layers are never called.
"""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .._paddle.layers import runs_only
from ..ops.experts import ExpertArguments
from ..ops.fp8 import Fp8Copies
from ..ops.weights import Weights
from .stock import class_path, require_settings

_GPT_OSS = "transformers.gpt_oss.modeling.GptOssExperts"
_STACKED = (
    _GPT_OSS,
    "transformers.qwen2_moe.modeling.Qwen2MoeExperts",
    "transformers.qwen3_moe.modeling.Qwen3MoeExperts",
    "transformers.deepseek_v3.modeling.DeepseekV3NaiveMoe",
    "transformers.glm4_moe.modeling.GLm4MoeNaiveMoe",
)
_SINGLE = (
    "nn.mlp.MLP",
    "transformers.qwen2_moe.modeling.Qwen2MoeMLP",
    "transformers.qwen3_moe.modeling.Qwen3MoeMLP",
    "transformers.ernie4_5_moe.modeling.Ernie4_5_MoeMLP",
)


def is_stacked(experts: nn.Layer) -> bool:
    """Say whether each parameter holds all of this rank's experts."""
    return not isinstance(experts, nn.LayerList)


def is_gpt_oss(experts: nn.Layer) -> bool:
    """Say whether they are that family's."""
    return class_path(experts) == _GPT_OSS


def held_ids(experts: nn.Layer) -> list[int]:
    """Return the ids of those that are here. A list has None for other ranks' experts."""
    if is_stacked(experts):
        return list(range(experts.num_experts))
    return [expert_id for expert_id, expert in enumerate(experts) if expert is not None]


def require_fusable(experts: nn.Layer) -> int:
    """Raise unless the kernels compute what these layers do, and return an expert's width."""
    if is_stacked(experts):
        _require_plain(experts, _STACKED)
        if is_gpt_oss(experts):
            require_settings(experts, alpha=1.702, limit=7.0)
        else:
            _require_silu(experts)
        return int(experts.down_proj.shape[1])
    held = [expert for expert in experts if expert is not None]
    for expert in held:
        _matrices_of(expert)
        _require_silu(expert)
    return int(held[0].down_proj.weight.shape[0])


def arguments_of(experts: nn.Layer, fp8: Fp8Copies | None) -> ExpertArguments:
    """Return what the operators need. Gradients flow back from it to the stock parameters."""
    activation = "swiglu"
    if not is_stacked(experts):
        matrices = [_matrices_of(expert) for expert in experts if expert is not None]
        *halves, downs = (paddle.stack(same) for same in zip(*matrices, strict=True))
        up = Weights(halves[0] if len(halves) == 1 else paddle.concat(halves, axis=-1))
        down = Weights(downs)
    elif is_gpt_oss(_require_plain(experts, _STACKED)):
        up = Weights(_gate_first(experts.gate_up_proj), _gate_first(experts.gate_up_proj_bias))
        down, activation = Weights(experts.down_proj, experts.down_proj_bias), "clamped_swiglu"
    else:
        up, down = Weights(experts.gate_up_proj), Weights(experts.down_proj)
    if fp8 is not None:
        held = [[experts.gate_up_proj, experts.down_proj]] if is_stacked(experts) else matrices
        fp8.sources = tuple(matrix for of_one in held for matrix in of_one)
    return ExpertArguments(up, down, activation, experts.training, "auto", fp8)


def _matrices_of(expert: nn.Layer) -> list[Tensor]:
    """Return the gate and up matrices, as one or two, and then the down matrix."""
    _require_plain(expert, _SINGLE)
    ups = [expert.up_gate_proj] if expert.fuse_up_gate else [expert.gate_proj, expert.up_proj]
    linears = [*ups, expert.down_proj]
    for linear in linears:
        if _require_plain(linear, ("paddle.nn.layer.common.Linear",)).bias is not None:
            raise ValueError("mlp_bias and use_bias must be False, but the experts have biases")
    return [linear.weight for linear in linears]


def _gate_first(interleaved: Tensor) -> Tensor:
    *rows, width = interleaved.shape
    return interleaved.reshape([-1, width // 2, 2]).transpose([0, 2, 1]).reshape([*rows, width])


def _require_plain(layer: nn.Layer, kinds: tuple[str, ...]) -> nn.Layer:
    """Checked at every call, since LoRA or a hook may be added at any time."""
    if class_path(layer) not in kinds:
        raise NotImplementedError(
            f"the routed experts contain a {class_path(layer)}, which the fused kernels would "
            "skip. They cannot be quantised or have LoRA: leave them out of target_modules"
        )
    if not runs_only(layer, type(layer).forward):
        raise NotImplementedError(
            f"the routed experts' {type(layer).__name__} has a hook or a replaced forward, which "
            "the fused kernels would skip"
        )
    return layer


def _require_silu(layer: nn.Layer) -> None:
    if not isinstance(layer.act_fn, nn.Silu):
        raise ValueError(f"hidden_act must be 'silu', got {layer.act_fn}")
