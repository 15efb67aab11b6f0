"""Fleet's wrappers for sharding stages 2 and 3, around some of a model's parameters.

They reduce gradients and gather parameters from within the passes. They also rewrite the optimizer
that they are given, so they get one that never steps.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

import paddle
from paddle import Tensor, nn
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage2,
    group_sharded_stage3,
)

from .fleet import OUR_WRAPPER, Group
from .fused_buffers import drop_gradients
from .sharding import Part
from .tensors import discount_gradient_hook

SHARDED_DTYPES = ("float32", "float16", "bfloat16")


class Stage2:
    """Each backward pass sums each of these parameters' gradients on one rank, its owner.

    Attributes:
        model: The wrapper.
    """

    def __init__(self, model: nn.Layer, parameters: list[Tensor], group: Group, size: int) -> None:
        """`size` limits the elements of each owner's bucket."""
        device, idle = _device(), paddle.optimizer.SGD(parameters=parameters)
        self._owners = group_sharded_optimizer_stage2.GroupShardedOptimizerStage2(
            parameters, idle, group, device=device
        )
        idle._master_weights.clear()
        self.model = group_sharded_stage2.GroupShardedStage2(
            model, self._owners, group, buffer_max_size=size, device=device
        )
        self.model._get_scaled_grad_fn = _idle_hook
        setattr(self.model, OUR_WRAPPER, True)
        self.owned = [p for p in parameters if self._owners.param2rank[p.name] == group.rank]

    def finish_reducing(self) -> None:
        """Wait for the last sum."""
        if self._owners._comm_task is not None:
            self._owners._comm_task.wait()

    def in_own_buckets(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each owned parameter whose gradient must lie in a bucket, with that bucket."""
        for by_owner in self.model._grad_storages.values():
            if (bucket := by_owner.get(self.model._rank)) is not None:
                yield from ((parameter, bucket.buffer) for parameter in bucket._params)

    def publish(self) -> None:
        """Copy each owner's values to the other ranks."""
        self._owners._broadcast_params()

    def clear_gradients(self) -> None:
        """Set them to zero."""
        self.model._clear_gradients()


class Stage3:
    """Each rank keeps one flat slice of these parameters, which are whole only while in use.

    Attributes:
        model: The wrapper.
    """

    def __init__(
        self, model: nn.Layer, parameters: list[Tensor], group: Group, sync_comm: bool
    ) -> None:
        idle, names = paddle.optimizer.SGD(parameters=parameters), {p.name for p in parameters}
        others = [parameter for parameter in model.parameters() if parameter.name not in names]
        with _hidden(model, others):
            self.model = group_sharded_stage3.GroupShardedStage3(
                model, idle, group, False, _device(), 0, False, sync_comm=sync_comm
            )
        idle._master_weights.clear()
        self.model._unslice_params.update(others)  # So that `get_all_parameters` skips them.
        self.model._trainable_params.setdefault(id(model), [])  # It also wants some entry.
        setattr(self.model, OUR_WRAPPER, True)
        self.slices = [Slice(self.model, parameter) for parameter in parameters]


class Slice:
    """This rank's share of one parameter under stage 3.

    Attributes:
        stand_in: What the optimizer updates in the parameter's place. It has the same name.
        elements: Those of the flat parameter that it holds. Padding may follow them.
    """

    def __init__(self, wrapper: nn.Layer, whole: Tensor) -> None:
        self.whole, self._wrapper = whole, wrapper
        start, stop = wrapper._param2buffer[whole.name][wrapper._rank]
        self.stand_in = EagerParamBase([stop - start], whole.dtype, name=whole.name)
        for name in ("regularizer", "optimize_attr", "need_clip", "trainable"):
            setattr(self.stand_in, name, getattr(whole, name))
        self.elements = range(start, max(start, min(stop, math.prod(whole.shape))))
        self.stand_in.part_of_a_parameter = Part(whole, self.elements)
        whole.paddle_moe_slice = self

    def attach(self) -> Tensor:
        """Return the stand-in, on the slice's memory, which is then the only copy on this rank."""
        self._drop_whole()
        self.whole.fw_storage._share_buffer_to(self.stand_in)
        return self.stand_in

    def detach(self) -> None:
        """Keep only the slice. The stand-in lets go of it, since fleet replaces it at each use."""
        self._drop_whole()
        self.stand_in._clear_data()

    def gradient(self) -> Tensor | None:
        """Return the stand-in's, averaged over the ranks, if a backward pass has given it one."""
        return self.whole.bw_storage

    def clear_gradient(self) -> None:
        """Remove that, and any that was made for a parameter which its layer did not use."""
        self.whole.bw_storage = None
        if self._wrapper._task_flow.full_grad.pop(self.whole.name, None) is not None:
            drop_gradients([self.whole])

    def _drop_whole(self) -> None:
        whole, flow = self.whole, self._wrapper._task_flow
        if whole.status == "all":  # Frozen, unused, or from `get_all_parameters`.
            whole.use_count = 1
            buffers = self._wrapper._param2buffer
            group_sharded_stage3._release_param([whole], buffers, self._wrapper._rank, flow)
        elif (prefetched := flow.full_param.pop(whole.name, None)) is not None:
            prefetched[1].wait()


def slice_of(parameter: Tensor) -> Slice | None:
    """Return this rank's, if stage 3 has cut the parameter."""
    return getattr(parameter, "paddle_moe_slice", None)


def lies_within(tensor: Tensor | None, buffer: Tensor) -> bool:
    """Say whether it is a view of that."""
    return tensor is not None and bool(buffer._is_shared_buffer_with(tensor))


def is_available() -> bool:
    """Say whether Paddle has these stages for the current device."""
    return _device() != "cpu"


def _idle_hook(parameter: Tensor) -> Callable[[Tensor], None]:
    """Stage 2's own would divide some float16 gradients, and keep the experts from `main_grad`."""
    discount_gradient_hook(parameter)
    return lambda grad: None


def _device() -> str:
    return str(paddle.get_device().split(":")[0])


@contextlib.contextmanager
def _hidden(model: nn.Layer, parameters: list[Tensor]) -> Iterator[None]:
    """Stage 3 takes whatever a model has, and hooks every layer that has anything."""
    hidden = set(map(id, parameters))
    layers = [(layer, layer._parameters.copy()) for layer in model.sublayers(include_self=True)]
    for layer, own in layers:
        for name in (name for name, parameter in own.items() if id(parameter) in hidden):
            del layer._parameters[name]
    # A layer lists here what it uses of other layers' parameters.
    borrowed = [(vars(layer), vars(layer).get("extra_parameters")) for layer, _ in layers]
    borrowed = [(attributes, listed) for attributes, listed in borrowed if listed is not None]
    for attributes, listed in borrowed:
        attributes["extra_parameters"] = [p for p in listed if id(p) not in hidden]
    try:
        yield
    finally:
        for layer, own in layers:
            layer._parameters.clear()
            layer._parameters.update(own)
        for attributes, listed in borrowed:
            attributes["extra_parameters"] = listed
