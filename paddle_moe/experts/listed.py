"""Experts that are ordinary Layers."""

from __future__ import annotations

from collections.abc import Callable

from paddle import Tensor, nn

from .._paddle.fleet import Group
from .._paddle.initializers import made_so_far
from ..dispatch.dispatcher import Batch
from .bank import ExpertBank, place_experts
from .in_turn import mix
from .initializer import built_in_turn


class ListedExperts(ExpertBank):
    """A Layer for each of this rank's experts. Its key is its id, less `key_offset`."""

    key_offset = 0

    def layers(self) -> list[nn.Layer]:
        """Return this rank's experts, in order. One Layer may stand for several."""
        return [getattr(self, str(expert - self.key_offset)) for expert in self.local_experts]

    def expert_ids(self) -> dict[str, int]:
        """Return the id of each of this rank's experts, by its key."""
        return {str(expert - self.key_offset): expert for expert in self.local_experts}

    def compute(self, batch: Batch) -> Tensor:
        """Run the experts one after another."""
        return mix(self.layers(), batch)


class ExpertList(ListedExperts):
    """Your own experts, alike or different, called like `Experts`. Dygraph only.

    Each maps `[rows, d_model]` to `[rows, width]`. One that gets no token is not called, and its
    parameters get zero gradients.

    Args:
        make_expert: Builds the expert with a given id. It is called for this rank's only.
        num_experts: Of all ranks together.
        ep_group: The ranks that the experts are spread over.

    `experts[i]` is expert i, and its parameters are named after i under every layout.
    """

    def __init__(
        self,
        make_expert: Callable[[int], nn.Layer],
        num_experts: int,
        *,
        ep_group: Group | None = None,
    ) -> None:
        super().__init__(place_experts(num_experts, ep_group), d_hidden=None)
        if isinstance(make_expert, nn.Layer) or not callable(make_expert):
            raise TypeError(f"make_expert must be a function of an id, got {make_expert!r}")
        existed = made_so_far()
        for expert_id, expert in built_in_turn(make_expert, self.local_experts).items():
            if not isinstance(expert, nn.Layer):
                raise TypeError(f"make_expert must return a paddle.nn.Layer, got {expert!r}")
            self.add_sublayer(str(expert_id), expert)
        self._older = {parameter.name for parameter in self.parameters() if existed(parameter)}
        self._keep_apart()

    def __getitem__(self, expert_id: int) -> nn.Layer:
        """Return one of this rank's experts."""
        if expert_id not in self.local_experts:
            raise IndexError(f"this rank holds experts {self.local_experts}, not {expert_id!r}")
        return getattr(self, str(expert_id))

    def came_from_outside(self, parameter: Tensor) -> bool:
        """Say whether a parameter existed before `make_expert` was first called."""
        return parameter.name in self._older
