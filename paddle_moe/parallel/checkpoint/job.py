"""One save or load, which all ranks go through together."""

from __future__ import annotations

import json
import math
import os
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import nn

from ..._paddle import arrays
from ..._paddle.modes import eagerly
from ..._paddle.optimizers import schedule_of, unwrapped
from ..._paddle.tensors import dtype_name
from ...checks import require_layer
from ..topology import Topology
from .files import CheckpointError, Piece, Reader, commit, write_shard
from .state import MASTER_WEIGHT, Held, model_key, model_state, optimizer_state, slot_key

Result = TypeVar("Result")


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    *,
    scaler: paddle.amp.GradScaler | None = None,
    extra: Any = None,
) -> None:
    """Save a checkpoint, which replaces any in `folder` only once it is complete.

    Call it on every rank, between steps. Each writes part of what it holds, and gathers nothing.

    Args:
        folder: One that all ranks see.
        model: Wrapped by fleet or not.
        optimizer: Its state and its learning-rate schedule's are saved too.
        scaler: Likewise.
        extra: Anything that JSON can hold, such as the step. Rank 0's is saved.

    Raises:
        CheckpointError: On every rank, if any failed.
    """
    job = _Job(folder, model, optimizer, scaler)
    held = job.together(job.held)
    state = job.together(lambda: job.small_state() | {"extra": _as_json("extra", extra)})
    reports = job.gather((uuid.uuid4().hex, {key: piece for key, (_, piece) in held.items()}))
    shards = [f"shards-{reports[0][0]}/rank-{rank}.safetensors" for rank in range(len(reports))]
    writers = _share_out([pieces for _, pieces in reports], shards)

    def write() -> int:
        shard = shards[job.topology.world.rank]
        own = {key: arrays.read(t) for key, (t, at) in held.items() if writers[key][at] == shard}
        return write_shard(job.folder / shard, own)

    sizes = dict(zip(shards, job.gather(job.together(write)), strict=True))
    leads = job.topology.world.rank == 0
    job.together(lambda: commit(job.folder, sizes, writers, state) if leads else None)


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    *,
    scaler: paddle.amp.GradScaler | None = None,
) -> Any:
    """Load a checkpoint that was saved under any layout, and return its `extra`.

    Call it on every rank, after `prepare`. Each reads only its own parts. Nothing is changed until
    all ranks have found the checkpoint whole and fitting, and no code is run from it.

    Raises:
        CheckpointError: On every rank, if any failed.
    """
    job = _Job(folder, model, optimizer, scaler)
    held = job.together(job.held)
    with ExitStack() as stack:
        reader = job.together(lambda: stack.enter_context(Reader(job.folder)))
        all_keys = set().union(*job.gather(set(held)))
        sources = job.together(lambda: job.match(reader, held, all_keys))

        def load() -> None:
            for key, source in sources.items():
                arrays.write(held[key].tensor, reader.read(source, held[key].piece))
            job.set_small_state(reader.manifest)

        job.together(load)
    return reader.manifest["extra"]


class _Job:
    """One save or load, on one rank."""

    def __init__(
        self, folder: str | os.PathLike[str], model: nn.Layer, optimizer: Any, scaler: Any
    ) -> None:
        require_layer("model", model)
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"folder must be a path, got {type(folder).__name__}")
        self.folder, self.model = Path(folder), model
        self.optimizer = None if optimizer is None else unwrapped(optimizer)
        self.schedule = None if self.optimizer is None else schedule_of(self.optimizer)
        self.scaler = scaler if scaler is not None and scaler.is_enable() else None
        with eagerly():
            self.topology = Topology.current()

    def gather(self, value: Result) -> list[Result]:
        with eagerly():
            return self.topology.gather(value)

    def together(self, action: Callable[[], Result]) -> Result:
        """Return the result of `action`, or raise on every rank if it failed on any."""
        try:
            result = action()
        except Exception as error:
            self.gather(str(error))
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"{self.folder}: {type(error).__name__}: {error}") from error
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise CheckpointError(f"on rank {rank}: {failure}")
        return result

    def held(self) -> dict[str, Held]:
        held = model_state(self.model, self.topology)
        return held if self.optimizer is None else held | optimizer_state(self.optimizer, held)

    def small_state(self) -> dict[str, Any]:
        state = {
            "optimizer": self.optimizer and type(self.optimizer).__name__,
            "schedule": self.schedule and self.schedule.state_dict(),
            "scaler": self.scaler and self.scaler.state_dict(),
        }
        return {name: _as_json(name, value) for name, value in state.items()}

    def set_small_state(self, manifest: dict[str, Any]) -> None:
        if self.schedule is not None:
            self.schedule.set_state_dict(manifest["schedule"])
        if self.scaler is not None and manifest["scaler"] is not None:
            self.scaler.load_state_dict(manifest["scaler"])

    def match(self, reader: Reader, held: dict[str, Held], all_keys: set[str]) -> dict[str, str]:
        """Return the saved tensor to load each of this rank's from."""
        saved, manifest = reader.tensors, reader.manifest
        if self.optimizer is not None and manifest["optimizer"] != type(self.optimizer).__name__:
            raise CheckpointError(
                f"optimizer is {type(self.optimizer).__name__}, but {self.folder} holds the state "
                f"of {manifest['optimizer'] or 'none'}"
            )
        if self.schedule is not None and manifest["schedule"] is None:
            raise CheckpointError(f"optimizer has a learning-rate schedule; {self.folder} has none")
        if spare := [key for key in saved if key.startswith("model/") and key not in all_keys]:
            raise CheckpointError(f"{self.folder} holds {spare[0]}, for which there is no place")

        sources = {}
        for key, (_, piece) in held.items():
            if key.startswith("model/") or key.endswith(f"/{MASTER_WEIGHT}"):
                # Either may stand in for the other, when the precision changes with the layout.
                weight = key if key.startswith("model/") else model_key(key)
                master = slot_key(weight, MASTER_WEIGHT)
                source = master if master in saved and _is_wide(held[key]) else weight
            elif key in saved:
                source = key
            else:
                continue  # The parameter was frozen then, so its state starts afresh.
            if source not in saved:
                raise CheckpointError(f"{self.folder} lacks {source}")
            if reader.shape(source) != piece.shape:
                raise CheckpointError(
                    f"{source} has shape {list(reader.shape(source))} in {self.folder}, but "
                    f"{list(piece.shape)} here"
                )
            sources[key] = source
        return sources


def _is_wide(held: Held) -> bool:
    return dtype_name(held.tensor) in ("float32", "float64")


def _share_out(holdings: list[dict[str, Piece]], shards: list[str]) -> dict[str, dict[Piece, str]]:
    """Give each piece to the least burdened of the ranks that hold it."""
    holders: dict[tuple[str, Piece], list[str]] = defaultdict(list)
    for shard, pieces in zip(shards, holdings, strict=True):
        for key_and_piece in pieces.items():
            holders[key_and_piece].append(shard)
    burdens: Counter[str] = Counter()
    writers: dict[str, dict[Piece, str]] = defaultdict(dict)
    for (key, piece), candidates in holders.items():
        writer = writers[key][piece] = min(candidates, key=burdens.__getitem__)
        burdens[writer] += math.prod(piece.shape)
    return writers


def _as_json(name: str, value: Any) -> Any:
    def plain(unknown: Any) -> Any:
        if isinstance(unknown, np.ndarray | np.generic | paddle.Tensor):
            return unknown.tolist()
        raise CheckpointError(f"{name} must fit JSON, but holds a {type(unknown).__name__}")

    return json.loads(json.dumps(value, default=plain))
