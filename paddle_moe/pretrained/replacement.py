"""One `MoE` that takes the place of a block, if the model's files can describe it."""

from __future__ import annotations

from typing import Any

from paddle import nn

from .._paddle import arrays
from .._paddle.layers import state_of
from .._paddle.tensors import has_values
from ..experts.adapter import LoraAdapter
from ..experts.fused import Experts
from ..experts.quantized import QuantizedExperts
from ..routing.options import RouterOptions, renormalizes
from ..routing.router import Router
from .block import Block
from .files import ModelFiles
from .formats import Weight
from .weight_map import Piece


class Replacement:
    """This rank's part of it.

    Attributes:
        num_experts: Of all ranks together.
        experts: The ids of those that this rank holds.
    """

    def __init__(self, source: ModelFiles, layer: int, moe: nn.Layer) -> None:
        self._label = f"blocks[{layer!r}]"
        router, experts = getattr(moe, "router", None), getattr(moe, "experts", None)
        if any(isinstance(part, QuantizedExperts) for part in (experts, _shared_expert(moe))):
            raise ValueError(
                f"{self._label} is quantised, and only float weights can be exported: load it "
                "without keep_quantized, or export it before quantize"
            )
        if type(router) is not Router or type(experts) is not Experts:
            raise TypeError(
                f"{self._label} must be an MoE with the built-in router and experts, got a "
                f"{type(moe).__name__} with {type(router).__name__} and {type(experts).__name__}"
            )
        if any(isinstance(part, LoraAdapter) for part in moe.sublayers()):
            raise ValueError(f"{self._label} has LoRA adapters: call merge_lora first")
        self._block, self._state = Block(source, layer, range), state_of(moe)
        self.num_experts, self.experts = experts.num_experts, experts.placement.local_experts
        self._require_same_arithmetic(router, experts)
        self._require_same_parameters()

    def pieces(self, experts: set[int], with_the_rest: bool) -> list[Piece]:
        """List those of some of its experts, and perhaps those of the router and shared expert."""
        slots = {slot for slot, expert in enumerate(self.experts) if expert in experts}
        return [
            piece
            for piece in self._block.weight_map.pieces(self.experts)
            if (piece.slot in slots if piece.stored.is_routed else with_the_rest)
        ]

    def weight(self, piece: Piece) -> Weight:
        """Return the source's weight that holds a piece."""
        return self._block.weights[piece.key]

    def values(self, piece: Piece) -> arrays.Array:
        """Return a piece's, laid out as they are stored."""
        parameter = self._state[piece.stored.parameter].detach()
        # Reading a view would copy all the memory behind it to the host.
        part = parameter if piece.slot is ... else parameter[piece.slot].clone()
        return piece.stored.from_parameter(arrays.read(part))

    def _require_same_arithmetic(self, router: Router, experts: Experts) -> None:
        top_k, activation, _, options = self._block.arithmetic
        wanted = _describe(self._block.sizes.num_experts, top_k, activation, options)
        found = _describe(self.num_experts, router.top_k, experts.activation, router.options)
        for name, value in found.items():
            if value != wanted[name]:
                raise ValueError(
                    f"{self._label} has {name} = {value!r}, but {self._block.name} has "
                    f"{wanted[name]!r}, so the export would compute something else"
                )

    def _require_same_parameters(self) -> None:
        wanted = self._block.weight_map.parameters
        if missing := [name for name in wanted if name not in self._state]:
            raise ValueError(f"{self._label} lacks {missing[0]}, which {self._block.name} has")
        if spare := [name for name in self._state if name not in wanted]:
            raise ValueError(
                f"{self._label} has {spare[0]}, for which {self._block.name} has no place"
            )
        if empty := [name for name in wanted if not has_values(self._state[name])]:
            raise ValueError(
                f"{self._label} has no values in {empty[0]}, which LazyGuard has not filled or "
                "sharding stage 3 has cut: load a checkpoint into a whole model, and export that"
            )
        try:
            self._block.require_shapes(self._state)
        except ValueError as error:
            raise ValueError(f"{error} to take {self._label}") from None


def _shared_expert(moe: nn.Layer) -> nn.Layer | None:
    return getattr(getattr(moe, "shared", None), "expert", None)


def _describe(
    num_experts: int, top_k: int, activation: str, options: RouterOptions
) -> dict[str, Any]:
    """Name what decides the output, leaving out the options that serve training."""
    return {
        "num_experts": num_experts,
        "top_k": top_k,
        "activation": activation,
        "scoring": options.scoring,
        "renormalize": renormalizes(options, top_k),
        "scale": options.scale,
        "num_groups": options.num_groups,
        "top_groups": options.top_groups or 1,
    }
