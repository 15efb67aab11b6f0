"""One router's part in recording and replaying."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .._paddle.modes import in_backward, is_traced
from .._paddle.recompute import Recomputation, recomputations
from ..checks import require_tensors
from .first_pass import FirstPass


class Forced(NamedTuple):
    """The choices for one call.

    Attributes:
        label: What errors call them.
        has_padding: Whether any token has none.
    """

    label: str
    ids: Tensor
    has_padding: bool

    def for_call(self, x: Tensor, top_k: int, mask: Tensor | None) -> Tensor:
        """Return the ids, with -1 for this call's padding."""
        ids, shape = self.ids, [*x.shape[:-1], top_k]
        if ids.shape != shape:
            raise ValueError(f"{self.label} has shape {[*ids.shape]}, but this call needs {shape}")
        if 0 in shape:
            return ids
        real = paddle.ones(shape[:-1], "bool") if mask is None else mask.astype("bool")
        if real.shape != shape[:-1]:
            raise ValueError(f"mask must have shape {shape[:-1]}, got {[*real.shape]}")
        real = real.unsqueeze(-1)
        if self.has_padding and (real & (ids < 0)).any():
            raise ValueError(
                f"{self.label} has -1 for a token that this call's mask does not call padding"
            )
        return ids if mask is None else paddle.where(real, ids, paddle.full_like(ids, -1))


class Block:
    """One `with` block, as one router sees it.

    Attributes:
        name: The router's, in the model.
        forced: For each call, when replaying; None when recording.
        recorded: The ids of each call, when recording.
    """

    def __init__(self, name: str, forced: list[Forced] | None = None) -> None:
        self.name, self.forced = name, forced
        self.recorded: list[Tensor] = []
        self.num_calls = 0
        # A recomputed function that holds the whole block opens it again in its repeat.
        self.outer_depth, self.is_in_backward = len(recomputations()), in_backward()


class Turn(NamedTuple):
    """What the tape wants of one call: to force its ids, to record them, or neither."""

    forced: Forced | None = None
    record_in: list[Tensor] | None = None


class Tape:
    """Decides which calls are recorded or forced.

    A repeat under `recompute` must run the operators that its first pass ran, even if the block
    has ended since. So a call that the tape does not concern is routed as if there were no tape.
    """

    def __init__(self) -> None:
        self.block: Block | None = None
        self._first_pass = FirstPass[Turn]()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tape:
        return Tape()  # No block would ever release a copy of the model.

    def concerns_call(self) -> bool:
        """Say whether the call that is about to be made must `take_turn`."""
        if self.block is None and self._first_pass.num_pending == 0:
            return False
        if not (paddle.in_dynamic_mode() and self._is_repeat()):
            return self.block is not None
        is_replaying = self.block is not None and self.block.forced is not None
        return is_replaying or self._first_pass.has(self._within())

    def note_hooked_call(self) -> None:
        """Concern a repeat of the next call, whose hooks may have been removed by then."""
        if not is_traced():
            self._first_pass.keep(Turn(), self._within())

    def take_turn(
        self, x: Tensor, top_k: int, mask: Tensor | None
    ) -> tuple[Tensor | None, list[Tensor] | None]:
        """Move on by one call. Return the ids that it must take, or the list to record its in."""
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "record_routing and replay_routing work in dygraph mode only: within them, call "
                "the model without a full_graph trace"
            )
        require_tensors(x=x, **{} if mask is None else {"mask": mask})
        forced, record_in = self._next()
        return None if forced is None else forced.for_call(x, top_k, mask), record_in

    def _next(self) -> Turn:
        within = self._within()
        if self.block is None or self._is_repeat():
            if (turn := self._first_pass.recall(within)) is None:
                raise RuntimeError(
                    "a backward pass within replay_routing is repeating a call that was not "
                    "replayed: run that pass outside the block, and recompute only with fleet's "
                    "functions or a PyLayer"
                )
            return turn
        block, turn = self.block, Turn()
        if block.forced is not None:
            if block.num_calls == len(block.forced):
                raise ValueError(
                    f"choices[{block.name!r}] holds {block.num_calls} call(s), and the router is "
                    "called once more"
                )
            turn = Turn(block.forced[block.num_calls])
        block.num_calls += 1
        self._first_pass.keep(turn, within)
        return Turn(record_in=block.recorded) if block.forced is None else turn

    def _is_repeat(self) -> bool:
        return in_backward() and not (self.block is not None and self.block.is_in_backward)

    def _within(self) -> list[Recomputation]:
        within = recomputations()
        return within if self.block is None else within[: len(within) - self.block.outer_depth]
