"""Granite's decoder in Paddle, with an `MoE` in each block.

Shapes: B windows of T tokens, D wide; H heads of queries and G of keys, each K wide.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from pathlib import Path

import ml_dtypes  # noqa: F401  It lets NumPy read bfloat16.
import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional
from safetensors import safe_open
from tqdm.auto import trange

from paddle_moe import MoE


@dataclass(frozen=True)
class Config:
    """The settings of `config.json` that matter outside the MoE blocks."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    attention_multiplier: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float
    tie_word_embeddings: bool

    @classmethod
    def read(cls, folder: Path) -> Config:
        """Raise ValueError for a model that this decoder would compute wrongly."""
        settings = json.loads((folder / "config.json").read_bytes())
        # Transformers 5 writes the rotation's settings as a group.
        settings |= settings.get("rope_parameters") or {}
        followed = {
            "model_type": "granitemoe",
            "attention_bias": False,
            "rope_scaling": None,
            "rope_type": "default",
        }
        for name, value in followed.items():
            if settings.get(name, value) != value:
                raise ValueError(f"its {name} is {settings[name]!r}, and must be {value!r}")
        if missing := [field.name for field in fields(cls) if field.name not in settings]:
            raise ValueError(f"its config.json lacks {', '.join(missing)}")
        return cls(**{field.name: settings[field.name] for field in fields(cls)})

    @property
    def d_head(self) -> int:
        """K."""
        return self.hidden_size // self.num_attention_heads


class Checkpoint:
    """A model's folder, from which tensors are read one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, Config.read(folder)
        single = folder / "model.safetensors"
        paths = [single] if single.exists() else folder.glob("model-*.safetensors")
        self._path_of: dict[str, Path] = {}
        for path in paths:
            self._path_of |= dict.fromkeys(safe_open(path, "numpy").keys(), path)
        if not self._path_of:
            raise ValueError("it has no model.safetensors")

    def frozen(self, name: str) -> Tensor:
        """Return the weight of the module `name` in float32, as a parameter that does not train."""
        key = f"{name}.weight"
        with safe_open(self._path_of[key], "numpy") as file:
            values = file.get_tensor(key).astype("float32")
        start = nn.initializer.Constant()
        weight = paddle.create_parameter(values.shape, "float32", default_initializer=start)
        weight.set_value(values)
        weight.stop_gradient = True
        return weight


class Norm(nn.Layer):
    """Divides each token by its root mean square."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self.weight, self._epsilon = checkpoint.frozen(name), checkpoint.config.rms_norm_eps

    def forward(self, x_BTD: Tensor) -> Tensor:
        mean_square = x_BTD.square().mean(-1, keepdim=True)
        return x_BTD * paddle.rsqrt(mean_square + self._epsilon) * self.weight


class Attention(nn.Layer):
    """Causal attention with rotary positions, in which H / G heads share their keys and values."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        super().__init__()
        self._config = checkpoint.config
        self.query, self.key, self.value, self.output = (
            checkpoint.frozen(f"{name}.{part}_proj") for part in "qkvo"
        )

    def forward(self, x_BTD: Tensor) -> Tensor:
        length = x_BTD.shape[1]
        query_BHTK = self._rotated(self._heads(x_BTD, self.query))
        key_BHTK = self._shared(self._rotated(self._heads(x_BTD, self.key)))
        value_BHTK = self._shared(self._heads(x_BTD, self.value))
        future_TT = paddle.triu(paddle.full([length, length], -np.inf), diagonal=1)
        scores_BHTT = _project(query_BHTK, key_BHTK) * self._config.attention_multiplier
        mixed_BHTK = functional.softmax(scores_BHTT + future_TT) @ value_BHTK
        return _project(mixed_BHTK.transpose([0, 2, 1, 3]).reshape(x_BTD.shape), self.output)

    def _heads(self, x_BTD: Tensor, weight: Tensor) -> Tensor:
        shape = [*x_BTD.shape[:2], -1, self._config.d_head]
        return _project(x_BTD, weight).reshape(shape).transpose([0, 2, 1, 3])

    def _shared(self, x_BGTK: Tensor) -> Tensor:
        copies = self._config.num_attention_heads // self._config.num_key_value_heads
        return paddle.stack([x_BGTK] * copies, axis=2).flatten(1, 2)

    def _rotated(self, heads: Tensor) -> Tensor:
        """Turn each pair of features, i and i + K / 2, by an angle that grows with the position."""
        length, half = heads.shape[2], self._config.d_head // 2
        angles = np.outer(np.arange(length), self._config.rope_theta ** (-np.arange(half) / half))
        cos, sin = (paddle.to_tensor(f(angles).astype("float32")) for f in (np.cos, np.sin))
        first, second = heads.chunk(2, axis=-1)
        return paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nn.Layer):
    """Attention, then experts."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        super().__init__()
        name = f"model.layers.{layer}"
        self.attention_norm = Norm(checkpoint, f"{name}.input_layernorm")
        self.attention = Attention(checkpoint, f"{name}.self_attn")
        self.moe_norm = Norm(checkpoint, f"{name}.post_attention_layernorm")
        self.moe = MoE.from_pretrained(checkpoint.folder, layer)
        self._gain = checkpoint.config.residual_multiplier

    def forward(self, x_BTD: Tensor) -> Tensor:
        x_BTD = x_BTD + self._gain * self.attention(self.attention_norm(x_BTD))
        return x_BTD + self._gain * self.moe(self.moe_norm(x_BTD))


class Decoder(nn.Layer):
    """Maps `[B, T]` tokens to `[B, T, vocabulary]` logits."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = self._config = checkpoint.config
        self.embedding = checkpoint.frozen("model.embed_tokens")
        layers = trange(config.num_hidden_layers, desc="Loading", unit="block")
        self.blocks = nn.LayerList([Block(checkpoint, layer) for layer in layers])
        self.norm = Norm(checkpoint, "model.norm")
        self.head = self.embedding if config.tie_word_embeddings else checkpoint.frozen("lm_head")

    def forward(self, tokens_BT: Tensor) -> Tensor:
        x_BTD = functional.embedding(tokens_BT, self.embedding) * self._config.embedding_multiplier
        for block in self.blocks:
            x_BTD = block(x_BTD)
        return _project(self.norm(x_BTD) / self._config.logits_scaling, self.head)


def _project(x: Tensor, weight: Tensor) -> Tensor:
    """The files hold matrices as `[out, in]`."""
    return paddle.matmul(x, weight, transpose_y=True)
