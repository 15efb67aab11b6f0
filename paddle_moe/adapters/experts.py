"""A list of this rank's experts, numbered from 0 as FastMoE and Paddle do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from paddle import Tensor, nn

from ..checks import require_layer
from ..dispatch import ExpertBank
from ..expert_list import mix
from ..ops.ranks import Ranks


class LocalExperts(ExpertBank):
    """Stands in for a `LayerList`, under the same keys."""

    def __init__(self, experts: Iterable[nn.Layer], ranks: Ranks) -> None:
        experts = list(experts)
        super().__init__(len(experts) * ranks.size, ranks.group if ranks.size > 1 else None)
        for index, expert in enumerate(experts):
            require_layer("an expert", expert)
            self.add_sublayer(str(index), expert)
        self._keep_apart()
        self._awaits_prepare = False  # Their scripts have their own ways with gradients.
        self._wrap: Callable[[nn.Layer], Callable[[Tensor], Tensor]] | None = None

    def __len__(self) -> int:
        return len(self._sub_layers)

    def __iter__(self) -> Iterator[nn.Layer]:
        return iter(self._sub_layers.values())

    def __getitem__(self, index: int) -> nn.Layer:
        return list(self)[index]

    def _run_local(self, x: Tensor, ids: Tensor, scores: Tensor, counts: Tensor | None) -> Tensor:
        return mix(list(map(self._wrap, self) if self._wrap else self), x, ids, scores, counts)
