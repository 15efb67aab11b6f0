"""The layer's own communication. Not public: it trusts the ranks to agree on every size."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from ..checks import require_tensors
from ..compat import dtype_name, same_in_every_mode, without_gradient
from .precision import autocast, widened
from .ranks import Ranks, run_on_group

Value = TypeVar("Value")


class Parcels(NamedTuple):
    """The tokens that have come for this rank's experts, each once.

    Attributes:
        x: `[parcels, d_model]`.
        scores: `[parcels, top_k]`.
        ids: `[parcels, top_k]`, numbered within this rank, and -1 for other ranks' experts.
        counts: Each expert's slots, on the host.
        layout: With `parcel_counts`, the way back.
    """

    x: Tensor
    scores: Tensor
    ids: Tensor
    counts: Tensor
    layout: Tensor
    parcel_counts: Tensor


@same_in_every_mode
def dispatch(
    x: Tensor, ids: Tensor, scores: Tensor, experts_per_rank: int, group_id: int
) -> Parcels:
    """Send each token to the ranks that hold its experts. This alone waits for the device."""
    require_tensors(x=x, ids=ids, scores=scores)
    inputs = [*autocast([x]), widened(scores, x), ids]
    outputs = run_on_group("dispatch", inputs, group_id, [experts_per_rank])
    for integers in outputs[2:]:
        integers.stop_gradient = True
    return Parcels(*outputs)


@same_in_every_mode
def collect(rows: Tensor, ids: Tensor, layout: Tensor, counts: Tensor, group_id: int) -> Tensor:
    """Send a row for each parcel home, and add up each token's. `ids` are those dispatched."""
    return run_on_group("collect", [rows, ids, layout, counts], group_id)[0]


@same_in_every_mode
def take_share(x: Tensor, group_id: int) -> Tensor:
    """Return this rank's run of the rows of `x`, which all ranks hold, as a matrix."""
    return _run("take_share", [x], group_id)


@same_in_every_mode
def join_shares(share: Tensor, like: Tensor, group_id: int) -> Tensor:
    """Undo `take_share`. The result has the shape of `like`, but for its width."""
    return _run("join_shares", [share, like.detach()], group_id)


def sum_over_ranks(x: Tensor, group_id: int) -> Tensor:
    """Return the sum of every rank's `x`. It has no gradient."""
    return without_gradient(run_on_group("sum_over_ranks", [x], group_id)[0])


def gather_objects(value: Value, ranks: Ranks) -> list[Value]:
    """Return every rank's value, in order. Dygraph only."""

    def gather_rows(row: NDArray[Any]) -> NDArray[Any]:
        like = paddle.empty([ranks.size, 1], "int32")
        return join_shares(paddle.to_tensor(row[None]), like, ranks.id).numpy()

    if ranks.size == 1:
        return [value]
    content = np.frombuffer(pickle.dumps(value), "uint8")
    longest = gather_rows(np.array([len(content)])).max()
    rows = gather_rows(np.pad(content, (0, longest - len(content))))
    return [pickle.loads(row.tobytes()) for row in rows]


def _run(name: str, inputs: list[Tensor], group_id: int) -> Tensor:
    (output,) = run_on_group(name, inputs, group_id)
    return output if "float" in dtype_name(output) else without_gradient(output)
