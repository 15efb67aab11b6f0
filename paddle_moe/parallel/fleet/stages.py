"""Sharding stages 2 and 3: the dense parameters whose gradients fleet reduces during backward."""

from __future__ import annotations

import functools
from collections import Counter

import paddle
from paddle import Tensor, nn

from ..._paddle.group_sharded import Stage2, Stage3, lies_within
from ..._paddle.optimizers import Gradients
from ..._paddle.tensors import after_each_gradient
from ...ops.collectives import sum_over_ranks
from ..gradients import find_gradient, gradient_of
from ..topology import Topology


class Staged:
    """A `Share` of them. This base serves where there are none.

    Attributes:
        model: In fleet's wrapper.
        names: Those of the parameters.
    """

    def __init__(self, model: nn.Layer, parameters: list[Tensor]) -> None:
        self.model, self.names = model, {parameter.name for parameter in parameters}
        # Since the last `clear_gradients`, and since the gradients were last removed outright.
        self._num_gradients: Counter[str] = Counter()
        self._used: set[str] = set()
        for parameter in (p for p in parameters if not p.stop_gradient):
            after_each_gradient(parameter, functools.partial(self._count, parameter.name))

    def updated(self) -> list[Tensor]:
        """As for any `Share`, like the next three."""
        return []

    def reduce(self, used: list[Tensor]) -> None:
        pass

    def gradients(self, used: list[Tensor]) -> Gradients:
        return []

    def publish(self, used: list[Tensor]) -> None:
        pass

    def has_gradient(self, parameter: Tensor) -> bool:
        """Say whether it would have one in one process."""
        return parameter.name in self._used

    def clear_gradients(self, set_to_zero: bool) -> None:
        """As an optimizer's `clear_grad`."""
        self._num_gradients.clear()
        if not set_to_zero:
            self._used.clear()

    def _count(self, name: str) -> None:
        self._num_gradients[name] += 1
        self._used.add(name)


class ReducedTensors(Staged):
    """Stage 2. Fleet skips some gradients without a word, so this watches for that."""

    def __init__(
        self, model: nn.Layer, parameters: list[Tensor], topology: Topology, bucket_size: int
    ) -> None:
        self._stage = Stage2(model, parameters, topology.sharding.group, bucket_size)
        super().__init__(self._stage.model, parameters)
        self._topology, self._owned = topology, {p.name for p in self._stage.owned}
        self._awaited: set[str] = set()
        self._has_skipped = False
        self.model.register_forward_pre_hook(self._await_gradients)

    def updated(self) -> list[Tensor]:
        return self._stage.owned

    def reduce(self, used: list[Tensor]) -> None:
        self._stage.finish_reducing()
        self._require_all_reduced()
        for _, grad in self.gradients(used):
            grad.scale_(1 / self._topology.sharding.size)

    def gradients(self, used: list[Tensor]) -> Gradients:
        return [(p, gradient_of(p)) for p in used if p.name in self._owned]

    def publish(self, used: list[Tensor]) -> None:
        self._stage.publish()

    def clear_gradients(self, set_to_zero: bool) -> None:
        super().clear_gradients(set_to_zero)
        self._stage.clear_gradients()
        self._has_skipped = False

    def _await_gradients(self, model: nn.Layer, _: object) -> None:
        if model.training:
            self._awaited = set(self.names)

    def _count(self, name: str) -> None:
        super()._count(name)
        self._has_skipped |= name not in self._awaited
        self._awaited.discard(name)

    def _require_all_reduced(self) -> None:
        is_uneven = len({self._num_gradients[name] for name in self.names}) > 1
        buckets = self._stage.in_own_buckets()
        has_strayed = not all(lies_within(find_gradient(p), bucket) for p, bucket in buckets)
        faults = paddle.to_tensor([self._has_skipped or is_uneven, has_strayed], "int32")
        is_incomplete, has_strayed = sum_over_ranks(faults, self._topology.world.id).tolist()
        if is_incomplete:
            raise RuntimeError(
                "under sharding stage 2, each backward pass must follow its own call of the model "
                "that group_sharded_parallel returned, and give every trained dense parameter one "
                "gradient. Freeze unused ones first, and recompute a tied weight's layers with "
                "use_reentrant=False"
            )
        if has_strayed:
            raise RuntimeError(
                "under sharding stage 2, a gradient has left fleet's bucket. "
                "model.clear_gradients() and master_grad=True replace gradients: use "
                "optimizer.clear_grad(), and MixPrecisionLayer"
            )


class SlicedTensors(Staged):
    """Stage 3."""

    def __init__(
        self, model: nn.Layer, parameters: list[Tensor], topology: Topology, sync_comm: bool
    ) -> None:
        stage = Stage3(model, parameters, topology.sharding.group, sync_comm)
        super().__init__(stage.model, parameters)
        self._slices = {part.whole.name: part for part in stage.slices}
        self._frozen = [parameter for parameter in parameters if parameter.stop_gradient]
        self._zeros: dict[str, Tensor] = {}

    def updated(self) -> list[Tensor]:
        return [part.stand_in for part in self._slices.values()]

    def reduce(self, used: list[Tensor]) -> None:
        for parameter in (p for p in self._frozen if not p.stop_gradient):
            raise RuntimeError(
                f"{parameter.name} was frozen when group_sharded_parallel cut it, so fleet does "
                "not reduce its gradient: unfreeze it before"
            )
        idle = (self._slices[p.name] for p in used if self._slices[p.name].gradient() is None)
        self._zeros = {part.whole.name: paddle.zeros_like(part.attach()) for part in idle}

    def gradients(self, used: list[Tensor]) -> Gradients:
        parts = (self._slices[parameter.name] for parameter in used)
        return [
            (part.attach(), self._zeros.get(part.whole.name, part.gradient())) for part in parts
        ]

    def publish(self, used: list[Tensor]) -> None:
        for part in self._slices.values():
            part.detach()

    def clear_gradients(self, set_to_zero: bool) -> None:
        super().clear_gradients(set_to_zero)
        for part in self._slices.values():
            part.clear_gradient()
