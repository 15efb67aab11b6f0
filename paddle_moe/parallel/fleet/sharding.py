"""Sharding stage 1, with the experts kept from fleet's optimizer, which takes them for copies."""

from __future__ import annotations

from typing import Any, Protocol

from paddle import Tensor, nn

from ..._paddle.fleet import tied_across_stages
from ..._paddle.fused_buffers import finish_reducing, overlap_only, parameters_in
from ..._paddle.optimizers import Gradients
from ..._paddle.sharding import Stage1
from ...ops.ranks import Ranks
from ..plan import Plan
from .shares import DenseTensors, FusedTensors, OwnedTensors, Share, Slices


class ShardedGradients(Protocol):
    """What the optimizer asks of any stage."""

    def reduce(self, dense: list[Tensor], experts: list[Tensor]) -> None:
        """Bring their gradients to the ranks that apply them. The next step updates these alone."""

    def dense_gradients(self) -> Gradients:
        """Return those that came here."""

    def gradients(self) -> Gradients:
        """Return the experts' too."""


class Shards:
    """This rank's shares of the dense parameters and of the experts'.

    Args:
        pipeline: One that is to average the dense gradients over the sharding ranks, or None.

    Attributes:
        fused: The parameters whose gradients lie in fused buffers.
    """

    def __init__(
        self,
        optimizer: Any,
        dense: list[Tensor],
        experts: list[Tensor],
        plan: Plan,
        pipeline: nn.Layer | None,
    ) -> None:
        self._stage = stage = Stage1(optimizer)
        dense = [p for p in dense if not (stage.fuses and p.stop_gradient)]
        stage.start_anew(dense)
        overlapped = []
        if pipeline is not None:
            # Stages add up these gradients last, which is too late if each has kept only a share.
            tied = {parameter.name for parameter in tied_across_stages(pipeline)}
            overlapped = overlap_only(pipeline, optimizer, [p for p in dense if p.name not in tied])
        self.fused = dense if stage.fuses else parameters_in(overlapped)
        self._dense = _dense_share(stage, dense, plan.topology.sharding, overlapped)
        self._experts: Share = OwnedTensors.among_replicas(experts, plan)
        self._used_dense: list[Tensor] = []
        self._used_experts: list[Tensor] = []
        stage.take_over_step(self._dense.updated() + self._experts.updated(), self._take_step)

    def reduce(self, dense: list[Tensor], experts: list[Tensor]) -> None:
        """As for any `ShardedGradients`, like the next two."""
        if self._stage.overlaps:  # A pipeline waits by itself.
            finish_reducing(self._stage.buffers)
        self._used_dense, self._used_experts = dense, experts
        self._experts.reduce(experts)
        self._dense.reduce(dense)

    def dense_gradients(self) -> Gradients:
        return self._dense.gradients(self._used_dense)

    def gradients(self) -> Gradients:
        return self.dense_gradients() + self._experts.gradients(self._used_experts)

    def allow_clearing(self) -> None:
        """Call this before fleet's `clear_grad`."""
        if isinstance(self._dense, Slices):
            self._dense.clear_padding()
        self._stage.allow_clearing()

    def _take_step(self) -> None:
        self._stage.update(self.gradients())
        self._dense.publish(self._used_dense)
        self._experts.publish(self._used_experts)


def _dense_share(stage: Stage1, dense: list[Tensor], ranks: Ranks, overlapped: list[Any]) -> Share:
    if stage.splits:
        return Slices(stage, dense, overlapped)
    if stage.fuses:
        return FusedTensors(stage, dense, ranks)
    return DenseTensors(stage, dense, ranks, overlapped)
