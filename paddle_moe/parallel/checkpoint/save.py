"""Saving: each piece is written once, by one of the ranks that hold it."""

from __future__ import annotations

import math
import os
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from ..._paddle import arrays
from ..._paddle.tensors import dtype_name, has_values
from ...checks import require_flag
from ..optimizer import plan_followed_by
from ..replicas import handle_of
from .errors import CheckpointError
from .files import checksum_of, write_shard
from .folder import claimed, commit
from .job import Job
from .manifest import Manifest, Stored
from .pieces import Piece, flaw_in
from .placements import PLACEMENTS, placements_of
from .slices import join_slices, values_of, with_slices
from .slots import Slots
from .state import Held, model_state
from .values import encode


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Layer,
    optimizer: Any = None,
    *,
    scaler: paddle.amp.GradScaler | None = None,
    extra: Any = None,
    skip_frozen: bool = False,
) -> None:
    """Save a checkpoint, which replaces any in `folder` only once it is complete.

    Call it on every rank, between steps. Each writes part of what it holds, and gathers nothing
    but what `split_param` or stage 3 has cut. It waits for any other save into `folder`.

    Args:
        folder: One that all ranks see.
        model: Wrapped by fleet or not.
        optimizer: Its state and its learning-rate schedule's are saved too.
        scaler: Likewise.
        extra: Anything that JSON can hold, such as the step; also tuples, keys that are not
            strings, and the states of random generators. Tensors and arrays come back as lists.
            Rank 0's is saved.
        skip_frozen: Leave out the parameters that do not train. After `add_lora`, that saves the
            adapters alone.

    Raises:
        CheckpointError: On every rank, if any failed.
    """
    job = Job("save", folder, model, optimizer, scaler)
    of_model = job.together(lambda: model_state(model, job.topology))
    of_peers = _under_other_ranks_keys(of_model, job)
    kept = job.together(lambda: with_slices(of_model))

    def collect() -> tuple[dict[str, Held], dict[str, Any]]:
        _require_values(kept)
        slots = Slots(job.progress.optimizers, of_peers | of_model).by_key()
        return slots, job.progress.state() | {"extra": encode("extra", extra)}

    slots, state = job.together(collect)
    if placements := placements_of(model, of_model, job):
        state[PLACEMENTS] = placements
    if require_flag("skip_frozen", skip_frozen):
        kept = {key: held for key, held in kept.items() if not of_model[key].is_frozen}
    held = job.together(lambda: join_slices(kept | slots, job.topology.sharded().sharding))
    offers = job.together(lambda: {key: _offers(one) for key, one in held.items()})
    names, all_offers = zip(*job.gather((uuid.uuid4().hex, offers)), strict=True)
    writers, rank = _share_out(all_offers), job.topology.world.rank
    shards = [f"shards-{names[0]}/rank-{each}.safetensors" for each in range(len(names))]

    def write() -> tuple[int, list[tuple[str, Stored]]]:
        parts: dict[tuple[str, Piece], arrays.Array] = {}
        for key, one in held.items():
            if own := [(piece, at) for piece, at in one.pieces() if writers[key, piece] == rank]:
                values = values_of(one)
                parts |= {(key, piece): np.asarray(values[at], order="C") for piece, at in own}
        return write_shard(job.folder, shards[rank], parts)

    with ExitStack() as stack:
        job.on_first_rank(lambda: stack.enter_context(claimed(job.folder)))
        sizes, entries = zip(*job.gather(job.together(write)), strict=True)
        tensors = defaultdict(list)
        for key, stored in (item for of_shard in entries for item in of_shard):
            tensors[key].append(stored)
        manifest = Manifest(dict(zip(shards, sizes, strict=True)), tensors, state)
        job.on_first_rank(lambda: commit(job.folder, manifest))
        job.on_first_rank(stack.close)


class _Offer(NamedTuple):
    piece: Piece
    dtype: str
    checksum: int | None  # Only where copies may differ.


def _offers(held: Held) -> list[_Offer]:
    checksum = checksum_of(arrays.read(held.tensor)) if held.may_differ else None
    return [_Offer(piece, dtype_name(held.tensor), checksum) for piece, _ in held.pieces()]


def _under_other_ranks_keys(of_model: dict[str, Held], job: Job) -> dict[str, Held]:
    """Return this rank's tensors again, by the keys that they have in the experts that share them.

    Under sharding one rank keeps such a tensor's slots, and whichever loads them seeks its own key.
    """
    plan = next(map(plan_followed_by, job.progress.optimizers), None)
    planned = {} if plan is None else plan.tensors
    numbers = {
        key: known.index
        for key, held in of_model.items()
        if (known := planned.get(handle_of(held.tensor))) and known.is_expert
    }
    own = {number: of_model[key] for key, number in numbers.items()}
    return {key: own[n] for peer in job.gather(numbers) for key, n in peer.items() if n in own}


def _require_values(of_model: dict[str, Held]) -> None:
    for key, held in of_model.items():
        if isinstance(held.tensor, Tensor) and held.size > 0 and not has_values(held.tensor):
            raise CheckpointError(f"{key} was made under LazyGuard, and has no values yet")


def _share_out(all_offers: tuple[dict[str, list[_Offer]], ...]) -> dict[tuple[str, Piece], int]:
    """Give each piece to the least burdened of the ranks that hold it. All come to one result."""
    holders: dict[str, dict[_Offer, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, offers in enumerate(all_offers):
        for key, offer in ((key, offer) for key, own in offers.items() for offer in own):
            holders[key][offer].append(rank)
    burdens: Counter[int] = Counter()
    writers = {}
    for key, of_key in holders.items():
        _require_one_tensor(key, list(of_key))
        for offer, ranks in of_key.items():
            writer = writers[key, offer.piece] = min(ranks, key=burdens.__getitem__)
            burdens[writer] += math.prod(offer.piece.own_shape())
    return writers


def _require_one_tensor(key: str, offers: list[_Offer]) -> None:
    pieces, dtypes = {offer.piece for offer in offers}, {offer.dtype for offer in offers}
    if flaw := flaw_in(pieces):
        raise CheckpointError(f"the ranks' parts of {key} do not make one tensor: {flaw}")
    if len(dtypes) > 1:
        raise CheckpointError(f"{key} has the types {sorted(dtypes)} on different ranks")
    if len(pieces) < len(offers):
        raise CheckpointError(f"{key} differs between ranks, in a way that is not known")
