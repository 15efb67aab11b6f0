"""A job on GPUs may keep some tensors in host memory, which NCCL cannot reach."""

import contextlib
from unittest import mock

import paddle
import paddle.distributed as dist
from support.ranks import on_ranks

from paddle_moe import MoE, parallel
from paddle_moe.ops import ranks
from paddle_moe.parallel.buckets import Route, sum_in_buckets


def on_host(value):
    return paddle.to_tensor([float(value)], place=paddle.CPUPlace())


@contextlib.contextmanager
def gloo_as_nccl():
    """A clone stands for a copy on the card, and no collective may get a tensor that was cloned."""
    cloned = []

    def clone(tensor):
        cloned.append(tensor)
        return tensor.clone()

    def refusing(collective):
        def call(tensor, *args, **kwargs):
            assert cloned
            assert all(tensor is not each for each in cloned)
            return collective(tensor, *args, **kwargs)

        return call

    with (
        mock.patch.object(ranks, "_is_nccl", return_value=True),
        mock.patch.object(paddle.Tensor, "cuda", clone),
        mock.patch.object(dist, "broadcast", refusing(dist.broadcast)),
        mock.patch.object(dist, "all_reduce", refusing(dist.all_reduce)),
    ):
        yield


def start_alike_and_sum():
    group = dist.init_parallel_env()
    model = MoE(8, 4, 2, 1, ep_group=group)
    model.register_buffer("number", on_host(5 + group.rank))
    ranks.connect(group.id)
    route = Route(ranks.world_ranks())
    alone, first, second = on_host(1 + group.rank), on_host(10), paddle.to_tensor([20.0])
    with gloo_as_nccl() if paddle.get_device() == "cpu" else contextlib.nullcontext():
        parallel.prepare(model, paddle.optimizer.SGD(1.0, model.parameters()))
        sum_in_buckets([(alone, route)])
        sum_in_buckets([(first, route), (second, route)])  # `concat` takes the first one's device.
    return [(t.item(), t.place.is_gpu_place()) for t in (model.number, alone, first, second)]


def test_they_get_the_result_and_stay_where_they_are(device):
    expected = [(5, False), (3, False), (20, False), (40, device == "gpu")]
    assert on_ranks(2, start_alike_and_sum, device=device) == [expected] * 2
