"""Installations and parallel layouts in which an accelerated model is not known to be right."""

from __future__ import annotations

from importlib import metadata
from typing import Any

from .block import FusedBlock
from .expert_weights import is_gpt_oss, is_stacked

_RELEASE = "1.2"
_UNSUPPORTED_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "sep_parallel_size",
    "context_parallel_size",
)


def require_known_release() -> None:
    """Another release may compute something else in a class of the same name."""
    if not (version := metadata.version("paddleformers")).startswith(f"{_RELEASE}."):
        raise NotImplementedError(f"PaddleFormers must be release {_RELEASE}, got {version}")


def require_whole_layers(settings: Any) -> None:
    """Raise unless a configuration, or the Trainer's arguments, split only data and experts."""
    for name in _UNSUPPORTED_SIZES:
        if (size := getattr(settings, name, 1)) > 1:
            raise NotImplementedError(f"{name} must be 1 for an accelerated model, got {size}")
    if getattr(settings, "sequence_parallel", False):
        raise NotImplementedError("sequence_parallel must be False for an accelerated model")


def require_supported(args: Any, blocks: list[FusedBlock]) -> None:
    """Raise unless these blocks can be trained under the Trainer's arguments."""
    require_whole_layers(args)
    for name in ("enable_auto_parallel", "to_static", "using_sonic_moe"):
        if getattr(args, name):
            raise NotImplementedError(f"{name} must be False for an accelerated model")
    if args.expert_model_parallel_size > 1:
        _require_spreadable(args, blocks)
    elif not all(block.is_whole for block in blocks):
        raise ValueError(
            "the model's experts are spread, but expert_model_parallel_size is not set"
        )


def _require_spreadable(args: Any, blocks: list[FusedBlock]) -> None:
    size = args.expert_model_parallel_size
    if (stages := [option.value for option in args.sharding]) != ["stage1"]:
        raise NotImplementedError(f"sharding must be 'stage1' with spread experts, got {stages}")
    for block in blocks:
        if block.num_experts % size:
            raise ValueError(
                f"expert_model_parallel_size must divide the {block.num_experts} experts, "
                f"got {size}"
            )
        # Loading and export would take the ranks' parts of a stack for tensor-parallel slices.
        if is_stacked(block.experts) and not is_gpt_oss(block.experts):
            raise NotImplementedError(
                "fd_fallback must be False in a model whose experts are spread"
            )
    # The Trainer's other formats hang, or cannot resume, with spread experts.
    for name in ("save_checkpoint_format", "load_checkpoint_format"):
        if (given := getattr(args, name)) != "flex_checkpoint":
            raise NotImplementedError(
                f"{name} must be 'flex_checkpoint' with spread experts, got {given!r}"
            )
