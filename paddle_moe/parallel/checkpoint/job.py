"""One save or load, which all ranks go through together."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from paddle import nn

from ..._paddle.modes import eagerly
from ...checks import require_layer
from ...ops.collectives import together
from ..topology import Topology
from .errors import CheckpointError
from .progress import Progress

Result = TypeVar("Result")


class Job:
    """One rank's part in it. Every method is a collective, and so is making it."""

    def __init__(
        self, action: str, folder: str | os.PathLike[str], model: nn.Layer, *trainers: Any
    ) -> None:
        """`trainers` are the optimizer and the scaler."""

        def checked() -> Progress:
            require_layer("model", model)
            if not isinstance(folder, str | os.PathLike):
                raise TypeError(f"folder must be a path, got {type(folder).__name__}")
            return Progress(*trainers)

        with eagerly():
            self.topology = Topology.current()
        self._label = folder
        self.progress = self.together(checked, passes=TypeError)
        self.folder = Path(folder)
        kinds = " and ".join(filter(None, self.progress.kinds().values())) or "no optimizer"
        self.require_alike("calls", f"a {action} with {kinds}")

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value."""
        with eagerly():
            return self.topology.gather(value)

    def together(
        self, action: Callable[[], Result], passes: type[Exception] = CheckpointError
    ) -> Result:
        """Return the result of `action`, or raise on every rank if it failed on any.

        The error is a CheckpointError, unless it is this rank's own and of the kind `passes`.
        """

        def explained() -> Result:
            try:
                return action()
            except (CheckpointError, passes):
                raise
            except Exception as error:
                raise CheckpointError(f"{self._label}: {type(error).__name__}: {error}") from error

        return together(explained, self.topology.world, CheckpointError)

    def on_first_rank(self, action: Callable[[], object]) -> None:
        """As `together`, while the other ranks wait."""
        self.together(action if self.topology.world.rank == 0 else lambda: None)

    def require_alike(self, what: str, value: str) -> None:
        """Raise unless all ranks bring the same value."""
        for rank, other in enumerate(values := self.gather(value)):
            if other != values[0]:
                raise CheckpointError(
                    f"the ranks' {what} differ: {values[0]} on rank 0, but {other} on rank {rank}"
                )
