"""Send rows to the ranks that hold their experts, and back."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .._paddle.fleet import Group
from .._paddle.modes import same_in_every_mode
from ..checks import require_flag, require_tensors
from .collectives import floats_only_get_gradients, shake_hands
from .link import recorded
from .ranks import ALONE, GroupOperator, is_member, ranks_of, world_group

_OPERATORS = {name: GroupOperator(name) for name in ("global_scatter", "global_gather")}


def global_scatter(
    x: Tensor,
    local_count: Tensor,
    global_count: Tensor,
    group: Group | None = None,
    use_calc_stream: bool = True,
) -> Tensor | None:
    """Send each row to its expert's rank. With W ranks of E experts each:

    Args:
        x: `[rows, width]`, sorted by global expert.
        local_count: `[W * E]`; at `w * E + e`, the rows that go to rank w's expert e.
        global_count: `[W * E]`; at `w * E + e`, the rows that rank w has for this rank's expert e.
        group: The ranks; by default all of them.
        use_calc_stream: Changes nothing: the result is always safe to use on return.

    Returns:
        `[sum of global_count, width]`, sorted by expert and then by sender. None on a rank outside
        the group.

    Raises:
        ValueError: On every rank, before any row is sent, if any rank's counts are wrong.
    """
    return _exchange("global_scatter", x, local_count, global_count, group, use_calc_stream)


def global_gather(
    x: Tensor,
    local_count: Tensor,
    global_count: Tensor,
    group: Group | None = None,
    use_calc_stream: bool = True,
) -> Tensor | None:
    """Undo `global_scatter`, given the same counts, not swapped.

    `x` is `[sum of global_count, width]`, and the result `[sum of local_count, width]`.
    """
    return _exchange("global_gather", x, local_count, global_count, group, use_calc_stream)


def _exchange(
    name: str,
    x: Tensor,
    local_count: Tensor,
    global_count: Tensor,
    group: Group | None,
    use_calc_stream: bool,
) -> Tensor | None:
    require_flag("use_calc_stream", use_calc_stream)
    group_id = _id_of(group)
    return None if group_id is None else _move(name, x, local_count, global_count, group_id)


def _id_of(group: Group | None) -> int | None:
    chosen = world_group() if group is None else group
    return ranks_of("group", chosen).id if chosen is None or is_member("group", chosen) else None


@same_in_every_mode
def _move(name: str, x: Tensor, local_count: Tensor, global_count: Tensor, group_id: int) -> Tensor:
    require_tensors(x=x, local_count=local_count, global_count=global_count)
    if paddle.in_dynamic_mode() and group_id != ALONE.id:
        # A rank that wants no gradient itself must still carry those of its peers.
        wanted = paddle.is_grad_enabled() and not x.stop_gradient
        x = recorded(x) if shake_hands(name, group_id, wants_gradient=wanted).wants_gradient else x
    outputs = _OPERATORS[name](group_id, X=x, LocalCount=local_count, GlobalCount=global_count)
    return floats_only_get_gradients(outputs["Moved"])
