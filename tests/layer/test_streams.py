"""Every operator keeps to the current stream, and takes a DataLoader's pinned tensors."""

import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import to_tensor
from support.ranks import on_ranks

from paddle_moe import ExpertList, Experts, MoE, RouterOptions, ops

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS, WIDTH, EXPERTS = 300, 64, 4


def with_gradient(function):
    def run(x, *others):
        x.stop_gradient = False
        y = function(x, *others)
        return y, *paddle.grad(y, x, y.detach())

    return run


def calls(group=None):
    """Each operator, with its inputs."""
    rng = np.random.default_rng(dist.get_rank())
    x = rng.standard_normal((TOKENS, WIDTH), "float32")
    ids, scores = rng.integers(0, EXPERTS, (TOKENS, 2)), rng.random((TOKENS, 2), "float32")
    counts, even = np.bincount(ids.flat), np.full(EXPERTS, TOKENS // EXPERTS)
    fused = MoE(WIDTH, 32, EXPERTS, 2, ep_group=group, router=RouterOptions(balance_loss=1.0))
    paddle.set_default_dtype("bfloat16")
    narrow = MoE(WIDTH, 64, EXPERTS, 2, ep_group=group)
    paddle.set_default_dtype("float32")
    own = ExpertList(lambda _: paddle.nn.Identity(), EXPERTS, ep_group=group)

    def there_and_back(x, counts):
        return ops.global_gather(ops.global_scatter(x, counts, counts), counts, counts)

    def pruned(ids, counts):
        return ops.prune_gate_by_capacity(ids, counts, EXPERTS, 1)

    return {
        "number_count": (lambda ids: ops.number_count(ids, EXPERTS), ids),
        "assign_pos": (ops.assign_pos, ids, np.cumsum(counts)),
        "limit_by_capacity": (lambda *pair: ops.limit_by_capacity(*pair, 1), counts, even),
        "prune_gate_by_capacity": (pruned, ids, even),
        "random_routing": (ops.random_routing, ids, scores, rng.random(TOKENS, "float32")),
        "global_scatter, global_gather": (with_gradient(there_and_back), x, even),
        "router": (with_gradient(lambda x: fused.router(x).scores), x),
        "experts": (with_gradient(fused.experts), x, ids, scores),
        "own experts": (with_gradient(own), x, ids, scores),
        "layer": (with_gradient(lambda x, mask: fused(x, mask=mask)), x, ids[:, 0] > 0),
        "16-bit layer": (with_gradient(narrow), to_tensor(x, "bfloat16").numpy()),
    }


def arrays(results):
    return [tensor.numpy() for tensor in paddle.utils.flatten(results)]


@functools.cache
def side_stream_and_long_work():
    """Not `matmul`, which in Paddle 2.6 does not follow `stream_guard`."""
    experts, rows = Experts(4096, 4096, 1), 16384
    x, scores = (paddle.to_tensor(np.ones((rows, n), "float32")) for n in (4096, 1))
    ids = paddle.to_tensor(np.zeros((rows, 1), "int64"))
    return paddle.device.Stream(), paddle.no_grad()(lambda: experts(x, ids, scores))


def behind_a_long_kernel(function, values):
    """The inputs hold other values until the side stream has done its products."""
    ready = [paddle.to_tensor(array) for array in values]
    late = [paddle.to_tensor(np.zeros_like(array)) for array in values]
    side, long_work = side_stream_and_long_work()
    paddle.device.synchronize()
    with paddle.device.stream_guard(side):
        for _ in range(4):
            long_work()
        for tensor, source in zip(late, ready, strict=True):
            tensor.copy_(source, False)
        assert not side.query()
        results = function(*late)
    paddle.device.synchronize()
    return results


def from_pinned_memory(function, values):
    return function(*(paddle.to_tensor(a, place=paddle.CUDAPinnedPlace()) for a in values))


def check(way):
    group = dist.init_parallel_env() if dist.get_world_size() > 1 else None
    for name, (function, *values) in calls(group).items():
        expected = arrays(function(*map(paddle.to_tensor, values)))
        for actual, wanted in zip(arrays(way(function, values)), expected, strict=True):
            assert_array_equal(actual, wanted, name)


@pytest.mark.parametrize("way", [behind_a_long_kernel, from_pinned_memory])
@pytest.mark.parametrize("size", [1, 2])
def test_results_do_not_change(way, size):
    check(way) if size == 1 else on_ranks(size, check, way, device="gpu")


class Rows(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.sin(index * np.arange(WIDTH, dtype="float32")), np.array(index % 3)


def test_a_batch_straight_from_a_data_loader():
    moe = MoE(WIDTH, 32, EXPERTS, 2)
    ((x, mask),) = paddle.io.DataLoader(Rows(), batch_size=8)
    (y := moe(x, mask=mask)).sum().backward()
    assert y.place.is_gpu_place()
    assert_array_equal(y.numpy(), moe(x.cuda(), mask=mask.cuda()).numpy())
