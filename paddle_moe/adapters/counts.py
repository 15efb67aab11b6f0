"""Telling each rank how many rows its experts will get."""

from __future__ import annotations

import paddle
from paddle import Tensor

from ..ops import global_scatter
from ..ops.ranks import Ranks


def swap_counts(counts: Tensor, ranks: Ranks) -> Tensor:
    """Turn `local_count` into `global_count`, or that back."""
    if ranks.size == 1:
        return counts
    one_each = paddle.to_tensor([1] * ranks.size, place=paddle.CPUPlace())
    swapped: Tensor = global_scatter(
        counts.reshape([ranks.size, -1]), one_each, one_each, ranks.group
    )
    return swapped.reshape([-1])
