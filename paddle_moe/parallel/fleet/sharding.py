"""Sharding stage 1, with the state of each expert tensor kept by one of its replicas."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ..._paddle.fleet import shard_only
from ..._paddle.optimizers import Gradients
from ...ops.ranks import Ranks
from ..gradients import find_gradient
from ..plan import Plan


class ExpertShards:
    """Takes the experts out of fleet's sharding optimizer, which takes them for copies.

    Attributes:
        owners: The global rank that updates each expert parameter, by name.
    """

    def __init__(
        self, optimizer: Any, dense: list[Tensor], experts: list[Tensor], plan: Plan
    ) -> None:
        self._experts, self._plan = experts, plan
        self.owners = self._share_out()
        owned = [p for p in experts if self.owners[p.name] == dist.get_rank()]

        def owned_gradients() -> Gradients:
            trained = (p for p in owned if not p.stop_gradient)
            return [(p, grad) for p in trained if (grad := find_gradient(p)) is not None]

        shard_only(optimizer, dense, owned, owned_gradients)

    def broadcast(self) -> None:
        """Copy each updated parameter from its owner."""
        for parameter in self._experts:
            replicas = self._plan[parameter].summed_over
            if replicas.size > 1 and not parameter.stop_gradient:
                dist.broadcast(parameter, self.owners[parameter.name], replicas.group)

    def _share_out(self) -> dict[str, int]:
        owners = {}
        loads: dict[Ranks, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for parameter in sorted(self._experts, key=lambda p: -math.prod(p.shape)):
            replicas = self._plan[parameter].summed_over
            holders = replicas.members if replicas.size > 1 else [dist.get_rank()]
            owner = owners[parameter.name] = min(holders, key=loads[replicas].__getitem__)
            loads[replicas][owner] += math.prod(parameter.shape)
        return owners
