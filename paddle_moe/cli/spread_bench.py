"""The part of `bench` for several ranks: the link's speed, and what the exchange costs a step."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from .. import MoE, ops
from ..dispatch.all_to_all import AllToAllDispatcher
from ..dispatch.dispatcher import Batch
from ..ops.collectives import gather_objects
from ..ops.library import native
from ..ops.link import recorded
from ..ops.ranks import Ranks
from .timing import Call, seconds

_ROUNDS = 9
_ROW_BYTES = 2**12
_LINK_BYTES = {"cpu": 2**24, "gpu": 2**28}  # Enough to outlast a transfer's start.


def report(moe: MoE, x: Tensor, step: Call, ranks: Ranks) -> None:
    """Time the step beside its two parts. What it takes less than their sum is hidden."""
    compute, exchange = _parts_of_a_step(moe, x)
    whole, computing, exchanging = seconds([step, compute, exchange], ranks, _ROUNDS)
    hidden = (computing + exchanging - whole) / exchanging
    sent = max(gather_objects(_bytes_sent_by(step), ranks))
    print(f"{'compute alone':14}{np.median(computing) * 1e3:10.3f} ms")
    print(f"{'exchange alone':14}{np.median(exchanging) * 1e3:10.3f} ms{sent / 1e6:10.3g} MB sent")
    print(f"{'link':14}{_link_speed(ranks) / 1e9:10.3g} GB/s from each rank")
    print(
        f"{'hidden':14}{np.median(hidden) * 100:10.0f} % of the exchange; "
        f"{hidden.min() * 100:.0f} to {hidden.max() * 100:.0f} % over {_ROUNDS} rounds"
    )
    if np.ptp(hidden) > 1:
        print("That share is lost in noise: the times vary by more than the exchange takes.")


def _parts_of_a_step(moe: MoE, x: Tensor) -> tuple[Call, Call]:
    """Return all that a step does but the exchange, and the exchange, on the step's own tokens."""
    dispatcher = AllToAllDispatcher(moe.experts.placement, moe.experts.d_hidden)
    routing = moe.router(x)
    at_home = _as_leaves(Batch(x, routing.ids, routing.scores))
    arrived = _as_leaves(dispatcher.finish(dispatcher.start(at_home)))

    def compute() -> None:
        outputs = [moe.router(x).scores, moe.experts.compute(arrived)]
        _backward(outputs, [x, arrived.x, arrived.scores, *moe.parameters()])

    def exchange() -> None:
        here = dispatcher.finish(dispatcher.start(at_home))
        _backward([dispatcher.combine(here.x, here)], [at_home.x, at_home.scores])

    return compute, exchange


def _as_leaves(batch: Batch) -> Batch:
    x, ids, scores, arrival, *_ = batch
    return Batch(recorded(x.detach()), ids, recorded(scores.detach()), arrival)


def _backward(outputs: list[Tensor], leaves: list[Tensor]) -> None:
    paddle.autograd.backward(outputs, [output.detach() for output in outputs])
    for leaf in leaves:
        leaf.clear_gradient(False)


def _bytes_sent_by(call: Call) -> int:
    before = native.bytes_sent()
    call()
    return native.bytes_sent() - before


def _link_speed(ranks: Ranks) -> float:
    """Return the bytes a second that each rank sends, while all send evenly to all others."""
    peers = ranks.size - 1
    num_rows = max(2, _LINK_BYTES[paddle.get_device().partition(":")[0]] // _ROW_BYTES // peers)

    def all_to_all(count: int) -> Call:
        rows = paddle.zeros([count * peers, _ROW_BYTES // 4], "float32")
        counts = paddle.to_tensor([count * (peer != ranks.rank) for peer in range(ranks.size)])
        return lambda: ops.global_scatter(rows, counts, counts, ranks.group)

    # The difference leaves out the handshakes, which both have.
    full, bare = seconds([all_to_all(num_rows), all_to_all(1)], ranks).min(axis=1)
    return (num_rows - 1) * peers * _ROW_BYTES / (full - bare) if full > bare else np.nan
