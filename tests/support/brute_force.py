"""Layers that loop over their experts, in Paddle's own float64 operators on the CPU."""

import contextlib

import numpy as np
import paddle
from paddle import nn

from support import assert_close, to_float64, to_tensor


class Expert(nn.Layer):
    """Its number sets its depth and its weights. It takes FastMoE's count, or not."""

    def __init__(self, number, width, dtype="float32"):
        super().__init__()
        rng, sizes = np.random.default_rng(number), [width, *[5 + number] * (number % 3), width]
        self.weights = nn.ParameterList()
        for shape in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
            values = rng.normal(0, shape[0] ** -0.5, shape).astype("float32").astype(dtype)
            start = nn.initializer.Assign(values)
            self.weights.append(self.create_parameter(list(shape), None, dtype, False, start))

    def forward(self, rows, count=None):
        assert count is None or count.tolist() == [len(rows)]
        for weight in self.weights:
            rows = paddle.tanh(paddle.matmul(rows, weight))
        return rows


@contextlib.contextmanager
def on_cpu():
    device = paddle.get_device()
    paddle.set_device("cpu")
    yield
    paddle.set_device(device)


def leaf(values):
    values = to_float64(values) if isinstance(values, paddle.Tensor) else values
    return to_tensor(values, "float64", trainable=True)


def mix(experts, x, ids, scores):
    """Every expert runs on every token."""
    weights = [
        (scores * to_tensor(ids == e, "float64")).sum(-1, keepdim=True) for e in range(len(experts))
    ]
    return sum(weight * expert(x) for weight, expert in zip(weights, experts, strict=True))


def top_k(logits, k):
    ids = np.argsort(-logits.numpy(), kind="stable")[:, :k]
    picks = to_tensor(ids[..., None] == np.arange(logits.shape[1]), "float64")
    return ids, (picks * logits.unsqueeze(1)).sum(-1)


def assert_same_grads(actual, expected, tolerance=1e-5):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours.grad, to_float64(theirs.grad), tolerance, f"gradient {index}")
