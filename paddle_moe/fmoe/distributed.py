"""FastMoE's data-parallel wrapper."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from .._paddle.fleet import Group
from ..checks import require_layer
from ..ops.ranks import ALONE, Ranks, ranks_of, within_reach, world_ranks
from ..parallel.gradients import gradient_of
from .layers import FMoE


class DistributedGroupedDataParallel(nn.Layer):
    """Averages each parameter's gradient over the group that its `dp_comm` tag names.

    The tags "dp" (the default), "gate", "moe" and "world" stand for all ranks, and "none" (the
    default for experts that are spread) for no others.

    Args:
        module: The model.
        auto_allreduce: Must be False.
        need_sync: Whether to start each group's copies alike.
        kwargs: `<tag>_group=group` binds a tag to a group.
    """

    def __init__(
        self,
        module: nn.Layer,
        auto_allreduce: bool = False,
        need_sync: bool = True,
        **kwargs: Group | None,
    ) -> None:
        super().__init__()
        require_layer("module", module)
        if auto_allreduce:
            raise ValueError(
                "auto_allreduce must be False: call allreduce_gradients after backward"
            )
        self.module = module
        self._groups = dict.fromkeys(("dp", "gate", "moe", "world"), world_ranks())
        for name, group in kwargs.items():
            if not name.endswith("_group"):
                raise TypeError(f"unexpected argument {name!r}; a group is given as <tag>_group")
            if group is not None:
                self._groups[name.removesuffix("_group")] = ranks_of(name, group)
        if need_sync:
            with paddle.no_grad():
                for parameter, copies, _ in self._parameters_and_groups():
                    if copies.size > 1:
                        with within_reach(copies, parameter) as (reached,):
                            dist.broadcast(reached, copies.members[0], copies.group)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model."""
        return self.module(*args, **kwargs)

    @paddle.no_grad()
    def allreduce_gradients(
        self, no_scale: bool = False, reduce_after: bool = False, fp32_allreduce: bool = False
    ) -> None:
        """Make each gradient that of the mean loss of all batches. Call it once, before a step.

        Args:
            no_scale: Sum, and do not divide.
            reduce_after: Divide after the sum, and not before.
            fp32_allreduce: Sum 16-bit gradients in float32.
        """
        for parameter, copies, batches in self._parameters_and_groups():
            if parameter.stop_gradient or (copies.size, batches) == (1, 1):
                continue
            grad = gradient_of(parameter)
            widens = fp32_allreduce and grad.element_size() == 2
            total = grad.astype("float32") if widens else grad
            if not no_scale and not reduce_after:
                total.scale_(1 / batches)
            if copies.size > 1:
                with within_reach(copies, total) as (reached,):
                    dist.all_reduce(reached, group=copies.group)
            if not no_scale and reduce_after:
                total.scale_(1 / batches)
            if widens:
                grad.copy_(total.astype(grad.dtype), False)

    allreduce_params = allreduce_gradients

    def _parameters_and_groups(self) -> Iterator[tuple[Tensor, Ranks, int]]:
        """Yield each with the ranks that hold copies, and the batches that their sum has seen."""
        within: dict[str, tuple[Ranks, Ranks]] = {}  # Who sends it tokens, and who shares them out.
        for layer in self.module.sublayers(include_self=True):
            if isinstance(layer, FMoE):
                within |= {
                    p.name: (ALONE, layer.token_split.ranks) for p in layer.gate.parameters()
                }
                within |= {
                    p.name: (layer.placement.ranks, layer.token_split.ranks)
                    for p in layer.experts.parameters()
                }
        for parameter in self.module.parameters():
            senders, slices = within.get(parameter.name, (ALONE, ALONE))
            tag = getattr(parameter, "dp_comm", "none" if senders.size > 1 else "dp")
            copies = self._groups.get(tag, ALONE)
            seen = {
                dist.get_rank(),
                *(r for g in (senders, copies) if g.size > 1 for r in g.members),
            }
            same_batch = len(seen & set(slices.members)) if slices.size > 1 else 1
            yield parameter, copies, senders.size * copies.size // same_batch
