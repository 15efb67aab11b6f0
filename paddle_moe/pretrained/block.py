"""Finding one layer's MoE block in a model's files, and checking that all of it is understood."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence

from paddle import Tensor

from ..checks import require_count
from .arithmetic import Sizes, arithmetic_of, expects_shared_expert, require_sizes
from .families import Family, family_of
from .files import ModelFiles
from .formats import Weight, open_weight, require_readable, weight_key
from .weight_map import Shape, WeightMap, closest_map

_MOST_LAYERS = 2**31 - 1


class Block:
    """A block whose tensors are all there, all known, and agree with the configuration.

    Args:
        files: The model.
        layer: The index of the transformer layer.
        choose_experts: Given their number, returns the experts to open. The others may be missing.

    Attributes:
        name: For messages.
        weight_map: That of the files.
        weights: The opened weights, by their keys in the map.
    """

    def __init__(
        self, files: ModelFiles, layer: int, choose_experts: Callable[[int], Sequence[int]]
    ) -> None:
        self._files, self.name = files, f"layer {layer} of {files.name}"
        family = family_of(files.config)
        require_readable(files.config)
        self.arithmetic = arithmetic_of(files.config, family)
        self._root = _find_root(files, family, layer)
        listed = files.shards.shard_of
        self._keys = [key for key in listed if key.startswith(self._root)]
        # For each of those, the weight that it is part of, as the map would name it.
        self._names = [weight_key(key, listed).removeprefix(self._root) for key in self._keys]
        self.weight_map = self._choose_map(family)
        self.weights: dict[str, Weight] = {}

        d_model, num_experts = self._matrix_shape("router.weight", [])
        self._experts = choose_experts(num_experts) or [0]  # The width must come from one.
        for piece in self.weight_map.pieces(self._experts):
            self._open(piece.key)
        self._require_no_others(num_experts)

        d_hidden, _ = self._matrix_shape("experts.down_weight", self._experts)
        d_shared = 0
        if "shared.expert.down_weight" in self.weight_map.parameters:
            d_shared, _ = self._matrix_shape("shared.expert.down_weight", [])
        if d_shared == 0:  # Transformers saves empty tensors for a shared expert that is not there.
            self.weight_map = self.weight_map.without("shared.")
        self.sizes = Sizes(d_model, d_hidden, num_experts, d_shared)
        require_sizes(files.config, family, self.sizes)
        if self._has_wider_router():
            router = dataclasses.replace(self.arithmetic.router, keep_float32=True)
            self.arithmetic = self.arithmetic._replace(router=router)

    def require_shapes(self, parameters: Mapping[str, Tensor]) -> None:
        """Raise ValueError unless each opened weight fits the state dict of an `MoE`."""
        for stored, key, _, slot in self.weight_map.pieces(self._experts):
            shape = parameters[stored.parameter].shape
            wanted = stored.shape_for(shape if slot is ... else shape[1:])
            wanted = (self.sizes.num_experts, *wanted) if stored.is_stacked else wanted
            if (found := self.weights[key].shape) != wanted:
                raise ValueError(
                    f"{self._root}{key} of {self._files.name} has shape {list(found)}, and should "
                    f"have {list(wanted)}"
                )

    def _choose_map(self, family: Family) -> WeightMap:
        names = self._names
        weight_map = closest_map(family.maps, names)
        present = {s.parameter for s in weight_map.entries if any(map(s.matches, names))}
        if not present and "down_proj.weight" in names:
            raise ValueError(f"{self.name} is dense: it has no experts")
        if not self.arithmetic.router.selection_bias:
            weight_map = weight_map.without("router.selection_bias")
        has_shared = any(name.startswith("shared.expert.") for name in present)
        if has_shared or expects_shared_expert(self._files.config, family):
            return weight_map
        return weight_map.without("shared.")

    def _open(self, key: str) -> Weight:
        if key not in self.weights:
            weight = open_weight(self._files.shards, self._root + key, self._files.config)
            if weight is None:
                entries = self.weight_map.entries
                unknown = (n for n in self._names if not any(s.matches(n) for s in entries))
                hint = next((f", and holds the unknown {name}" for name in unknown), "")
                raise ValueError(f"{self._files.name} lacks the tensor {self._root}{key}{hint}")
            self.weights[key] = weight
        return self.weights[key]

    def _require_no_others(self, num_experts: int) -> None:
        self._files.shards.require_listed(self._root)
        used = {key for weight in self.weights.values() for key in weight.keys}
        unopened = {piece.key for piece in self.weight_map.pieces(range(num_experts))}
        unopened -= self.weights.keys()
        others = [
            key
            for key, name in zip(self._keys, self._names, strict=True)
            if key not in used and name not in unopened
        ]
        if others:
            more = f" and {len(others) - 1} more tensors" if others[1:] else ""
            raise ValueError(
                f"{self._files.name} holds {others[0]}{more}, for which a block of this family and "
                "configuration has no place"
            )

    def _matrix_shape(self, parameter: str, experts: Sequence[int]) -> Shape:
        """Return `[in, out]`."""
        stored, weight = next(
            (piece.stored, self._open(piece.key))
            for piece in self.weight_map.pieces(experts)
            if piece.stored.parameter == parameter
        )
        if len(weight.shape) != (num_axes := 2 + stored.is_stacked):
            raise ValueError(
                f"{weight.key} of {self._files.name} has shape {list(weight.shape)}, and should "
                f"have {num_axes} axes"
            )
        return weight.shape[:-3:-1] if stored.out_in else weight.shape[-2:]

    def _has_wider_router(self) -> bool:
        """Say whether the files keep the router in float32 beside narrower experts."""
        types = {
            piece.stored.parameter: self.weights[piece.key].type_name
            for piece in self.weight_map.pieces(self._experts)
        }
        return types["router.weight"] == "F32" and types["experts.up_weight"] not in ("F32", "F64")


def _find_root(files: ModelFiles, family: Family, layer: int) -> str:
    """Return what the keys of the layer's block start with."""
    if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer must be an integer, got {layer!r}")
    config = files.config
    num_layers = require_count("num_hidden_layers", config.get("num_hidden_layers"), _MOST_LAYERS)
    extra = 0
    if family.prediction_layers and layer >= num_layers:
        extra = config.get("num_nextn_predict_layers", "num_mtp_layers", default=1) or 0
        extra = extra and require_count("num_nextn_predict_layers", extra, _MOST_LAYERS)
    if not 0 <= layer < num_layers + extra:
        also = f", and {extra} for multi-token prediction" if extra else ""
        raise ValueError(
            f"layer {layer} is out of range: {files.name} has {num_layers} layers{also}"
        )

    roots = [f"{top}layers.{layer}.{name}." for top in family.prefixes for name in family.blocks]
    found = [root for root in roots if any(key.startswith(root) for key in files.shards.shard_of)]
    if not found:
        raise ValueError(f"{files.name} lacks layer {layer}: no tensor starts with {roots[0]}")
    if len(found) > 1:
        raise ValueError(f"{files.name} holds layer {layer} twice, as {found[0]} and {found[1]}")
    return found[0]
