"""A list of this rank's experts, numbered from 0 as FastMoE and Paddle do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from paddle import Tensor, nn

from ..checks import require_layer
from ..dispatch.dispatcher import Batch, Dispatcher
from ..experts.bank import place_experts
from ..experts.in_turn import CallExpert, call_plainly, mix
from ..experts.listed import ListedExperts
from ..ops.ranks import Ranks


class LocalExperts(ListedExperts):
    """Stands in for a `LayerList`, under the same keys."""

    def __init__(
        self, experts: Iterable[nn.Layer], ranks: Ranks, call: CallExpert = call_plainly
    ) -> None:
        experts = list(experts)
        super().__init__(place_experts(len(experts) * ranks.size, ranks.group), d_hidden=None)
        self.key_offset, self._call = self.local_experts[0], call
        for index, expert in enumerate(experts):
            require_layer("an expert", expert)
            self.add_sublayer(str(index), expert)
        self._keep_apart()

    def __len__(self) -> int:
        return len(self.local_experts)

    def __iter__(self) -> Iterator[nn.Layer]:
        return iter(self.layers())

    def __getitem__(self, index: int) -> nn.Layer:
        return self.layers()[index]

    def dispatcher(self) -> Dispatcher:
        """It needs no `prepare`: the adapters' scripts have their own ways with gradients."""
        return self._dispatcher

    def compute(self, batch: Batch) -> Tensor:
        """Run the experts one after another."""
        return mix(self.layers(), batch, self._call)
