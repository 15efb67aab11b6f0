"""FP8 experts that are spread over ranks, whose tokens travel in FP8."""

from unittest import mock

import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, to_float64
from support.fp8 import expected_in_fp8, fp8_backends
from support.ranks import on_ranks
from support.spread import spread_case
from support.training import pretend_busy

from paddle_moe import MoE, keep_fp8_weights, parallel
from paddle_moe.ops import fp8
from paddle_moe.ops.library import native

TOKENS = [70, 0, 37]


def check_step(own, whole, rows, experts, fp8_gradients=False):
    expected, tolerance = expected_in_fp8(whole, travels=True, fp8_gradients=fp8_gradients)
    results = own.step()
    dist.all_reduce(router_grad := results.pop("router").astype("float32"))
    assert_close(router_grad, expected["router"], max(tolerance, 1e-6), "router")
    if rows.start == rows.stop:
        del results["x"]  # Paddle keeps no gradient without elements.
    for name, actual in results.items():
        wanted = expected[name][rows if name in ("x", "y") else experts]
        assert_close(actual, wanted, tolerance, name)


def with_either_exchange(backend, group):
    case = spread_case(backend, TOKENS, group, (256, 128, 25, 3), bias=True, precision="fp8")
    for prepare in (MoE.train, MoE.eval, lambda moe: parallel.limit_tokens(moe, 80)):
        prepare(case[0].moe)
        check_step(*case)
        with mock.patch.object(fp8, "GRADIENT_WIDTH", 0):
            check_step(*case, fp8_gradients=True)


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


def kept_weights_follow(backend, group, folder):
    own, whole, rows, _ = spread_case(backend, [9] * 3, group, (128, 128, 6, 2), precision="fp8")
    model = parallel.add_spares(own.moe, 1)
    optimizer = parallel.prepare(model, paddle.optimizer.SGD(0.1, parameters=model.parameters()))

    def output():
        return to_float64(model(own.x))

    def rebalance():
        pretend_busy(model, 3)
        parallel.rebalance(model, optimizer)
        assert len(model.experts.placement.copies[3]) > 1
        expected, tolerance = expected_in_fp8(whole, travels=True)
        assert_close(output(), expected["y"][rows], tolerance)
        parallel.save_checkpoint(folder, model)

    def train():
        own.backward(model(own.x))
        optimizer.step()

    def broadcast():
        dist.broadcast(model.experts.down_weight, 0)

    for change in (rebalance, train, broadcast, lambda: parallel.load_checkpoint(folder, model)):
        with keep_fp8_weights(model):
            before = output()
            change()
            kept = output()
        assert_array_equal(kept, output())
        assert change is rebalance or (kept != before).any()


def in_every_way(backend, folder):
    group = dist.init_parallel_env()
    for check in (with_either_exchange, fewer_bytes_travel, ranks_must_agree):
        check(backend, group)
    if backend.device == "cpu":
        kept_weights_follow(backend, group, folder)


def test_on_three_ranks(device, tmp_path):
    on_ranks(3, in_every_way, fp8_backends(device)[0], tmp_path / "saved", device=device)


def under_stage(level):
    """Return the output after two steps, and whether the layer holds copies of its weights."""
    paddle.seed(0)
    moe, x = MoE(128, 128, 2, 2, precision="fp8"), paddle.randn([5, 128])
    optimizer = paddle.optimizer.SGD(1.0, parameters=moe.parameters())
    model, optimizer, _ = parallel.group_sharded_parallel(moe, optimizer, level, segment_size=0)
    for _ in range(2):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return model(x).numpy(), moe.experts.fp8_copies._made is not None


def under_both_stages():
    dist.init_parallel_env()
    return under_stage("os_g"), under_stage("p_g_os")


def test_sliced_weights_leave_no_whole_copies():
    for (whole, holds), (sliced, sliced_holds) in on_ranks(2, under_both_stages, shim=True):
        assert_array_equal(sliced, whole)
        assert (holds, sliced_holds) == (True, False)
