"""The classic shape in float32, against a loop over experts in Paddle's own operators."""

from __future__ import annotations

import paddle
from paddle import Tensor
from paddle.nn import functional

from .report import print_table, run_peers
from .shapes import SHAPES
from .workload import Workload, time_ms

SHAPE = SHAPES["classic"]


class Loop:
    """A workload's layer with separate parameters for each expert, as `MoELayer` has."""

    def __init__(self, workload: Workload) -> None:
        self.x, self.y_grad = workload.x, workload.y_grad
        self.router, *stacked = workload.parameters.values()
        self.experts = [
            [paddle.to_tensor(values, stop_gradient=False) for values in expert]
            for expert in zip(*(parameter.numpy() for parameter in stacked), strict=True)
        ]
        rows = self.x.numpy()[: SHAPE.tokens * SHAPE.top_k // SHAPE.experts]
        self.even_rows = [paddle.to_tensor(rows, stop_gradient=False) for _ in self.experts]
        self.even_grad = paddle.to_tensor(rows)

    def forward(self) -> Tensor:
        """Route, sort, run each expert, and combine."""
        logits, ids = paddle.topk(paddle.matmul(self.x, self.router), SHAPE.top_k)
        row_slots = paddle.argsort(ids.flatten())
        counts = paddle.bincount(ids.flatten(), minlength=SHAPE.experts).tolist()
        groups = paddle.split(paddle.gather(self.x, row_slots // SHAPE.top_k), counts)
        outputs = [
            functional.linear(
                functional.gelu(functional.linear(rows, up, up_bias)), down, down_bias
            )
            for rows, (up, down, up_bias, down_bias) in zip(groups, self.experts, strict=True)
        ]
        by_slot = paddle.gather(paddle.concat(outputs), paddle.argsort(row_slots))
        by_slot = by_slot.reshape([*ids.shape, SHAPE.d_model])
        return (by_slot * functional.softmax(logits).unsqueeze(-1)).sum(1)

    def step(self) -> None:
        """Run forward and backward."""
        self._backward([self.forward()], self.y_grad)

    def products_step(self) -> None:
        """Run only the loop's matrix products, on even groups: no loop can be faster."""
        outputs = [
            paddle.matmul(paddle.matmul(rows, up), down)
            for rows, (up, down, *_) in zip(self.even_rows, self.experts, strict=True)
        ]
        self._backward(outputs, self.even_grad)

    def _backward(self, outputs: list[Tensor], grad: Tensor) -> None:
        paddle.autograd.backward(outputs, [grad] * len(outputs))
        for leaves in ([self.x, self.router], self.even_rows, *self.experts):
            for leaf in leaves:
                leaf.clear_gradient(False)


def report(with_peers: bool, with_whole_loop: bool) -> None:
    """Check both layers, then time them."""
    workload = Workload(SHAPE, "float32")
    workload.check()
    loop = Loop(workload)
    times = {"paddle_moe": time_ms(workload.step)}
    if with_whole_loop:
        y = workload.forward()
        if not paddle.dist(loop.forward(), y).item() <= 1e-3 * y.norm().item():
            raise SystemExit("the loop and the layer disagree")
        times["Paddle loop"] = time_ms(loop.step)
    times["Paddle loop, products alone"] = time_ms(loop.products_step)
    if with_peers:
        times["PyTorch loop"] = run_peers("loop", "classic")[0]["step_ms"]
    rows = [[name, f"{ms:.1f}", f"{ms / times['paddle_moe']:.2f}"] for name, ms in times.items()]
    title = f"The classic shape in float32 on {paddle.get_device()}, Paddle {paddle.__version__}"
    print_table(title, ["Layer", "Step ms", "Step / ours"], rows)
