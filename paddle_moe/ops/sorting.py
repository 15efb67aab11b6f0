"""Rows sorted by expert, for experts that are ordinary Layers. Dygraph only, and not public."""

from __future__ import annotations

import itertools

import paddle
from paddle import Tensor

from .operator import Operator
from .precision import autocast

_SORT, _PICK, _LINEAR = map(Operator, ("sort_slots", "pick_rows", "grouped_linear"))


def require_dygraph() -> None:
    """Raise RuntimeError while a program is being built."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError("experts that are Layers of your own run in dygraph mode only")


class SortedSlots:
    """Moves values between tokens and rows, with gradients that repeat bit for bit.

    Args:
        ids: `[..., k]`.
        num_experts: Ids from this one up, like negative ones, get no row.
        known_counts: Each expert's slots, if the host knows them. Else this waits for the device.

    Attributes:
        counts: Each expert's rows.
    """

    def __init__(self, ids: Tensor, num_experts: int, known_counts: Tensor | None = None) -> None:
        require_dygraph()
        outputs = _SORT(Ids=ids, KnownCounts=known_counts, num_experts=num_experts)
        self._slot_rows, self._row_tokens, self._row_slots = (
            outputs[name] for name in ("SlotRows", "RowTokens", "RowSlots")
        )
        self.counts: list[int] = outputs["Counts"].tolist()

    def from_tokens(self, x: Tensor) -> Tensor:
        """Map `[..., width]` to `[rows, width]`."""
        return _pick(x, self._row_tokens, self._slot_rows)

    def to_tokens(self, rows: Tensor) -> Tensor:
        """Map `[rows, width]` to `[..., width]`, adding up each token's."""
        return _pick(rows, self._slot_rows, self._row_tokens)

    def from_slots(self, values: Tensor) -> Tensor:
        """Map `[..., k]` to `[rows, 1]`."""
        return _pick(values.unsqueeze(-1), self._row_slots, self._slot_rows.unsqueeze(-1))


def _pick(x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    return _PICK(X=x, Index=index, Inverse=inverse)["Picked"]


def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, counts: list[int]) -> Tensor:
    """Multiply each run of `counts[e]` rows by `weight[e]`, `[in, out]`, and add `bias[e]`."""
    if rows.shape[:1] != [sum(counts)] or min(counts) < 0:
        raise ValueError(f"the counts {counts} do not add up to the rows of shape {rows.shape}")
    if bias is None:
        bias = paddle.zeros([weight.shape[0], weight.shape[2]], weight.dtype)
    offsets = paddle.to_tensor([0, *itertools.accumulate(counts)], "int32", weight.place)
    return _LINEAR(**autocast({"X": rows, "Weight": weight, "Bias": bias}), Offsets=offsets)["Y"]
