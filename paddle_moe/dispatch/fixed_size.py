"""The terms of a fixed-size exchange. It has no handshake, so the ranks agree on them once."""

from __future__ import annotations

import math

from paddle import Tensor

from .._paddle.modes import is_captured
from .._paddle.tensors import dtype_name
from ..ops.collectives import gather_objects
from ..ops.ranks import Ranks


class FixedSize:
    """A limit on tokens, and the form of the rows, which the first call settles."""

    def __init__(self, max_tokens: int, ranks: Ranks) -> None:
        self.max_tokens, self._ranks = max_tokens, ranks
        self._agreed: str | None = None
        self._calls = 0

    def admit(self, x: Tensor, ids: Tensor, in_fp8: bool) -> int:
        """Return the call's number, unless its messages would differ in size from the peers'."""
        if (tokens := math.prod(x.shape[:-1])) > self.max_tokens:
            raise ValueError(
                f"x holds {tokens} tokens, but the exchange is limited to "
                f"max_tokens = {self.max_tokens}"
            )
        width, top_k = (math.prod(tensor.shape[-1:]) for tensor in (x, ids))  # Scalars fail later.
        form = f"{dtype_name(x)} tokens{' as FP8' * in_fp8} of width {width} with top_k = {top_k}"
        if self._agreed is None:
            self._require_of_all_ranks(form)
            self._agreed = form
        elif form != self._agreed:
            raise ValueError(
                f"the fixed-size exchange was set up for {self._agreed}, but got {form}: call "
                "limit_tokens again, on every rank"
            )
        self._calls = (self._calls + 1) % 2**31
        return self._calls

    def _require_of_all_ranks(self, form: str) -> None:
        if is_captured():
            raise RuntimeError(
                "the first call after limit_tokens waits for the other ranks, so a CUDA graph "
                "cannot capture it: call the layer once before the capture"
            )
        first, *_ = forms = gather_objects(form, self._ranks)
        for rank, other in enumerate(forms):
            if other != first:
                raise ValueError(
                    f"rank 0 of a group sends {first}, but its rank {rank} sends {other}"
                )
