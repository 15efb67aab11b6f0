"""The auxiliary losses of ERNIE's stock block that our router does not have."""

from __future__ import annotations

from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import functional


class ErnieLoss(NamedTuple):
    """The weights of two losses.

    Attributes:
        balance: Unlike ours, it counts the choices that would be made without the selection bias,
            and is `top_k` for an even load.
        orthogonality: Pushes the experts' columns of the gate's weight apart.
    """

    balance: float
    orthogonality: float

    def of(self, x: Tensor, weight: Tensor, top_k: int) -> Tensor:
        """Return their weighted sum, for a gate's `[d_model, experts]` weight."""
        d_model, num_experts = weight.shape
        with paddle.amp.auto_cast(False):
            weight = weight.astype("float32")
            probabilities = functional.softmax(x.reshape([-1, d_model]).astype("float32") @ weight)
            _, ids = probabilities.detach().topk(top_k)
            load = paddle.zeros_like(probabilities).put_along_axis(ids, 1.0, axis=1).mean(0)
            imbalance = num_experts * (load * probabilities.mean(0)).sum()

            directions = functional.normalize(weight, axis=0)
            overlap = (directions.T @ directions - paddle.eye(num_experts, dtype="float32")) ** 2
            return self.balance * imbalance + self.orthogonality * overlap.mean()
