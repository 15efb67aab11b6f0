"""Loading: every rank reads and checks all its parts, and only then does any change a tensor."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from ..._paddle import arrays
from ...checks import require_flag
from ...experts.fp8 import fp8_copies_in
from .errors import CheckpointError
from .files import Reader
from .job import Job
from .placements import PLACEMENTS, restore_placements
from .slices import with_slices
from .slots import Slots
from .staging import stage
from .state import MODEL, model_state
from .values import decode


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    *,
    scaler: paddle.amp.GradScaler | None = None,
    skip_frozen: bool = False,
) -> Any:
    """Load a checkpoint that was saved under any layout, and return its `extra`.

    Call it on every rank, after `prepare`. Each reads only its own parts. Nothing is changed until
    all ranks have found the checkpoint whole and fitting, and no code is run from it.

    With `skip_frozen`, a parameter that does not train keeps its values if the checkpoint lacks it.

    Raises:
        CheckpointError: On every rank, if any failed.
    """
    job = Job("load", folder, model, optimizer, scaler)
    of_model = whole_model = job.together(lambda: model_state(model, job.topology))
    with ExitStack() as stack:
        reader = job.together(lambda: stack.enter_context(Reader(job.folder)))
        saved = reader.manifest
        # They differ if the folders do, or if a save came between two ranks' reads.
        job.require_alike("checkpoints", str(Path(min(saved.shards, default="")).parent))
        places = set().union(*job.gather(set(of_model)))
        if spare := [key for key in saved.tensors if key.startswith(MODEL) and key not in places]:
            raise CheckpointError(f"{job.folder} holds {spare[0]}, for which there is no place")

        progress = job.together(lambda: job.progress.fitted(saved.state, job.folder))
        extra = saved.state["extra"]
        if saved.version > 1:
            extra = job.together(lambda: decode(extra))
        slots = job.together(lambda: Slots(job.progress.optimizers, of_model, saved.tensors))
        if require_flag("skip_frozen", skip_frozen):
            of_model = {k: h for k, h in of_model.items() if k in saved.tensors or not h.is_frozen}
        staged = job.together(lambda: stage(reader, with_slices(of_model), slots))
        job.together(lambda: stack.enter_context(job.progress.set_on_trial(progress)))

    def write() -> None:
        slots.adopt()
        while staged:
            _, tensor, values = staged.pop()
            arrays.write(tensor, values)
        for copies in fp8_copies_in(model):
            copies.forget()

    job.together(write)
    restore_placements(saved.state.get(PLACEMENTS, {}), model, whole_model, job)
    return extra
