"""The package's own small collectives. Not public."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from .._paddle.modes import eagerly, same_in_every_mode
from .._paddle.operators import without_gradient
from .._paddle.tensors import dtype_name
from .ranks import GroupOperator, Ranks

Value = TypeVar("Value")

_TAKE, _JOIN, _SUM, _HANDSHAKE = map(
    GroupOperator, ("take_share", "join_shares", "sum_over_ranks", "handshake")
)
_NO_LAYER = -1
_BAD_INPUT = (TypeError, ValueError)


@same_in_every_mode
def take_share(x: Tensor, group_id: int) -> Tensor:
    """Return this rank's run of the rows of `x`, which all ranks hold, as a matrix."""
    return floats_only_get_gradients(_TAKE(group_id, X=x)["Share"])


@same_in_every_mode
def join_shares(share: Tensor, like: Tensor, group_id: int) -> Tensor:
    """Undo `take_share`. The result has the shape of `like`, but for its width."""
    return floats_only_get_gradients(_JOIN(group_id, Share=share, Like=like.detach())["Whole"])


def sum_over_ranks(x: Tensor, group_id: int) -> Tensor:
    """Return the sum of every rank's `x`. It has no gradient."""
    return without_gradient(_SUM(group_id, X=x)["Sum"])


class Most(NamedTuple):
    """The most that any rank brought to a handshake."""

    wants_gradient: bool
    depth: int


def shake_hands(
    step: str,
    group_id: int,
    rows: Tensor | None = None,
    *,
    layer: int = _NO_LAYER,
    wants_gradient: bool = False,
    depth: int = 0,
) -> Most:
    """Raise ValueError on all ranks unless all are at this step, with rows of one width and type.

    It waits for the device. Dygraph only.
    """
    rows = paddle.empty([1], "int32") if rows is None else rows
    outputs = _HANDSHAKE(
        group_id, Rows=rows, step=step, layer=layer, wants_gradient=wants_gradient, depth=depth
    )
    return Most(bool(outputs["WantsGradient"].item()), outputs["Depth"].item())


def gather_objects(value: Value, ranks: Ranks) -> list[Value]:
    """Return every rank's value, in order. Dygraph only."""

    def gather_rows(row: NDArray[Any]) -> NDArray[Any]:
        like = paddle.empty([ranks.size, 1], "int32")
        return join_shares(paddle.to_tensor(row[None]), like, ranks.id).numpy()

    if ranks.size == 1:
        return [value]
    shake_hands("an exchange of settings", ranks.id)
    content = np.frombuffer(pickle.dumps(value), "uint8")
    longest = gather_rows(np.array([len(content)])).max()
    rows = gather_rows(np.pad(content, (0, longest - len(content))))
    return [pickle.loads(row.tobytes()) for row in rows]


def together(
    action: Callable[[], Value], ranks: Ranks, kind: type[Exception] | None = None
) -> Value:
    """Return the result of `action` once all ranks have theirs, or raise on all if any fails.

    The other ranks raise `kind`. By default, bad input is a TypeError or ValueError for them too,
    and any other failure a RuntimeError.
    """

    def tell(failure: tuple[type[Exception], str] | None) -> list[Any]:
        with eagerly():
            return gather_objects(failure, ranks)

    try:
        result = action()
    except Exception as error:
        kind = kind or next((k for k in _BAD_INPUT if isinstance(error, k)), RuntimeError)
        cause = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
        tell((kind, cause))  # Not the error itself, which might not pickle.
        raise
    for member, failure in zip(ranks.members, tell(None), strict=True):
        if failure is not None:
            raise failure[0](f"on rank {member}: {failure[1]}")
    return result


def floats_only_get_gradients(output: Tensor) -> Tensor:
    """Return the output of an operator that moves values of any type."""
    return output if "float" in dtype_name(output) else without_gradient(output)
