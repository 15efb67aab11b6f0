"""Rows sorted by expert, for experts that are ordinary Layers. Dygraph only, and not public."""

from __future__ import annotations

import itertools

import paddle
from paddle import Tensor

from .library import run_op
from .precision import autocast


class SortedSlots:
    """Moves values between tokens and rows, with gradients that repeat bit for bit.

    Args:
        ids: `[..., k]`.
        num_experts: Ids from this one up, like negative ones, get no row.
        known_counts: Each expert's slots, if the host knows them. Else this waits for the device.
        pads: Whether to add, after all others, a row of zeros for each expert that has none.

    Attributes:
        counts: Each expert's rows, not counting any padding.
    """

    def __init__(
        self, ids: Tensor, num_experts: int, known_counts: Tensor | None, *, pads: bool
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError("experts that are Layers of your own run in dygraph mode only")
        self._slot_rows, self._row_tokens, self._row_slots, counts = run_op(
            "paddle_moe_sort_slots", [ids, known_counts], [num_experts, pads]
        )
        self.counts: list[int] = counts.tolist()

    def from_tokens(self, x: Tensor) -> Tensor:
        """Map `[..., width]` to `[rows, width]`."""
        return _pick(x, self._row_tokens, self._slot_rows)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """Map `[rows, width]` to `[..., width]`, adding up each token's."""
        return _pick(rows, self._slot_rows, self._row_tokens)

    def from_slots(self, values: Tensor) -> Tensor:
        """Map `[..., k]` to `[rows, 1]`."""
        return _pick(values.unsqueeze(-1), self._row_slots, self._slot_rows.unsqueeze(-1))

    def to_slots(self, rows: Tensor) -> Tensor:
        """Map `[rows, width]` to `[..., k, width]`, with zeros for the slots that have no row."""
        return _pick(rows, self._slot_rows.unsqueeze(-1), self._row_slots)


def _pick(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    return run_op("paddle_moe_pick_rows", [x, index, inverse], [])[0]


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, counts: list[int]) -> Tensor:
    """Multiply each run of `counts[e]` rows by `weight[e]`, `[in, out]`, and add `bias[e]`."""
    rows, weight = autocast([rows, weight])
    offsets = paddle.to_tensor([0, *itertools.accumulate(counts)], "int32", rows.place)
    if bias is None:
        bias = paddle.zeros([weight.shape[0], weight.shape[2]], weight.dtype)
    if rows.shape[:1] != [sum(counts)] or min(counts) < 0:
        raise ValueError(f"the counts {counts} do not add up to the rows of shape {rows.shape}")
    return run_op("paddle_moe_grouped_linear", [rows, weight, *autocast([bias]), offsets], [])[0]
