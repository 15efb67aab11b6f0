"""A decoder-only transformer whose feed-forward layers are MoE layers."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .. import MoE, RouterOptions
from .._paddle.fleet import Group
from .text import VOCABULARY

CONTEXT = 64
WIDTH = 128
NUM_EXPERTS = 8
NUM_BLOCKS = 2
NUM_HEADS = 4


class Block(nn.Layer):
    """Causal self-attention, then experts."""

    def __init__(self, ep_group: Group | None) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, NUM_HEADS)
        self.moe_norm = nn.LayerNorm(WIDTH)
        self.moe = MoE(
            WIDTH,
            WIDTH,
            NUM_EXPERTS,
            top_k=2,
            ep_group=ep_group,
            router=RouterOptions(balance_loss=0.01),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Map `[batch, length, WIDTH]` to the same shape."""
        x = x + self.attention(self.attention_norm(x), attn_mask=mask)
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Layer):
    """Predicts each next byte."""

    def __init__(self, ep_group: Group | None) -> None:
        super().__init__()
        self.byte_embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.LayerList([Block(ep_group) for _ in range(NUM_BLOCKS)])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        """Map `[batch, length]` bytes to `[batch, length, VOCABULARY]` float32 logits."""
        length = text.shape[1]
        x = self.byte_embedding(text) + self.position_embedding(paddle.arange(length))
        mask = paddle.triu(paddle.full([length, length], -1e4), diagonal=1)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x)).astype("float32")
