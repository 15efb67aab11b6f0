"""Fused experts whose matrices are frozen, as codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import paddle
from paddle import Tensor, nn

from .._paddle.arrays import Array
from .._paddle.tensors import adopt_values, has_values
from .codes import TILE
from .fused import Experts

MATRICES = ("up_weight", "down_weight")


class QuantizedExperts(Experts):
    """What `quantize` turns `Experts` into. They compute in the type of their input.

    Attributes:
        format: Such as "int4". The matrices' keys in a state dict end in it.
    """

    format: str

    @classmethod
    def convert(cls, experts: Experts, format: str, tiles_of: Callable[[str], Array]) -> None:
        """Put each of `MATRICES`' tiles in its place. The layer stays the same object.

        They are asked for in turn, so that only one array need exist beside the tensors.
        """
        held = {name: _frozen(experts, tiles_of(name), getattr(experts, name)) for name in MATRICES}
        experts.warn_if_traced("their weights being quantised")
        experts.__class__ = cls
        cast(QuantizedExperts, experts).replace_matrices(format, held)

    def replace_matrices(self, format: str, tiles: Mapping[str, Tensor]) -> None:
        """Called by `convert`."""
        self.format = format
        for name, tensor in tiles.items():
            delattr(self, name)
            self._hold_fixed(f"{name}_{format}", tensor)
        self._await_plan()

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Return the tiles of the up and the down matrices."""
        up, down = (
            self._fixed["up_weight_" + self.format],
            self._fixed["down_weight_" + self.format],
        )
        if not (up.stop_gradient and down.stop_gradient):
            self._refuse_training(RuntimeError)
        return up, down

    def extra_repr(self) -> str:
        """Describe the sizes and the format, for `print(model)`."""
        return f"{super().extra_repr()}, format={self.format}"

    def __getattr__(self, name: str) -> Any:
        if name in MATRICES:
            self._refuse_training(AttributeError)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in MATRICES:  # No call would use it.
            self._refuse_training(AttributeError)
        super().__setattr__(name, value)

    def _refuse_training(self, error: type[Exception]) -> NoReturn:
        raise error(
            f"these experts are quantised to {self.format}, so they have no up_weight or "
            "down_weight to read, set or train. add_lora trains adapters on top of them"
        )


def require_whole_tiles(name: str, experts: Experts) -> None:
    """Raise ValueError unless their matrices can be quantised."""
    if experts.d_model % TILE or experts.d_hidden % TILE:
        raise ValueError(
            f"quantised experts need widths that are multiples of {TILE}, but {name} has "
            f"d_model = {experts.d_model} and d_hidden = {experts.d_hidden}"
        )


def _frozen(layer: nn.Layer, tiles: Array, replaced: Tensor) -> Tensor:
    """A parameter, since that is what `skip_frozen` leaves out, and takes a mark in Paddle 2.6."""
    # `jit.load` lists parameters by name, and an optimizer rounds its rate to the first one's type.
    name = paddle.utils.unique_name.generate("tiles")
    attributes = paddle.ParamAttr(name, nn.initializer.Constant(0), trainable=False)
    with paddle.LazyGuard():
        frozen = layer.create_parameter(tiles.shape, attributes, str(tiles.dtype))
    place = replaced.place if has_values(replaced) else None
    adopt_values(frozen, paddle.to_tensor(tiles, place=place))
    return frozen
