"""Fleet's two optimizers for sharding stage 1: one of whole tensors, and `split_param`'s."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import paddle
from paddle import Tensor

from .fleet import HybridParallelOptimizer
from .fused_buffers import FusedBuffer, abandon, drop_gradients
from .optimizers import Gradients, parameters_of
from .tensors import adopt_values


class Part(NamedTuple):
    """What a slice stands for: these elements of the flat `whole`. Padding may follow them."""

    whole: Tensor
    elements: range


def part_of(parameter: Tensor) -> Part | None:
    """Say what one of a plain optimizer's parameters stands for, if it is a `Slice`'s."""
    return getattr(parameter, "part_of_a_parameter", None)


class Slice:
    """This rank's share of one parameter in one of `split_param`'s buffers.

    Attributes:
        stand_in: What the optimizer updates in the parameter's place; None if the share is empty.
    """

    def __init__(self, buffer: FusedBuffer, parameter: Tensor, stand_in: Tensor) -> None:
        self._buffer, self._parameter = buffer, parameter
        self._view = view = buffer._sharding_param_grad_view[parameter.name]
        start, stop = view._param_begin - view._index, view._param_end - view._index
        elements = range(start, min(stop, math.prod(parameter.shape)))
        self.stand_in = stand_in if elements else None
        if elements:
            view.fill_slice_param(stand_in)
            stand_in.regularizer = parameter.regularizer
            stand_in.part_of_a_parameter = Part(parameter, elements)

    def gradient(self) -> Tensor:
        """Return the stand-in's, once the buffer has been reduced."""
        return self._view._slice_grad

    def clear_padding(self) -> None:
        """Fleet never does. Clipping after an overflow leaves NaN there, for every later norm."""
        grad, part = self._view._slice_grad, part_of(self.stand_in)
        if part is not None and grad is not None and len(part.elements) < grad.shape[0]:
            grad._slice(len(part.elements), grad.shape[0]).zero_()

    def is_in_place(self, gradient: Tensor) -> bool:
        """Say whether the parameter and its gradient still lie in the buffer."""
        pairs = (self._buffer.param_storage, self._parameter), (self._buffer.grad_storage, gradient)
        return all(storage._is_shared_buffer_with(tensor) for storage, tensor in pairs)


class Stage1:
    """The sharding optimizer within fleet's.

    Attributes:
        splits: Whether it is `split_param`'s.
        fuses: Whether it keeps its parameters and their gradients in fused buffers.
        overlaps: Whether backward passes start to reduce its `buffers`.
    """

    def __init__(self, optimizer: HybridParallelOptimizer) -> None:
        self._fleet = sharding = optimizer._inner_opt
        self._everything = parameters_of(optimizer)
        self.splits = "_slice_params" in vars(sharding)
        self.overlaps = bool(sharding.comm_overlap)
        self.fuses = self.splits or self.overlaps or bool(sharding.tensor_fusion)

    @property
    def buffers(self) -> list[FusedBuffer]:
        """Those of `split_param` or of `comm_overlap`, but not a pipeline's."""
        return self._fleet._comm_buffer_list if self.splits else self._fleet._comm_buffers

    def start_anew(self, shared_out: list[Tensor]) -> None:
        """Make it share out only these of its parameters, and let go of the others."""
        sharding, names = self._fleet, {parameter.name for parameter in shared_out}
        abandon(self.buffers)
        self.buffers.clear()
        if self.fuses:
            sharding._rank2fused = {}
            drop_gradients(self._everything)
            for parameter in (p for p in self._everything if p.name not in names):
                adopt_values(parameter, parameter.detach().clone())
        if shared_out:
            self._update_only(shared_out)
            sharding.__init__(sharding._inner_opt, sharding._hcg)

    def owner(self, tensor: Tensor) -> int:
        """Return the rank within the group that updates a whole parameter or a fused tensor."""
        return self._fleet._param2rank[tensor.name]

    def fused_tensors(self) -> list[Tensor]:
        """Return those that `tensor_fusion` has made of each rank's parameters."""
        return [tensor for tensors in self._fleet._rank2fused.values() for tensor in tensors]

    def add_buffers(self, parameters: list[Tensor]) -> None:
        """Give `split_param` buffers of its own, for what an overlapping pipeline has left out."""
        self._fleet.pp_overlap, self._fleet._parameter_list = False, parameters
        self._fleet._build_comm_buffers(1)

    def slices(self, buffers: list[FusedBuffer]) -> dict[str, Slice]:
        """Return those in these buffers, by their parameters' names."""
        return {
            parameter.name: Slice(buffer, parameter, self._fleet._slice_params[parameter.name])
            for buffer in buffers
            for parameter in buffer.params
        }

    def reduce_buffers(self) -> None:
        """Leave each rank with the average of its share of `split_param`'s `buffers`."""
        self._fleet.reduce_gradients([], self._fleet._hcg)

    def allow_clearing(self) -> None:
        """`release_gradients` fails to free a buffer that a skipped step has never filled."""
        for buffer in self.buffers:
            if buffer.grad_storage is None:
                buffer.grad_storage = paddle.empty([1])

    def take_over_step(self, updated: list[Tensor], step: Callable[[], None]) -> None:
        """Have fleet call `step`, which will `update` these tensors one by one."""
        sharding = self._fleet
        self._update_only(updated)
        # `clear_grad` and the loss scaler go through these, and must not take them for fused ones.
        sharding._parameter_list = sharding._origin_parameter_list = self._everything
        sharding.tensor_fusion = False
        sharding.step = step
        if self.splits:
            sharding.sharded_state_dict = _refuse_sharded_state
        sharding.set_state_dict = sharding._inner_opt.set_state_dict  # Its own drops the experts'.

    def update(self, gradients: Gradients) -> None:
        """Clip them, and apply the plain optimizer's rule."""
        self._fleet._inner_opt._apply_optimize(None, None, gradients)

    def _update_only(self, tensors: list[Tensor]) -> None:
        for name in ("_parameter_list", "_param_groups"):
            self._fleet._set_inner_opt_attr(name, list(tensors))
        # Fusion has replaced the user's rule by one that knows only the fused tensors' names.
        if decays := vars(self._fleet).get("origin_decay_param_fun"):
            self._fleet._set_inner_opt_attr("_apply_decay_param_fun", decays)


def _refuse_sharded_state(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "under split_param, a prepared optimizer has no sharded_state_dict: use "
        "paddle_moe.parallel.save_checkpoint"
    )
