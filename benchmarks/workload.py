"""Our layer with random weights and data, checked and timed through its public interface."""

from __future__ import annotations

import statistics
import timeit
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe import MoE, RouterOptions
from paddle_moe._paddle.fleet import Group
from paddle_moe._paddle.tensors import adopt_values

from .data import Array, decode, random_layer, relative_errors
from .shapes import Shape
from .timing import BATCHES, Step, median_ms

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def synchronize() -> None:
    """Wait for the device."""
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()


def time_ms(step: Step) -> float:
    """Time `step` on the current device."""
    if paddle.get_device() == "cpu":
        return 1e3 * min(timeit.repeat(step, number=1, repeat=2))  # A step takes many seconds.
    return median_ms(step, synchronize)


class NextLayer(paddle.autograd.PyLayer):
    """Hands over a ready gradient, as a following layer does. `backward` alone would copy it."""

    @staticmethod
    def forward(context: Any, _y: Tensor, y_grad: Tensor, unit: Tensor) -> Tensor:
        context.y_grad = y_grad
        return unit.clone()

    @staticmethod
    def backward(context: Any, _unit_grad: Tensor) -> tuple[Tensor, None, None]:
        return context.y_grad, None, None


class Workload:
    """A layer, its input and its output's gradient."""

    def __init__(
        self,
        shape: Shape,
        dtype: str = "bfloat16",
        gemm: str = "auto",
        router: RouterOptions | None = None,
        ep_group: Group | None = None,
        precision: str | None = None,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        paddle.set_default_dtype(dtype)
        with paddle.LazyGuard():
            self.moe = MoE(
                *shape[1:5],
                shape.activation,
                not shape.gated,
                ep_group,
                router=router,
                gemm=gemm,
                precision=precision,
            )
        paddle.set_default_dtype("float32")
        self.parameters = {"router": self.moe.router.weight}
        self.parameters |= dict(self.moe.experts.named_parameters())
        values = random_layer(shape, dtype, len(self.moe.experts.local_experts))
        self.x = paddle.to_tensor(values["x"], stop_gradient=False)
        self.y_grad = paddle.to_tensor(values["y_grad"])
        self.unit = paddle.to_tensor([1.0], place=paddle.CPUPlace())  # Gives the GPU no work.
        for name, parameter in self.parameters.items():
            adopt_values(parameter, paddle.to_tensor(values[name]))

    def forward(self) -> Tensor:
        """Run the layer, recording for backward only if the shape trains."""
        if self.shape.trains:
            return self.moe(self.x)
        with paddle.no_grad():
            return self.moe(self.x)

    def backward(self, y: Tensor) -> None:
        """Compute every gradient, and drop them."""
        paddle.autograd.backward([NextLayer.apply(y, self.y_grad, self.unit)], [self.unit])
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
            figures["held_mib"] = self.held_mib()
        return figures

    def held_mib(self) -> float:
        """Return the memory that is still in use after a forward pass, its output included."""
        before = paddle.device.cuda.memory_allocated()
        output = self.forward()
        held = paddle.device.cuda.memory_allocated() - before
        del output
        return held / 2**20

    def host_ms(self, calls: int = 80) -> float:
        """Return the median time that one forward call keeps the host, with the queue not full."""
        seconds = []
        for _ in range(BATCHES):
            synchronize()
            seconds += timeit.repeat(self.forward, number=1, repeat=calls)
        return 1e3 * statistics.median(seconds)

    def results(self, y_grad: Tensor) -> dict[str, Array]:
        """Return the output and every gradient, as stored."""
        y = self.moe(self.x)
        paddle.autograd.backward([y], [y_grad])
        results = {"y": y.numpy()}
        for name, leaf in {"x": self.x, **self.parameters}.items():
            results[name] = leaf.grad.numpy()
            leaf.clear_gradient(False)
        return results

    def check(self) -> None:
        """Compare with float64 at full size, and exit if that fails.

        Only the last token's output has a gradient, so the reference needs only its experts. That
        gradient is its best expert's output: a random one could leave the router's gradient, a
        difference of scores' gradients, all but cancelled.
        """
        inputs = {name: tensor.numpy() for name, tensor in self.parameters.items()}
        x = inputs["x"] = self.x.numpy()
        chosen = np.argsort(-decode(x[-1]) @ decode(inputs["router"]))[: self.shape.top_k]
        y_grad = inputs["y_grad"] = np.zeros_like(x)
        best = (x[-1:], chosen[None, :1], np.ones((1, 1), "float32"))
        y_grad[-1:] = self.moe.experts(*map(paddle.to_tensor, best)).numpy()

        def of_last_token(arrays: dict[str, Array]) -> dict[str, Array]:
            picks = dict.fromkeys(("x", "y", "y_grad"), np.s_[-1:]) | {"router": np.s_[:, chosen]}
            return {name: array[picks.get(name, chosen)] for name, array in arrays.items()}

        results = self.results(paddle.to_tensor(y_grad))
        errors = relative_errors(self.shape, of_last_token(inputs), of_last_token(results))
        if not all(error <= TOLERANCES[self.dtype] for error in errors.values()):
            raise SystemExit(f"wrong results at {self.shape}: relative errors {errors}")
