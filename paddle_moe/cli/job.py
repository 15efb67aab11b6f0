"""Running a command on all ranks of a job, with one report."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator

import paddle.distributed as dist

from ..ops.collectives import shake_hands
from ..ops.ranks import ALONE, Ranks, world_ranks


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Connect the ranks that the launcher started, if any. Only the first prints."""
    if dist.get_world_size() == 1:
        yield ALONE
        return
    if not dist.is_initialized():
        dist.init_parallel_env()
    ranks = world_ranks()
    with contextlib.redirect_stdout(io.StringIO() if ranks.rank else sys.stdout):
        yield ranks
    # The launcher ends all ranks once one fails, so none may leave before the report is out.
    sys.stdout.flush()
    shake_hands("the end of the report", ranks.id)
