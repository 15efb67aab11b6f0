"""The ways in which sharding stage 1 divides the work of updating some parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn, Protocol

import paddle.distributed as dist
from paddle import Tensor

from ..._paddle.fused_buffers import FusedBuffer, parameters_in
from ..._paddle.optimizers import Gradients
from ..._paddle.sharding import Stage1
from ...ops.ranks import Ranks
from ..buckets import Route, broadcast_in_buckets, sum_in_buckets
from ..gradients import gradient_of
from ..plan import Plan


class Share(Protocol):
    """This rank's. `used` are those of the parameters that take this step, in the plan's order."""

    def updated(self) -> list[Tensor]:
        """Return the tensors whose optimizer state is kept here."""

    def reduce(self, used: list[Tensor]) -> None:
        """Bring each gradient to the rank that will apply it."""

    def gradients(self, used: list[Tensor]) -> Gradients:
        """Return those that came here."""

    def publish(self, used: list[Tensor]) -> None:
        """Copy the updated values to the other ranks."""


class OwnedTensors:
    """Each parameter is updated by one of the ranks that hold it, with their gradients' sum."""

    def __init__(self, parameters: list[Tensor], routes: dict[str, Route]) -> None:
        self._candidates, self._routes = parameters, routes

    @classmethod
    def among_replicas(cls, experts: list[Tensor], plan: Plan) -> OwnedTensors:
        """Share out the experts' parameters."""
        return cls.among(experts, lambda parameter: plan[parameter].summed_over)

    @classmethod
    def among(cls, parameters: list[Tensor], copies: Callable[[Tensor], Ranks]) -> OwnedTensors:
        """Give each, largest first, to the one of its ranks that has the least so far."""
        routes = {}
        loads: dict[Ranks, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for parameter in sorted(parameters, key=lambda p: -math.prod(p.shape)):
            replicas = copies(parameter)
            holders = replicas.members if replicas.size > 1 else [dist.get_rank()]
            owner = min(holders, key=loads[replicas].__getitem__)
            loads[replicas][owner] += math.prod(parameter.shape)
            routes[parameter.name] = Route(replicas, owner)
        return cls(parameters, routes)

    def updated(self) -> list[Tensor]:
        """As for any `Share`, like the methods below."""
        return self._own(self._candidates)

    def reduce(self, used: list[Tensor]) -> None:
        sum_in_buckets((gradient_of(tensor), self._routes[tensor.name]) for tensor in used)

    def gradients(self, used: list[Tensor]) -> Gradients:
        return [(parameter, gradient_of(parameter)) for parameter in self._own(used)]

    def publish(self, used: list[Tensor]) -> None:
        broadcast_in_buckets((tensor, self._routes[tensor.name]) for tensor in used)

    def _own(self, parameters: list[Tensor]) -> list[Tensor]:
        rank = dist.get_rank()
        return [p for p in parameters if self._routes[p.name].owner == rank]


class AveragedTensors(OwnedTensors):
    """The same, with their gradients' average."""

    def reduce(self, used: list[Tensor]) -> None:
        for tensor in used:
            gradient_of(tensor).scale_(1 / self._routes[tensor.name].ranks.size)
        super().reduce(used)


class DenseTensors(AveragedTensors):
    """Fleet has chosen the owners. They get the average, unless an overlap has seen to that."""

    def __init__(
        self, stage: Stage1, parameters: list[Tensor], ranks: Ranks, overlapped: list[FusedBuffer]
    ) -> None:
        tensors = [*parameters, *stage.fused_tensors()]
        routes = {t.name: Route(ranks, ranks.members[stage.owner(t)]) for t in tensors}
        super().__init__(parameters, routes)
        self._overlapped = {p.name for p in parameters_in(overlapped)}

    def reduce(self, used: list[Tensor]) -> None:
        super().reduce([tensor for tensor in used if tensor.name not in self._overlapped])


class FusedTensors(DenseTensors):
    """With `tensor_fusion` or `comm_overlap`, each owner's parameters travel as a few tensors.

    They are still updated one by one, so that each keeps its own rate, decay and slots.
    """

    def __init__(self, stage: Stage1, parameters: list[Tensor], ranks: Ranks) -> None:
        super().__init__(stage, parameters, ranks, [])
        self._fused, self._overlaps = stage.fused_tensors(), stage.overlaps
        self._addresses = {parameter.name: _addresses(parameter) for parameter in parameters}

    def reduce(self, used: list[Tensor]) -> None:
        for parameter in used:
            if _addresses(parameter) != self._addresses.get(parameter.name):
                _refuse_stray(parameter)
        super().reduce([] if self._overlaps else self._fused)

    def publish(self, used: list[Tensor]) -> None:
        super().publish(self._fused)


class Slices:
    """With `split_param`, each rank updates one run of each buffer, wherever that cuts."""

    def __init__(
        self, stage: Stage1, parameters: list[Tensor], overlapped: list[FusedBuffer]
    ) -> None:
        buffered = {parameter.name for parameter in parameters_in(stage.buffers + overlapped)}
        if left_out := [parameter for parameter in parameters if parameter.name not in buffered]:
            stage.add_buffers(left_out)
        self._stage, self._all_buffers = stage, stage.buffers + overlapped
        self._slices = stage.slices(self._all_buffers)

    def updated(self) -> list[Tensor]:
        """As for any `Share`, like the methods below."""
        return [part.stand_in for part in self._slices.values() if part.stand_in is not None]

    def reduce(self, used: list[Tensor]) -> None:
        if not self._stage.overlaps:
            self._stage.reduce_buffers()
        for parameter in used:
            part = self._slices.get(parameter.name)
            if part is None or not part.is_in_place(gradient_of(parameter)):
                _refuse_stray(parameter)

    def gradients(self, used: list[Tensor]) -> Gradients:
        parts = (self._slices[parameter.name] for parameter in used)
        return [(part.stand_in, part.gradient()) for part in parts if part.stand_in is not None]

    def publish(self, used: list[Tensor]) -> None:
        for buffer in self._all_buffers:
            buffer.sync_params()

    def clear_padding(self) -> None:
        """Set the gradients' to zero."""
        for part in self._slices.values():
            part.clear_padding()


def _addresses(parameter: Tensor) -> tuple[int, int]:
    return parameter.data_ptr(), gradient_of(parameter).data_ptr()


def _refuse_stray(parameter: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{parameter.name} or its gradient lies outside fleet's fused buffers. Unfreeze parameters "
        "before prepare, and change both only in place. model.clear_gradients(), "
        "clear_grad(set_to_zero=False) and, with main_grad, delay_scale_loss replace gradients"
    )
