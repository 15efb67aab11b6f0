"""PyTorch's MoE layers, timed in a process of their own; prints one JSON line for each figure.

dense    The ceiling: the two batched cuBLAS products on even groups, and nothing else.
grouped  `torch._grouped_mm`, with separate routing, permutation, activation and combine.
sonic    SonicMoE, with its default tiles. Gated shapes only.
loop     One float32 product for each expert, started from Python.

All but `loop` are in bfloat16 and replayed from a CUDA graph, so they do not pay for Python.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .data import WEIGHT_SCALE, decode, random_layer, relative_errors
from .shapes import ACCURACY, SHAPES, Shape
from .timing import Step, long_turn_ratio, median_ms

# A forward pass, and the tensors that it has gradients for.
Peer = tuple[Callable[[], Sequence[Tensor]], list[Tensor]]


def leaf(*size: int, scale: float = WEIGHT_SCALE, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(size, device="cuda", dtype=dtype).normal_(0, scale).requires_grad_()


def layer_leaves(shape: Shape) -> list[Tensor]:
    """The input, the router, both weights in PyTorch's [out, in] order, and any biases."""
    biases = [] if shape.gated else [shape.d_up, shape.d_model]
    return [
        leaf(shape.tokens, shape.d_model, scale=1),
        leaf(shape.experts, shape.d_model),
        leaf(shape.experts, shape.d_up, shape.d_model),
        leaf(shape.experts, shape.d_model, shape.d_hidden),
        *(leaf(shape.experts, width) for width in biases),
    ]


def dense(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> Peer:
    rows = shape.tokens * shape.top_k // shape.experts
    up = leaf(shape.experts, shape.d_up, shape.d_model, dtype=dtype)
    down = leaf(shape.experts, shape.d_model, shape.d_hidden, dtype=dtype)
    a = leaf(shape.experts, rows, shape.d_model, scale=1, dtype=dtype)
    b = leaf(shape.experts, rows, shape.d_hidden, scale=1, dtype=dtype)
    return lambda: (torch.bmm(a, up.mT), torch.bmm(b, down.mT)), [a, b, up, down]


def grouped_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weight.mT, ends)  # noqa: SLF001


def looped_product(rows: Tensor, ends: Tensor, weight: Tensor) -> Tensor:
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat(list(map(functional.linear, groups, weight.unbind())))


def unfused_layer(product: Callable[..., Tensor], top_k: int, leaves: list[Tensor]) -> Tensor:
    x, router, up, down, *biases = leaves
    top_logits, ids = (x @ router.T).topk(top_k)
    row_experts, row_slots = ids.flatten().sort()
    every_expert = torch.arange(len(router), device=x.device)
    ends = torch.searchsorted(row_experts, every_expert, right=True, out_int32=True)
    hidden = product(x.index_select(0, row_slots // top_k), ends, up)
    if biases:
        activated = functional.gelu(hidden + biases[0].index_select(0, row_experts))
    else:
        gate, linear = hidden.chunk(2, dim=-1)
        activated = functional.silu(gate) * linear
    rows = product(activated, ends, down)
    if biases:
        rows = rows + biases[1].index_select(0, row_experts)
    by_slot = rows.index_select(0, row_slots.argsort()).unflatten(0, ids.shape)
    return (by_slot * top_logits.softmax(-1)[..., None]).sum(1)


def grouped(shape: Shape) -> Peer:
    leaves = layer_leaves(shape)
    return lambda: [unfused_layer(grouped_product, shape.top_k, leaves)], leaves


def loop(shape: Shape) -> Peer:
    leaves = [each.detach().float().requires_grad_() for each in layer_leaves(shape)]
    return lambda: [unfused_layer(looped_product, shape.top_k, leaves)], leaves


def sonic(shape: Shape) -> Peer:
    from quack.autotuner import Autotuner
    from sonicmoe import moe_TC_softmax_topk_layer

    # Its search for tiles takes many minutes for each shape.
    Autotuner.__call__ = lambda tuner, *args, **kwargs: tuner.fn(*args, config=None, **kwargs)
    x, router, up, down = leaves = layer_leaves(shape)

    def forward() -> Sequence[Tensor]:
        weights = (up.permute(1, 2, 0), None, down.permute(1, 2, 0), None)
        stream = torch.cuda.current_stream().cuda_stream
        return moe_TC_softmax_topk_layer(
            x, router, *weights, shape.top_k, stream, is_inference_mode_enabled=not shape.trains
        )[:1]

    return forward, leaves


def captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # Compiles, outside the capture.
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def replay_ms(step: Step) -> float:
    return median_ms(captured(step), torch.cuda.synchronize)


def eager_ms(step: Step) -> float:
    return median_ms(step, torch.cuda.synchronize, min_calls=3)


def training_step(peer: Peer) -> Step:
    forward, leaves = peer
    output_grads = [torch.randn_like(output) for output in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, output_grads)


def measure(peer: Peer, trains: bool, time_ms: Callable[[Step], float]) -> dict[str, float]:
    forward, _ = peer
    if not trains:
        with torch.no_grad():
            return dict.fromkeys(("step_ms", "forward_ms"), time_ms(forward))
    step_ms = time_ms(training_step(peer))
    before = torch.cuda.memory_allocated()
    outputs = forward()
    held_mib = (torch.cuda.memory_allocated() - before) / 2**20
    del outputs
    return {"step_ms": step_ms, "forward_ms": time_ms(forward), "held_mib": held_mib}


def dense_float16_ratio(shape: Shape) -> float:
    peers = [dense(shape, dtype) for dtype in (torch.float16, torch.bfloat16)]
    steps = [training_step(peer) if shape.trains else peer[0] for peer in peers]
    float16, bfloat16 = map(captured, steps)
    return long_turn_ratio(float16, bfloat16, torch.cuda.synchronize)


def grouped_errors() -> dict[str, float]:
    """Against float64 with `grouped`'s own choices, which its rounded logits sometimes change."""
    inputs = random_layer(ACCURACY, "bfloat16")
    tensors = {k: torch.tensor(decode(v), device="cuda").bfloat16() for k, v in inputs.items()}
    names = ["x", "router", "up_weight", "down_weight"]
    x, *weights = (tensors[name].requires_grad_() for name in names)
    leaves = [x, *(weight.mT.contiguous() for weight in weights)]
    y = unfused_layer(grouped_product, ACCURACY.top_k, leaves)
    y.backward(tensors["y_grad"])
    results = {"y": y.detach()} | {name: tensors[name].grad for name in names}
    ids = (x @ leaves[1].T).topk(ACCURACY.top_k).indices.cpu().numpy()
    arrays = {name: value.float().cpu().numpy() for name, value in results.items()}
    return relative_errors(ACCURACY, inputs, arrays, ids)


def main(peers: str, *shapes: str) -> None:
    if peers == "errors":
        print(json.dumps(grouped_errors()))
    for name in shapes:
        shape = SHAPES[name]
        if peers == "float16":
            print(json.dumps({"shape": name, "ratio": dense_float16_ratio(shape)}), flush=True)
            continue
        for peer in peers.split(","):
            if peer == "sonic" and not shape.gated:
                continue
            torch.manual_seed(0)
            build = {"dense": dense, "grouped": grouped, "sonic": sonic, "loop": loop}[peer]
            figures = measure(build(shape), shape.trains, eager_ms if build is loop else replay_ms)
            print(json.dumps({"shape": name, "layer": peer, **figures}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
