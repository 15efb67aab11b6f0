"""Building an `MoE` from one block of an open model."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from .._paddle import arrays
from .._paddle.arrays import Array
from .._paddle.fleet import Group
from .._paddle.tensors import dtype_name
from ..checks import require_choice, require_count
from ..experts import Experts
from ..experts.bank import place_experts
from ..experts.shared import SharedExpertOptions
from .families import FAMILIES, Family
from .files import ModelFiles
from .quantised import has_weight, read_weight, require_readable

Layer = TypeVar("Layer", bound=nn.Layer)

_GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_STANDARD = ("gate_proj", "up_proj", "down_proj")


def load_block(
    kind: type[Layer],
    folder_or_hub_name: str | os.PathLike[str],
    layer: int,
    dtype: str,
    ep_group: Group | None,
) -> Layer:
    """See `MoE.from_pretrained`."""
    require_choice("dtype", dtype, ("float16", "bfloat16", "float32", "float64"))
    files = ModelFiles(folder_or_hub_name)
    try:
        block = _Block(files, layer)
        options, top_k = block.family.options(files.config), block.top_k()
    except KeyError as error:
        raise ValueError(f"the config.json of {files.name} lacks {error}") from error
    router = block.read(f"{block.router}.weight")
    num_experts, d_model = router.shape
    d_hidden = len(
        block.expert(place_experts(num_experts, ep_group).local_experts[0])["down_weight"]
    )
    shared = block.shared()
    gate = block.family.shared_gate
    shared_options = shared and SharedExpertOptions(len(shared["down_weight"]), gate is not None)

    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        with paddle.LazyGuard():
            moe = kind(
                *(d_model, d_hidden, num_experts, top_k, block.activation()),
                bias=block.family.like_gpt_oss,
                ep_group=ep_group,
                router=options,
                shared=shared_options or None,
            )
    finally:
        paddle.set_default_dtype(default_dtype)

    _write("the router's weight", moe.router.weight, router.T)
    if options.bias:
        _write("the router's bias", moe.router.bias, block.read(f"{block.router}.bias"))
    if options.selection_bias:
        bias = block.read(block.present(block.family.selection_bias))
        _write("the selection bias", moe.router.selection_bias, bias.reshape(-1))
    _fill(moe.experts, map(block.expert, moe.experts.local_experts))
    if moe.shared is not None:
        _fill(moe.shared.expert, [shared])
    if moe.shared is not None and moe.shared.gate is not None:
        _write("the shared expert's gate", moe.shared.gate.weight, block.read(f"{gate}.weight").T)
    return moe


class _Block:
    """One layer's MoE block in a model's files. Keys are relative to it."""

    def __init__(self, files: ModelFiles, layer: int) -> None:
        self._files, config = files, files.config
        if not isinstance(config["model_type"], str) or config["model_type"] not in FAMILIES:
            raise ValueError(
                f"{files.name} is of the unknown family {config['model_type']!r}; the known ones "
                f"are {', '.join(FAMILIES)}"
            )
        self.family: Family = FAMILIES[config["model_type"]]
        require_readable(files)
        if isinstance(layer, bool) or not isinstance(layer, numbers.Integral):
            raise TypeError(f"layer must be an integer, got {layer!r}")
        num_layers = require_count("num_hidden_layers", config["num_hidden_layers"], 2**31 - 1)
        if not 0 <= layer < num_layers:
            raise ValueError(f"layer {layer} is out of range: {files.name} has {num_layers} layers")

        # A model that was saved without its head has no "model.".
        roots = [f"{top}layers.{layer}.{b}." for top in ("model.", "") for b in self.family.blocks]
        self._root: str = next((root for root in roots if files.keys(root)), roots[0])
        if self._root + "up_proj.weight" in files:
            raise ValueError(f"layer {layer} of {files.name} is dense: it has no experts")
        weight = self.present(f"{name}.weight" for name in self.family.router)
        self.router: str = weight.removesuffix(".weight")
        if config.get("use_bias"):
            raise ValueError(f"{files.name} sets use_bias, which cannot be read")

    def present(self, keys: Iterable[str]) -> str:
        """Return the first of the keys that is there, or else the first."""
        keys = list(keys)
        return next((key for key in keys if has_weight(self._files, self._root + key)), keys[0])

    def read(self, key: str, expert: int | None = None) -> Array:
        return read_weight(self._files, self._root + key, expert)

    def top_k(self) -> int:
        config, names = self._files.config, self.family.top_k
        return config[next((name for name in names if name in config), names[0])]

    def activation(self) -> str:
        config = self._files.config
        if not self.family.like_gpt_oss:
            return _GATED[require_choice("hidden_act", config.get("hidden_act", "silu"), _GATED)]
        if config.get("swiglu_limit", 7) != 7:
            raise ValueError(f"swiglu_limit must be 7, got {config['swiglu_limit']!r}")
        return "clamped_swiglu"

    def expert(self, expert: int) -> dict[str, Array]:
        """Return one expert's values, as `Experts` names and shapes them."""
        up_key, down_key = (
            self.present(self.family.stacked_up),
            self.present(self.family.stacked_down),
        )
        if not has_weight(self._files, self._root + up_key):
            return self._separate(f"experts.{expert}", self.family.projections)
        up, down = self.read(up_key, expert), self.read(down_key, expert)
        if not self.family.like_gpt_oss:
            return {"up_weight": up.T, "down_weight": down.T}
        return {
            "up_weight": _gate_half_first(up),
            "down_weight": down,
            "up_bias": _gate_half_first(self.read(f"{up_key}_bias", expert)),
            "down_bias": self.read(f"{down_key}_bias", expert),
        }

    def shared(self) -> dict[str, Array]:
        """Return the shared expert's values, or nothing if there is none."""
        name = self.family.shared
        if name is None or not self._files.keys(f"{self._root}{name}."):
            return {}
        values = self._separate(name, _STANDARD)
        return values if values["down_weight"].size else {}

    def _separate(self, name: str, projections: tuple[str, ...]) -> dict[str, Array]:
        gate, up, down = (self.read(f"{name}.{projection}.weight") for projection in projections)
        return {"up_weight": np.concatenate([gate, up]).T, "down_weight": down.T}


def _gate_half_first(values: Array) -> Array:
    return np.concatenate([values[..., ::2], values[..., 1::2]], -1)


def _fill(experts: Experts, of_each: Iterable[dict[str, Array]]) -> None:
    parameters = dict(experts.named_parameters())
    stacks = {name: np.empty(p.shape, dtype_name(p)) for name, p in parameters.items()}
    for index, values in enumerate(of_each):
        for name, stack in stacks.items():
            _require_shape(f"an expert's {name}", values[name], stack.shape[1:])
            stack[index] = values[name].astype(stack.dtype)
    for name, parameter in parameters.items():
        arrays.write(parameter, stacks.pop(name))


def _write(name: str, tensor: Tensor, values: Array) -> None:
    _require_shape(name, values, tensor.shape)
    arrays.write(tensor, np.array(values))


def _require_shape(name: str, values: Array, shape: Iterable[int]) -> None:
    if list(values.shape) != list(shape):
        raise ValueError(f"{name} has shape {list(values.shape)}, and should have {list(shape)}")
