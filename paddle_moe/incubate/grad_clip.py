"""Paddle's clip for models with experts."""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor

from .._paddle.fleet import Group
from ..checks import require_factor
from ..ops.ranks import ranks_of
from ..parallel.clip import GlobalNormClip


class ClipGradForMOEByGlobalNorm(GlobalNormClip):
    """Clips by the norm of the dense gradients together with those of all ranks' experts.

    Args:
        clip_norm: The largest norm.
        is_expert_param_func: Says whether a parameter belongs to an expert.
        moe_group: The ranks that hold experts; None means this one alone.
        group_name: Not used.
    """

    def __init__(
        self,
        clip_norm: float,
        is_expert_param_func: Callable[[Tensor], bool] | None = None,
        moe_group: Group | None = None,
        group_name: str = "default_moe_group",
    ) -> None:
        ranks = ranks_of("moe_group", moe_group)
        if ranks.size > 1 and is_expert_param_func is None:
            raise ValueError("is_expert_param_func must be given with a moe_group of several ranks")

        def counts_here(parameter: Tensor) -> bool:
            return ranks.rank == 0 or bool(is_expert_param_func and is_expert_param_func(parameter))

        super().__init__(require_factor("clip_norm", clip_norm), ranks, counts_here)


ClipGradByGlobalNorm = ClipGradForMOEByGlobalNorm
