"""Sharding stage 1, with the state of each expert tensor kept by one of its replicas."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from ..ops.ranks import Ranks
from .gradients import gradient_of
from .layout import Layout


class ExpertShards:
    """Takes the experts out of fleet's sharding optimizer, which takes them for copies.

    Attributes:
        owners: The global rank that updates each expert parameter, by name.
    """

    def __init__(
        self, sharding: Any, dense: list[Tensor], experts: list[Tensor], layout: Layout
    ) -> None:
        self._experts, self._replicas = experts, layout.replicas
        self.owners = self._share_out()
        owned = [p for p in experts if self.owners[p.name] == dist.get_rank()]

        everything, sharding._parameter_list = sharding._parameter_list, dense
        sharding._rank2params = sharding._partition_parameters()
        sharding._param2rank = sharding._map_param_to_rank()
        sharding._parameter_list = everything  # For `clear_grad` and the loss scaler.
        for name in ("_parameter_list", "_param_groups"):
            sharding._set_inner_opt_attr(
                name, sharding._rank2params[sharding._sharding_rank] + owned
            )

        def apply_with_experts(params_grads: list[Any], **kwargs: Any) -> Any:
            expert_grads = [(p, gradient_of(p)) for p in owned if not p.stop_gradient]
            inner = sharding._inner_opt
            return inner._apply_optimize(params_grads=params_grads + expert_grads, **kwargs)

        sharding._apply_optimize = apply_with_experts
        sharding.set_state_dict = sharding._inner_opt.set_state_dict  # Its own drops the experts'.

    def broadcast(self) -> None:
        """Copy each updated parameter from its owner."""
        for parameter in self._experts:
            replicas = self._replicas[parameter.name]
            if replicas.size > 1 and not parameter.stop_gradient:
                dist.broadcast(parameter, self.owners[parameter.name], replicas.group)

    def _share_out(self) -> dict[str, int]:
        owners = {}
        loads: dict[Ranks, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for parameter in sorted(self._experts, key=lambda p: -math.prod(p.shape)):
            replicas = self._replicas[parameter.name]
            holders = replicas.members if replicas.size > 1 else [dist.get_rank()]
            owner = owners[parameter.name] = min(holders, key=loads[replicas].__getitem__)
            loads[replicas][owner] += math.prod(parameter.shape)
        return owners
