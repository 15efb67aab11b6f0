"""Our layer with random weights and data, checked and timed through its public interface."""

from __future__ import annotations

import functools
import statistics
import timeit
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe import MoE
from tests import reference

from .shapes import Shape
from .timing import Step, median_ms

Array = NDArray[Any]
TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def encode(values: Array, dtype: str) -> Array:
    """Convert float32 values; Paddle takes uint16 for bfloat16."""
    return (
        (values.view("uint32") >> 16).astype("uint16")
        if dtype == "bfloat16"
        else values.astype(dtype)
    )


def decode(values: Array) -> Array:
    """Convert to float64."""
    if values.dtype == "uint16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64")


@functools.cache
def _noise(scale: float, dtype: str, seed: int) -> Array:
    # Repeated to any size, which is quick. A prime length keeps the repeats from lining up.
    return encode(scale * np.random.default_rng(seed).standard_normal(4_000_037, "float32"), dtype)


def synchronize() -> None:
    """Wait for the device."""
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()


def time_ms(step: Step) -> float:
    """Time `step` on the current device."""
    if paddle.get_device() == "cpu":
        return median_ms(step, synchronize, min_calls=1, batches=3)
    return median_ms(step, synchronize)


class NextLayer(paddle.autograd.PyLayer):
    """Hands over a ready gradient, as a following layer does. `backward` alone would copy it."""

    @staticmethod
    def forward(context: Any, _y: Tensor, y_grad: Tensor) -> Tensor:
        context.y_grad = y_grad
        return paddle.empty([1])

    @staticmethod
    def backward(context: Any, _unit_grad: Tensor) -> tuple[Tensor, None]:
        return context.y_grad, None


class Workload:
    """A layer, its input and its output's gradient."""

    def __init__(self, shape: Shape, dtype: str = "bfloat16", gemm: str = "auto") -> None:
        self.shape, self.dtype = shape, dtype
        paddle.set_default_dtype(dtype)
        with paddle.LazyGuard():
            activation = "swiglu" if shape.gated else "gelu"
            self.moe = MoE(*shape[1:5], activation, bias=not shape.gated, gemm=gemm)
        paddle.set_default_dtype("float32")
        size = (shape.tokens, shape.d_model)
        self.x = paddle.to_tensor(np.resize(_noise(1, dtype, 0), size), stop_gradient=False)
        self.y_grad = paddle.to_tensor(np.resize(_noise(1, dtype, 1), size))
        self.unit = paddle.ones([1])
        self.parameters = {"router": self.moe.router.weight}
        self.parameters |= dict(self.moe.experts.named_parameters())
        for seed, parameter in enumerate(self.parameters.values(), start=2):
            values = np.resize(_noise(0.02, dtype, seed), parameter.shape)
            paddle.to_tensor(values)._share_underline_tensor_to(parameter)

    def forward(self) -> Tensor:
        """Run the layer, recording for backward only if the shape trains."""
        with paddle.set_grad_enabled(self.shape.trains):
            return self.moe(self.x)

    def backward(self, y: Tensor) -> None:
        """Compute every gradient, and drop them."""
        paddle.autograd.backward([NextLayer.apply(y, self.y_grad)], [self.unit])
        for leaf in (self.x, *self.parameters.values()):
            leaf.clear_gradient(False)

    def step(self) -> None:
        """Run forward, and backward if the shape trains."""
        y = self.forward()
        if self.shape.trains:
            self.backward(y)

    def measure(self) -> dict[str, float]:
        """Return the figures of one row of the table."""
        figures = {"step_ms": time_ms(self.step), "forward_ms": time_ms(self.forward)}
        if self.shape.trains:
            before = paddle.device.cuda.memory_allocated()
            output = self.forward()
            figures["held_mib"] = (paddle.device.cuda.memory_allocated() - before) / 2**20
            del output
        return figures

    def host_ms(self, calls: int = 30) -> float:
        """Return the median time that one forward call keeps the host, with the queue not full."""
        synchronize()
        return 1e3 * statistics.median(timeit.repeat(self.forward, number=1, repeat=calls))

    def check(self) -> float:
        """Compare with float64 at full size, and return the largest relative error.

        Only the last token's output has a gradient, so the reference needs only its experts.
        """
        y_grad = self.y_grad.numpy()
        y_grad[:-1] = 0
        y = self.moe(self.x)
        paddle.autograd.backward([y], [paddle.to_tensor(y_grad)])
        x, router = decode(self.x.numpy()[-1:]), decode(self.parameters["router"].numpy())
        chosen = np.argsort(-x @ router)[0, : self.shape.top_k]

        def of_chosen(name: str, tensor: Tensor) -> Array:
            return decode(tensor.numpy().take(chosen, axis=int(name == "router")))

        weights = {name: of_chosen(name, tensor) for name, tensor in self.parameters.items()}
        settings = (self.moe.experts.activation, self.shape.top_k, True, 0)
        expected = reference.layer(x, weights, decode(y_grad[-1:]), 0, *settings)
        actual = {name: of_chosen(name, tensor.grad) for name, tensor in self.parameters.items()}
        actual |= {"y": decode(y.numpy()[-1:]), "x": decode(self.x.grad.numpy()[-1:])}
        errors = {
            name: float(np.linalg.norm(value - expected[name]) / np.linalg.norm(expected[name]))
            for name, value in actual.items()
        }
        if not all(error <= TOLERANCES[self.dtype] for error in errors.values()):
            raise SystemExit(f"wrong results at {self.shape}: relative errors {errors}")
        return max(errors.values())
