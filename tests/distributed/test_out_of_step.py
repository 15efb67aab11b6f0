"""Ranks that differ get the right result or all raise. None pairs wrong exchanges, or waits."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks

from paddle_moe import MoE, RouterOptions, fmoe, parallel
from paddle_moe.ops import global_gather, global_scatter

SIZES = {"d_model": 8, "d_hidden": 6, "num_experts": 4, "top_k": 2}


def rows(seed, width=8, dtype="float32"):
    return to_tensor(np.random.default_rng(seed).normal(size=(5, width)), dtype, True)


def two_layers(group):
    paddle.seed(0)
    return [MoE(**SIZES, ep_group=group) for _ in range(2)]


def with_other_sizes(group):
    for name, value, named in [
        ("d_model", 16, "the width of a row is 8 on rank 0 of the group, but 16 on rank 1"),
        ("d_hidden", 7, "d_hidden is 6 .* but 7"),
        ("num_experts", 6, "num_experts is 4 .* but 6"),
        ("top_k", 1, "top_k is 2 .* but 1"),
    ]:
        sizes = SIZES | {name: value} if group.rank else SIZES
        with pytest.raises(ValueError, match=named):
            MoE(**sizes, ep_group=group)(rows(0, sizes["d_model"]))

    dtype = ["float32", "float64" if paddle.get_device() == "cpu" else "float16"][group.rank]
    experts = MoE(**SIZES, ep_group=group).experts
    with pytest.raises(ValueError, match=r"the type is float32 .* but float"):
        experts(rows(0, 8, dtype), paddle.zeros([5, 1], "int64"), paddle.ones([5, 1]))

    own = MoE(**SIZES, ep_group=group, experts=lambda _: nn.Linear(8, 3 + group.rank))
    with pytest.raises(ValueError, match=r"the experts' output .* is 3 .* but 4"):
        own(rows(0))


def in_other_steps(group):
    layers = two_layers(group)
    with pytest.raises(ValueError, match=r"rank 0 is in the forward pass of layer \d+, and its"):
        layers[group.rank](rows(0))

    limited = MoE(**SIZES, ep_group=group, router=RouterOptions(capacity_factor=1.0))
    with pytest.raises(ValueError, match="rank 1 in the count of each expert's slots"):
        [layers[0], limited][group.rank](rows(0))

    optimizer = parallel.prepare(layers[0], paddle.optimizer.SGD(1.0, layers[0].parameters()))
    loss = layers[0](rows(0)).sum()
    with pytest.raises(ValueError, match=r"backward pass of layer .* the optimizer's step"):
        [loss.backward, optimizer.step][group.rank]()


def side_by_side(group):
    """Neither call feeds the other, so the depth of each rank's own graph orders them backward."""
    layers = two_layers(group)
    for pair, message in [(layers, "out of step"), (layers[:1] * 2, "for different calls")]:
        towers = [layer(rows(seed)) for seed, layer in enumerate(pair)]
        for _ in range(3):
            towers[group.rank] = paddle.tanh(towers[group.rank])
        with pytest.raises(ValueError, match=message):
            (towers[0] * towers[1]).sum().backward()


def afterwards_all_is_well(group):
    spread, whole = two_layers(group), two_layers(None)
    for layers, ranks in ((spread, [group.rank]), (whole, [0, 1])):
        for rank in ranks:
            (layers[0](rows(rank)) * layers[1](rows(9 + rank))).sum().backward()
    for ours, its in zip(spread, whole, strict=True):
        expected = to_float64(its.experts.up_weight.grad)[ours.experts.local_experts]
        assert_close(ours.experts.up_weight.grad, expected, 1e-5)


def disagreements():
    group = dist.init_parallel_env()
    for check in (with_other_sizes, in_other_steps, side_by_side, afterwards_all_is_well):
        check(group)


def test_all_ranks_raise_and_can_go_on(device):
    on_ranks(2, disagreements, device=device)


def only_rank_one_wants_gradients():
    group = dist.init_parallel_env()
    scale = to_tensor([1.0], "float32", True)
    counts = paddle.ones([2], "int64")
    x = to_tensor(np.ones((2, 3)), "float32", group.rank == 1)
    there = global_scatter(x, counts, counts, group)
    (scale * global_gather(3 * there, counts, counts, group)).sum().backward()
    grads = [x.grad]

    def expert(width):
        layer = fmoe.FMoELinear(1, width, width, bias=False)
        layer.weight.set_value(np.eye(width, dtype="float32")[None] * 2)
        return layer

    layer = fmoe.FMoE(1, 3, 2, expert=expert)
    for parameter in layer.parameters():
        parameter.stop_gradient = True
    x = to_tensor(np.ones((2, 3)), "float32", group.rank == 1)
    (scale * layer(x)).sum().backward()
    return [None if grad is None else grad.numpy().round(5).tolist() for grad in [*grads, x.grad]]


def test_a_rank_that_trains_nothing_still_serves_its_peer(device):
    outcomes = on_ranks(2, only_rank_one_wants_gradients, device=device)
    assert outcomes == [[None, None], [[[3] * 3] * 2, [[2] * 3] * 2]]
