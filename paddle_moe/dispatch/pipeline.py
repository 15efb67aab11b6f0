"""The dispatcher for fused experts that are spread over ranks: rows travel beside the products.

A rank runs its experts in phases. A token travels for the first phase that needs it, and returns
after the last. Each expert's rows stay together, so its weights are read once.
"""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._paddle.modes import is_traced
from ..checks import require_tensors
from ..ops.experts import InTransit
from ..ops.library import native
from ..ops.link import recorded
from ..ops.precision import as_computed, widened
from ..ops.ranks import GroupOperator
from .all_to_all import AllToAllDispatcher
from .dispatcher import Batch, Dispatcher
from .fixed_size import FixedSize
from .placement import Placement

# Where the phases start, as shares of a rank's experts. Nothing hides the first one's dispatch or
# the last one's return, so those two are short.
PHASE_STARTS = (0, 1 / 8, 5 / 16, 5 / 8, 7 / 8)
# With less to send than this, the phases' further launches cost more than they hide.
PHASED_BYTES = 2**25

_START = GroupOperator("start_pipeline")
_IN_TRANSIT = ("Rows", "RowIds", "Layout", "Itinerary", "Transfers")


class PipelinedDispatcher(Dispatcher):
    """`start` sends the tokens off, and the experts' operator takes them from there.

    A traced call goes through an `AllToAllDispatcher` instead, and so do its peers' calls.
    """

    def __init__(self, placement: Placement, d_hidden: int) -> None:
        self.placement, self.d_hidden = placement, d_hidden
        self._fixed: FixedSize | None = None
        self._in_series = AllToAllDispatcher(placement, d_hidden)
        self._digest = native.digest_of(placement.expert_ranks + placement.local_ids)
        counts = np.bincount(placement.expert_ranks).tolist()
        starts = [[round(share * count) for share in PHASE_STARTS] for count in counts]
        self._first_experts = [*starts[placement.ranks.rank], counts[placement.ranks.rank]]
        homes = zip(placement.expert_ranks, placement.local_ids, strict=True)
        self._phases = [bisect.bisect(starts[rank], local_id) - 1 for rank, local_id in homes]
        self._tables: dict[str, dict[str, Tensor]] = {}

    @property
    def max_tokens(self) -> int | None:
        """The size of the fixed-size exchange, or None if the counts are exchanged."""
        return self._fixed.max_tokens if self._fixed else None

    def start(self, batch: Batch, weights: tuple[Tensor | None, ...] = ()) -> Batch:
        """Send the tokens off. Without `max_tokens`, that first waits for the peers' counts."""
        if not is_traced():
            return self._start_pipeline(batch, weights) or self._in_series.start(batch, weights)
        if self.max_tokens is not None:
            raise RuntimeError(
                "the fixed-size exchange works only in dygraph: capture the layer in a CUDA graph, "
                "or call limit_tokens(model, None) before tracing it"
            )
        return self._in_series.start(batch, weights)

    def finish(self, started: Batch) -> Batch:
        """Tokens in transit need nothing more."""
        return self._in_series.finish(started) if started.way else started

    def combine(self, rows: Tensor, arrived: Batch) -> Tensor:
        """The experts have sent their results home already."""
        return self._in_series.combine(rows, arrived) if arrived.way else rows

    def limit_tokens(self, max_tokens: int | None, place: Any) -> None:
        """Set `max_tokens`, for experts that are on `place`."""
        self._fixed = FixedSize(max_tokens, self.placement.ranks) if max_tokens else None
        self._tables_on(place)  # A CUDA graph could not capture their upload.

    def _start_pipeline(self, batch: Batch, weights: tuple[Tensor | None, ...]) -> Batch | None:
        """Return None if a peer's call is traced."""
        x, ids, scores, *_ = batch
        require_tensors(x=x, ids=ids, scores=scores)
        x, scores = as_computed(x), widened(scores, x)
        given = [tensor for tensor in weights if tensor is not None]
        records = paddle.is_grad_enabled()
        outputs = _START(
            self.placement.ranks.id,
            X=x,
            Scores=scores,
            Ids=ids,
            **self._tables_on(given[0].place),
            layer=self._in_series.layer,
            call=self._fixed.admit(x, ids, batch.in_fp8) if self._fixed else 0,
            digest=self._digest,
            d_hidden=self.d_hidden,
            max_tokens=self.max_tokens or 0,
            is_phased=self._most_bytes(x, ids) >= PHASED_BYTES,
            first_experts=self._first_experts,
            wants_gradient=records and not all(t.stop_gradient for t in (x, scores, *given)),
            wants_x_gradient=records and not x.stop_gradient,
            in_fp8=batch.in_fp8,
        )
        if outputs["WantsGradient"].size == 0:
            return None
        if records and outputs["WantsGradient"].item():  # Its peers will wait for this rank.
            scores = recorded(scores)
        return Batch(x, ids, scores, InTransit({name: outputs[name] for name in _IN_TRANSIT}))

    def _most_bytes(self, x: Tensor, ids: Tensor) -> int:
        copies = min(self.placement.ranks.size, *ids.shape[-1:], self.placement.num_experts)
        return int(x.size) * x.element_size() * copies

    def _tables_on(self, place: Any) -> dict[str, Tensor]:
        if str(place) not in self._tables:
            tables = {
                "ExpertRanks": self.placement.expert_ranks,
                "LocalIds": self.placement.local_ids,
                "Phases": self._phases,
            }
            self._tables[str(place)] = {
                name: paddle.to_tensor(np.array(table, "int32"), place=place)
                for name, table in tables.items()
            }
        return self._tables[str(place)]
