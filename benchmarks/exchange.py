"""The bytes that the layer sends, against sending a row for every slot. Run it under `launch`."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_moe import MoE, ops
from paddle_moe._paddle.fleet import Group
from paddle_moe.incubate.utils import count_by_gate
from paddle_moe.ops.collectives import gather_objects
from paddle_moe.ops.library import native
from paddle_moe.ops.ranks import ranks_of

from .report import print_table
from .shapes import SHAPES, Shape

TOKENS, D_HIDDEN = 1024, 16  # What is sent for a token depends on neither.


def report(shapes: list[str]) -> None:
    """Count what each rank really sends in a forward pass, there and back."""
    group = dist.init_parallel_env()
    dtype = "float32" if paddle.get_device() == "cpu" else "bfloat16"
    rows = [_row(name, SHAPES[name], dtype, group) for name in shapes if SHAPES[name].trains]
    if group.rank == 0:
        header = ["Shape", "Top-k", "paddle_moe", "A row for each slot", "Fewer by"]
        print_table(f"Bytes sent for each token, {group.nranks} ranks, {dtype}", header, rows)


def _row(name: str, shape: Shape, dtype: str, group: Group) -> list[object]:
    paddle.seed(0)
    paddle.set_default_dtype(dtype)
    moe = MoE(shape.d_model, D_HIDDEN, shape.experts, shape.top_k, ep_group=group)
    paddle.set_default_dtype("float32")
    values = np.random.default_rng(group.rank).standard_normal((TOKENS, shape.d_model), "float32")
    x = paddle.to_tensor(values).astype(dtype)

    start = native.bytes_sent()
    moe(x)
    ours = native.bytes_sent() - start

    ids = moe.router(x).ids
    _, *counts = count_by_gate(ids, shape.experts // group.nranks, group.nranks, require_pos=False)
    start = native.bytes_sent()
    rows = paddle.empty([TOKENS * shape.top_k, shape.d_model], dtype)
    ops.global_gather(ops.global_scatter(rows, *counts), *counts)
    plain = native.bytes_sent() - start

    totals = gather_objects([ours, plain], ranks_of("group", group))
    ours, plain = np.mean(totals, 0) / TOKENS
    return [name, shape.top_k, f"{ours:.0f}", f"{plain:.0f}", f"{plain / ours:.2f}"]
