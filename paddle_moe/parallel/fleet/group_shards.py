"""The optimizer for sharding stages 2 and 3."""

from __future__ import annotations

from typing import Any, NoReturn

import paddle
from paddle import Tensor, nn

from ..._paddle.fused_buffers import drop_gradients
from ..._paddle.optimizers import Gradients, apply_gradients, unwrapped, update_only
from ..gradients import Usage, find_gradient
from ..optimizer import ExpertOptimizer
from ..plan import Plan
from .shares import AveragedTensors, OwnedTensors, Share
from .stages import Staged


class GroupShards:
    """This rank's shares. What fleet has not been given is shared out as in stage 1."""

    def __init__(
        self,
        staged: Staged,
        dense: list[Tensor],
        experts: list[Tensor],
        plan: Plan,
    ) -> None:
        self._staged = staged
        rest = plan.in_order(
            [parameter for parameter in dense if parameter.name not in staged.names]
        )
        self._not_staged = rest + experts
        self._shares: list[Share] = [
            staged,
            AveragedTensors.among(rest, lambda _: plan.topology.sharding),
            OwnedTensors.among_replicas(experts, plan),
        ]
        self._used: list[list[Tensor]] = [[], [], []]

    def updated(self) -> list[Tensor]:
        """Return the tensors whose optimizer state is kept here."""
        return [tensor for share in self._shares for tensor in share.updated()]

    def reduce(self, dense: list[Tensor], experts: list[Tensor]) -> None:
        """As for any `ShardedGradients`, like the next two."""
        names = self._staged.names
        staged, rest = ([p for p in dense if (p.name in names) == wanted] for wanted in (1, 0))
        self._used = [staged, rest, experts]
        for share, used in zip(self._shares, self._used, strict=True):
            share.reduce(used)

    def dense_gradients(self) -> Gradients:
        return self._gradients(0) + self._gradients(1)

    def gradients(self) -> Gradients:
        return self.dense_gradients() + self._gradients(2)

    def publish(self) -> None:
        """Copy the updated values to the ranks that keep them whole."""
        for share, used in zip(self._shares, self._used, strict=True):
            share.publish(used)

    @paddle.no_grad()
    def clear_gradients(self, set_to_zero: bool) -> None:
        """As an optimizer's `clear_grad`."""
        self._staged.clear_gradients(set_to_zero)
        if not set_to_zero:
            return drop_gradients(self._not_staged)
        for grad in map(find_gradient, self._not_staged):
            if grad is not None:
                grad.zero_()

    def _gradients(self, share: int) -> Gradients:
        return self._shares[share].gradients(self._used[share])


class _StagedUsage(Usage):
    """Most ranks never see the gradients that fleet reduces."""

    def __init__(self, staged: Staged) -> None:
        super().__init__([])
        self._staged = staged

    def has_gradient(self, parameter: Tensor) -> bool:
        if parameter.name in self._staged.names:
            return self._staged.has_gradient(parameter)
        return super().has_gradient(parameter)


class GroupShardedOptimizer(ExpertOptimizer):
    """What `group_sharded_parallel` returns."""

    def __init__(
        self,
        model: nn.Layer,
        optimizer: Any,
        plan: Plan,
        staged: Staged,
        *,
        knows_scaler: bool,
    ) -> None:
        self._staged = staged
        super().__init__(model, optimizer, plan, knows_scaler=knows_scaler)

    def sharded_state_dict(self, *_: object, **__: object) -> NoReturn:
        """Refuse: Paddle's would take this rank's slots for the whole."""
        raise NotImplementedError(
            "under sharding stages 2 and 3, the optimizer has no sharded_state_dict: use "
            "paddle_moe.parallel.save_checkpoint"
        )

    def _share_out(self) -> Usage:
        shards = GroupShards(self._staged, self._dense, self._experts, self.plan)
        self._shards = self._group_shards = shards
        update_only(self, shards.updated())
        return _StagedUsage(self._staged)

    def _apply_rule(self) -> None:
        apply_gradients(unwrapped(self._wrapped), self._group_shards.gradients())
        self._group_shards.publish()

    def _clear(self, set_to_zero: bool) -> None:
        self._group_shards.clear_gradients(set_to_zero)
