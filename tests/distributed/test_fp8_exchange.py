"""FP8 experts that are spread over ranks, whose tokens travel in FP8."""

import paddle.distributed as dist
import pytest
from support import assert_close
from support.fp8 import expected_in_fp8, fp8_backends
from support.ranks import on_ranks
from support.spread import spread_case

from paddle_moe import parallel
from paddle_moe.ops.library import native

TOKENS = [70, 0, 37]


def check_step(own, whole, rows, experts):
    (expected, tolerance), results = expected_in_fp8(whole, travels=True), own.step()
    dist.all_reduce(router_grad := results.pop("router").astype("float32"))
    assert_close(router_grad, expected["router"], max(tolerance, 1e-6), "router")
    if rows.start == rows.stop:
        del results["x"]  # Paddle keeps no gradient without elements.
    for name, actual in results.items():
        wanted = expected[name][rows if name in ("x", "y") else experts]
        assert_close(actual, wanted, tolerance, name)


def with_either_exchange(backend, group):
    case = spread_case(backend, TOKENS, group, (256, 128, 25, 3), bias=True, precision="fp8")
    check_step(*case)
    case[0].moe.eval()
    check_step(*case)
    parallel.limit_tokens(case[0].moe, 80)
    check_step(*case)


def fewer_bytes_travel(backend, group):
    sent = {}
    for precision in (None, "fp8"):
        own, *_ = spread_case(backend, [50] * 3, group, (1024, 128, 3, 3), precision=precision)
        before = native.bytes_sent()
        own.step()
        sent[precision] = native.bytes_sent() - before
    # On two of the four trips, each of 100 rows is its values and 128 bytes for the scales.
    assert sent[None] - sent["fp8"] == 2 * 100 * (1024 * own.x.element_size() - 1024 - 128)


def ranks_must_agree(backend, group):
    precision = "fp8" if group.rank else None
    own, *_ = spread_case(backend, [2] * 3, group, (128, 128, 3, 1), precision=precision)
    with pytest.raises(ValueError, match="precision == 'fp8' is 0 on rank 0 of the group, but 1"):
        own.step()


def in_every_way(backend):
    group = dist.init_parallel_env()
    for check in (with_either_exchange, fewer_bytes_travel, ranks_must_agree):
        check(backend, group)


def test_on_three_ranks(device):
    on_ranks(3, in_every_way, fp8_backends(device)[0], device=device)
