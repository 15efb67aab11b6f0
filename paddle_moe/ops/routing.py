"""Count, sort and drop expert ids: deterministically, and without touching the inputs.

Ids and counts are int32 or int64. An id outside the experts' range means "dropped".
"""

from __future__ import annotations

from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from .._paddle.operators import without_gradient
from ..checks import require_count, require_tensors
from .library import native
from .operator import Operator

_COUNT, _ASSIGN, _LIMIT, _PRUNE, _DROP = map(
    Operator,
    ("number_count", "assign_pos", "limit_by_capacity", "prune_gate_by_capacity", "random_routing"),
)


@same_in_every_mode
def number_count(numbers: Tensor, upper_range: int) -> Tensor:
    """Count each id from 0 to `upper_range - 1`.

    Args:
        numbers: Ids of any shape.
        upper_range: The number of experts.

    Returns:
        `[upper_range]` counts, of the type of `numbers`.
    """
    require_tensors(numbers=numbers)
    upper_range = require_count("upper_range", upper_range, native.max_experts)
    return without_gradient(_COUNT(Numbers=numbers, upper_range=upper_range)["Counts"])


@same_in_every_mode
def assign_pos(x: Tensor, cum_count: Tensor) -> Tensor:
    """Sort the positions of `x` by id, ascending within one id, leaving out dropped ones.

    The result's length depends on the data, so on a GPU this waits for the device.

    Args:
        x: Ids of any shape.
        cum_count: `[experts]`, the inclusive prefix sum of `number_count(x, experts)`.

    Returns:
        `[cum_count[-1]]` indices into the flattened `x`, of the type of `cum_count`.
    """
    require_tensors(x=x, cum_count=cum_count)
    return without_gradient(_ASSIGN(X=x, CumCount=cum_count, trims=True)["Positions"])


@same_in_every_mode
def limit_by_capacity(expert_count: Tensor, capacity: Tensor, n_worker: int) -> Tensor:
    """Share out each expert's capacity among the workers that send to it, lowest worker first.

    Args:
        expert_count: `[n_worker * experts]` requests; worker w's for expert e is at
            `w * experts + e`.
        capacity: `[experts]`.
        n_worker: The number of senders.

    Returns:
        The granted counts, of the shape and type of `expert_count`.
    """
    require_tensors(expert_count=expert_count, capacity=capacity)
    n_worker = require_count("n_worker", n_worker, native.max_experts)
    outputs = _LIMIT(ExpertCount=expert_count, Capacity=capacity, n_worker=n_worker)
    return without_gradient(outputs["Granted"])


@same_in_every_mode
def prune_gate_by_capacity(
    gate_idx: Tensor, expert_count: Tensor, n_expert: int, n_worker: int
) -> Tensor:
    """Keep the earliest `expert_count[g]` occurrences of each id g, and set the rest to -1.

    Args:
        gate_idx: Ids of any shape.
        expert_count: `[n_worker * n_expert]`.
        n_expert: The number of experts on each worker.
        n_worker: The number of workers.

    Returns:
        The surviving ids, of the shape and type of `gate_idx`.
    """
    require_tensors(gate_idx=gate_idx, expert_count=expert_count)
    outputs = _PRUNE(
        GateIdx=gate_idx,
        ExpertCount=expert_count,
        n_expert=require_count("n_expert", n_expert, native.max_experts),
        n_worker=require_count("n_worker", n_worker, native.max_experts),
    )
    return without_gradient(outputs["Pruned"])


@same_in_every_mode
def random_routing(topk_idx: Tensor, topk_value: Tensor, prob: Tensor, topk: int = 2) -> Tensor:
    """Set a token's second choice to -1 where `2 * topk_value[:, 1] < prob`.

    Args:
        topk_idx: `[tokens, 2]` ids.
        topk_value: `[tokens, 2]` scores, of any float type.
        prob: `[tokens]` random draws, of any float type.
        topk: Must be 2.

    Returns:
        The surviving ids, of the shape and type of `topk_idx`.
    """
    require_tensors(topk_idx=topk_idx, topk_value=topk_value, prob=prob)
    if topk != 2:
        raise ValueError(f"topk must be 2, since only a second choice is dropped; got {topk!r}")
    return without_gradient(_DROP(TopkIdx=topk_idx, TopkValue=topk_value, Prob=prob)["Kept"])
