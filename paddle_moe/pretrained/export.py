"""Writing an open model's files again, with some of its blocks replaced.

Keys, shapes and types stay as they are. So the ranks copy the shards, and each then overwrites its
own experts in place: no weights pass between ranks, and none holds more than a matrix at a time.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import paddle
from paddle import nn
from tqdm.auto import tqdm

from ..checks import require_flag
from ..ops.collectives import gather_objects, together
from ..ops.ranks import Ranks, world_ranks
from .copying import ExpandedCopy, ModelCopy
from .draft import Draft
from .files import ModelFiles
from .formats import Weight
from .replacement import Replacement
from .shards import flush
from .weight_map import Piece

Result = TypeVar("Result")


def export_pretrained(
    blocks: Mapping[int, nn.Layer],
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    dequantize: bool = False,
    progress: bool = True,
) -> None:
    """Write an open model with some MoE blocks replaced: the inverse of `MoE.from_pretrained`.

    The files have the source's keys, layouts and types. They load only once they are complete, and
    the source is only read. In a job of several ranks, all must call this, each with the blocks
    that it holds. If it fails on one, it raises on all.

    Args:
        blocks: An `MoE` for each index of a transformer layer that is to change.
        source: The model's folder, or its name on the hub.
        folder: A new or empty one, which all ranks see.
        dequantize: Whether a quantised source is written in bfloat16, whole, with its configuration
            corrected. Otherwise the blocks are quantised again, which rounds small updates away.
        progress: Whether rank 0 shows the progress of its share.
    """
    if not paddle.in_dynamic_mode():
        raise RuntimeError("export_pretrained needs dygraph mode")
    ranks = world_ranks()
    plan = functools.partial(_Export, ranks, blocks, source, folder, dequantize, progress)
    together(plan, ranks, RuntimeError).run()


class _Holding(NamedTuple):
    """What a rank was given."""

    model: object  # Equal on all ranks if they export the same.
    experts: dict[int, Sequence[int]]  # Of each layer.
    num_experts: dict[int, int]


class _Write(NamedTuple):
    """A piece that this rank writes, and the copy's weight that it goes into."""

    replacement: Replacement
    piece: Piece
    weight: Weight


class _Export:
    """One export, on one rank."""

    def __init__(
        self,
        ranks: Ranks,
        blocks: Mapping[int, nn.Layer],
        source: str | os.PathLike[str],
        folder: str | os.PathLike[str],
        dequantize: bool,
        progress: bool,
    ) -> None:
        if not isinstance(blocks, Mapping):
            raise TypeError(f"blocks must be a dict of layer to MoE, got {type(blocks).__name__}")
        self._ranks, self._leads = ranks, ranks.rank == 0
        self._is_quiet = not (require_flag("progress", progress) and self._leads)
        files = ModelFiles("source", source)
        self._draft = Draft(folder, files)
        self._replacements = {layer: Replacement(files, layer, m) for layer, m in blocks.items()}
        kind = ExpandedCopy if require_flag("dequantize", dequantize) else ModelCopy
        self._copy = kind(files, self._draft)
        self._holding = _Holding(
            (files.config.whole, self._copy.names, dequantize),
            {layer: each.experts for layer, each in self._replacements.items()},
            {layer: each.num_experts for layer, each in self._replacements.items()},
        )

    def run(self) -> None:
        ranks, draft = self._ranks, self._draft
        holdings = gather_objects(self._holding, ranks)
        _require_whole(holdings)
        try:
            mark = gather_objects(self._on_leader(draft.open), ranks)[0]
            self._together(lambda: draft.require_seen(str(mark)))
            self._together(self._copy_own_shards)
            self._overwrite_in_turns(self._together(lambda: self._own_writes(holdings)))
            self._on_leader(self._copy.write_config)
            self._on_leader(draft.commit)
        finally:
            draft.discard()

    def _together(self, action: Callable[[], Result]) -> Result:
        return together(action, self._ranks, RuntimeError)

    def _on_leader(self, action: Callable[[], Result]) -> Result | None:
        return self._together(action if self._leads else lambda: None)

    def _copy_own_shards(self) -> None:
        if self._leads:
            self._copy.write_companions()
        names = self._copy.names[self._ranks.rank :: self._ranks.size]
        size = sum(map(self._copy.source_size, names))
        with tqdm(None, "Copying", size, unit="B", unit_scale=True, disable=self._is_quiet) as bar:
            for name in names:
                self._copy.write_shard(name, bar.update)

    def _own_writes(self, holdings: list[_Holding]) -> dict[str, list[_Write]]:
        """Return them by shard. Of several ranks that hold a piece, the first writes it."""
        writes: dict[str, list[_Write]] = {}
        for layer, replacement in self._replacements.items():
            earlier = [h.experts[layer] for h in holdings[: self._ranks.rank] if layer in h.experts]
            experts = set(replacement.experts).difference(*earlier)
            for piece in replacement.pieces(experts, with_the_rest=not earlier):
                weight = self._copy.weight_for(replacement.weight(piece))
                for shard in {self._copy.shards.shard_of[key] for key in weight.keys}:
                    writes.setdefault(shard, []).append(_Write(replacement, piece, weight))
        return writes

    def _overwrite_in_turns(self, writes: dict[str, list[_Write]]) -> None:
        """A file has one writer at a time, as network file systems need."""
        wanted = gather_objects(sorted(writes), self._ranks)
        turns: list[list[str]] = [[] for _ in wanted]
        for shard in wanted[self._ranks.rank]:
            turns[sum(shard in shards for shards in wanted[: self._ranks.rank])].append(shard)
        num_turns = max(Counter(itertools.chain(*wanted)).values(), default=0)
        count = sum(map(len, writes.values()))
        with tqdm(None, "Writing blocks", count, unit="matrix", disable=self._is_quiet) as bar:
            for shards in turns[:num_turns]:
                own = {shard: writes[shard] for shard in shards}
                self._together(functools.partial(self._overwrite, own, bar.update))

    def _overwrite(self, writes: dict[str, list[_Write]], advance: Callable[[], object]) -> None:
        shards = self._copy.shards
        for shard, of_shard in writes.items():
            for replacement, piece, weight in of_shard:
                for key, values in weight.encode(piece.row, replacement.values(piece)).items():
                    if shards.shard_of[key] == shard:  # Scales may lie in another.
                        shards.overwrite(key, piece.row, values)
                advance()
            flush(self._draft.path / shard)


def _require_whole(holdings: list[_Holding]) -> None:
    """Raise ValueError unless the ranks export the same model, and hold all of each block."""
    for rank, holding in enumerate(holdings):
        if holding.model != holdings[0].model:
            raise ValueError(f"source or dequantize differs between rank 0 and rank {rank}")
    num_experts = {layer: n for holding in holdings for layer, n in holding.num_experts.items()}
    if not num_experts:
        raise ValueError("blocks is empty, so the export would only copy the source")
    for layer, count in num_experts.items():
        held = (holding.experts.get(layer, ()) for holding in holdings)
        if missing := set(range(count)).difference(*held):
            raise ValueError(
                f"no rank gave expert {min(missing)} of layer {layer}: each that holds part of a "
                "block must have it in blocks"
            )
