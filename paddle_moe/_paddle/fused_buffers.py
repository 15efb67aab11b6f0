"""Fleet's fused buffers, whose parts serve as gradients, and the pipeline's use of them.

Fleet fills them with all of a model's parameters, as if all ranks held the same ones.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from paddle import Tensor, nn

from .fleet import model_wrappers

FusedBuffer = Any


def parameters_in(buffers: Iterable[FusedBuffer]) -> list[Tensor]:
    """Return those whose gradients they hold."""
    return [parameter for buffer in buffers for parameter in buffer.params]


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Leave them with none, and so with no hold on a buffer."""
    for parameter in parameters:
        if hasattr(parameter, "main_grad"):
            parameter.main_grad = None
        else:
            parameter.clear_gradient(False)


def keep_gradients_in_place(parameters: Iterable[Tensor]) -> None:
    """Make the next backward pass add to their `grad`. After `clear_grad`, it would replace it."""
    for parameter in parameters:
        parameter._unset_fake_empty()


def abandon(buffers: Iterable[FusedBuffer]) -> None:
    """Empty them, and make them ignore their backward hooks, which Paddle cannot remove."""
    for buffer in buffers:
        drop_gradients(buffer.params)
        buffer.__dict__.clear()
        buffer.add_grad = lambda *_, **__: None


def finish_reducing(buffers: list[FusedBuffer]) -> None:
    """Wait for the averages that the backward passes have started."""
    if any(buffer._task is None for buffer in buffers):
        raise RuntimeError(
            "with comm_overlap, every dense parameter needs a gradient from each of "
            "sharding_configs.accumulate_steps backward passes before a step"
        )
    for buffer in buffers:
        buffer.scale_grads()


def overlapping_pipeline(model: nn.Layer, axis: Literal["dp", "sharding"]) -> Any:
    """Return the model's pipeline, if its backward passes average gradients over these ranks."""
    switch = "_dp_comm_overlap" if axis == "dp" else "_sharding_comm_overlap"
    return next((layer for layer in model_wrappers(model) if getattr(layer, switch, False)), None)


def overlap_only(pipeline: Any, optimizer: Any, parameters: list[Tensor]) -> list[FusedBuffer]:
    """Give such a pipeline new buffers for these parameters alone, and return them.

    It leaves out frozen ones, and all from the first chunk on that has none to train.
    """
    by_chunk, over_data = pipeline._chunk_2_comm_buffers, pipeline._dp_comm_overlap
    abandon(buffer for buffers in by_chunk.values() for buffer in buffers)
    by_chunk.clear()
    pipeline.optimizer = optimizer  # It asks this for the parameters' owners.
    pipeline.register_allreduce_overlap_hook(
        _Showing(pipeline._layers, {parameter.name for parameter in parameters}),
        pipeline.dp_group if over_data else pipeline.sharding_group,
        pipeline.accumulate_steps,
        over_data,
    )
    by_chunk.setdefault(0, [])  # With no entry at all, it would make buffers of its own.
    return [buffer for buffers in by_chunk.values() for buffer in buffers]


class _Showing:
    """A pipeline's layers, or a chunk of them, that seem to have only the named parameters."""

    def __init__(self, layers: nn.Layer, names: set[str]) -> None:
        self._shown, self._names = layers, names

    def parameters(self) -> list[Tensor]:
        return [p for p in self._shown.parameters() if p.name in self._names]

    def get_num_virtual_stages(self) -> int:
        return self._shown.get_num_virtual_stages()

    def get_model_chunks(self) -> list[_Showing]:
        return [_Showing(chunk, self._names) for chunk in self._shown.get_model_chunks()]
