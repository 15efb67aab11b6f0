"""What all experts share: which of them this rank holds, and getting their tokens to them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group

from .checks import require_count
from .compat import hides_from_reducer, is_handed_to_fleet, same_in_every_mode
from .hardware import require_usable
from .ops import transport
from .ops.library import native
from .ops.ranks import ranks_of


class ExpertBank(nn.Layer):
    """Experts, spread evenly and in order over the ranks of a group.

    Attributes:
        num_experts: Of all ranks together.
        local_experts: The ids of those that this rank holds.
    """

    def __init__(self, num_experts: int, ep_group: Group | None) -> None:
        super().__init__()
        require_usable(paddle.get_device())
        self.num_experts = require_count("num_experts", num_experts, native.max_experts)
        self._ranks = ranks = ranks_of("ep_group", ep_group)
        count, left_over = divmod(self.num_experts, ranks.size)
        if left_over:
            raise ValueError(
                f"num_experts = {num_experts} cannot be spread evenly over {ranks.size} ranks"
            )
        self.local_experts = range(ranks.rank * count, (ranks.rank + 1) * count)
        self._awaits_prepare = True

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Return the sum of `score * expert(token)` over each token's choices.

        Every rank of the group must make this call, with any number of tokens.

        Args:
            x: `[..., d_model]`.
            ids: `[..., k]`, int32 or int64. -1, like any id out of range, marks an unused slot.
                A token may name one expert twice.
            scores: `[..., k]`, of any float type.

        Returns:
            `[..., d_model]`.
        """
        group_id, _, members = self._ranks
        if len(members) == 1:
            return self._run_local(x, ids, scores, None)
        if self._awaits_prepare and self.training:
            _refuse_fleet()
        rows, row_scores, row_ids, counts, layout, parcel_counts = transport.dispatch(
            x, ids, scores, self.num_experts // len(members), group_id
        )
        rows = self._run_local(rows, row_ids, row_scores, counts)
        return transport.collect(rows, ids, layout, parcel_counts, group_id)

    def named_sublayers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Layer]]:
        """As for any Layer."""
        if self._ranks.size == 1 or not hides_from_reducer():
            yield from super().named_sublayers(*args, **kwargs)

    def _run_local(self, x: Tensor, ids: Tensor, scores: Tensor, counts: Tensor | None) -> Tensor:
        """As `forward`, with ids numbered within this rank, and their counts if those are known."""
        raise NotImplementedError

    def _keep_apart(self) -> None:
        """Stop Paddle's wrappers from copying one rank's experts over another's."""
        for tensor in (*self.parameters(), *self.buffers()):
            if self._ranks.size > 1 and isinstance(tensor, Tensor):
                tensor.no_sync = True


@same_in_every_mode
def _refuse_fleet() -> None:
    if is_handed_to_fleet():
        raise RuntimeError(
            "fleet and DataParallel would get these experts' gradients wrong. Add the line "
            "`optimizer = paddle_moe.parallel.prepare(model, optimizer)` after wrapping both"
        )
