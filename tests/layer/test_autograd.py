"""The layer differentiates as one made of Paddle's own operators would."""

import numpy as np
import paddle
import pytest
from paddle import nn
from support import brute_force, to_tensor
from support.brute_force import Expert, assert_same_grads, leaf, on_cpu

from paddle_moe import MoE

WIDTH, EXPERTS = 8, 4


class TopK(nn.Layer):
    """Returns the ids as `paddle.topk` gives them, with `stop_gradient` unset."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        scores, ids = paddle.topk(nn.functional.softmax(x @ self.weight), 2)
        return ids, scores


def fused_expert(up, down):
    return lambda rows: nn.functional.relu(rows @ up) @ down


@pytest.mark.parametrize("experts", ["fused", "own"])
@pytest.mark.parametrize("call", ["layer", "experts"])
def test_ids_straight_from_topk_leave_every_earlier_layer_its_gradient(device, call, experts):
    rng = np.random.default_rng(0)
    shapes = [(9, WIDTH), (WIDTH, WIDTH), (WIDTH, EXPERTS)]
    x, below, gate = leaves = [to_tensor(rng.normal(size=s), "float32", True) for s in shapes]
    make = (lambda e: Expert(e, WIDTH)) if experts == "own" else None
    moe = MoE(WIDTH, 6, EXPERTS, 2, "relu", router=TopK(gate), experts=make)
    hidden = x @ below
    y = moe(hidden) if call == "layer" else moe.experts(hidden, *moe.router(hidden))
    (hidden + y).square().sum().backward()

    with on_cpu():
        x, below, gate = expected = [leaf(tensor) for tensor in leaves]
        functions = [Expert(e, WIDTH, "float64") for e in range(EXPERTS)]
        if experts == "fused":
            functions = list(map(fused_expert, *map(leaf, moe.experts.parameters())))
        hidden = x @ below
        ids, scores = brute_force.top_k(nn.functional.softmax(hidden @ gate), 2)
        (hidden + brute_force.mix(functions, hidden, ids, scores)).square().sum().backward()
    assert_same_grads(leaves, expected)
