"""Paddle's MoELayer, its clip and its helpers."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.incubate.distributed.models import moe as paddles
from support import assert_close, brute_force, to_float64, to_tensor
from support.brute_force import Expert, assert_same_grads, leaf, on_cpu
from support.ranks import on_ranks

from paddle_moe import parallel
from paddle_moe.incubate import ClipGradForMOEByGlobalNorm, MoELayer, utils

WIDTH, EXPERTS = 8, 4


def new_layer(group, gate, **kwargs):
    size, rank = (group.nranks, group.rank) if group else (1, 0)
    own = range(rank * EXPERTS // size, (rank + 1) * EXPERTS // size)
    paddle.seed(0)
    return MoELayer(
        WIDTH, nn.LayerList([Expert(e, WIDTH) for e in own]), gate, group, **kwargs
    ), own


def matches_a_loop(shares_input=False, **kwargs):
    group = dist.init_parallel_env()
    layer, own = new_layer(
        group, {"type": "naive", "top_k": 2}, mp_group=group if shares_input else None, **kwargs
    )
    batches = 1 if shares_input else dist.get_world_size()
    mine = dist.get_rank() % batches
    xs, y_grads = np.random.default_rng(0).standard_normal((2, batches, 3, 3, WIDTH), "float32")
    y = layer(x := to_tensor(xs[mine], trainable=True))
    paddle.autograd.backward([y], [to_tensor(y_grads[mine])])
    assert x.shape == y.shape == [3, 3, WIDTH]

    with on_cpu():
        experts = [Expert(e, WIDTH, "float64") for e in range(EXPERTS)]
        for batch in range(batches):
            its_x, weight, bias = leaf(xs[batch]), *map(leaf, layer.gate.parameters())
            rows = its_x.reshape([-1, WIDTH])
            its_y = brute_force.mix(experts, rows, *brute_force.top_k(rows @ weight + bias, 2))
            its_y.reshape(x.shape).backward(to_tensor(y_grads[batch], "float64"))
            if batch == mine:
                assert_close(y, to_float64(its_y).reshape(x.shape), 1e-5)
                assert_same_grads([x, *layer.gate.parameters()], [its_x, weight, bias])
    assert_same_grads(
        layer.experts.parameters(), nn.LayerList([experts[e] for e in own]).parameters()
    )


@pytest.mark.parametrize("recompute_interval", [0, 1])
def test_one_rank_matches_a_loop(device, recompute_interval):
    matches_a_loop(recompute_interval=recompute_interval)


@pytest.mark.parametrize("shares_input", [False, True])
def test_two_ranks_match_a_loop(device, shares_input):
    on_ranks(2, matches_a_loop, shares_input, device=device)


def trains_with(gate):
    layer, _ = new_layer(dist.init_parallel_env(), gate)
    model = paddle.DataParallel(layer)
    optimizer = parallel.prepare(model, paddle.optimizer.Adam(0.02, parameters=model.parameters()))
    x, losses = (
        to_tensor(np.random.default_rng(dist.get_rank()).random((4, 8, WIDTH)), "float32"),
        [],
    )
    for _ in range(80):
        loss = (model(x) - x / 4).square().mean()
        (loss + 0.01 * layer.gate.get_loss()).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("gate", [None, {"type": "switch", "top_k": 1}], ids=["gshard", "switch"])
def test_gates_with_a_capacity_train_on_two_ranks(device, gate):
    on_ranks(2, trains_with, gate, device=device)


def test_paddles_own_state_dict_loads():
    theirs = paddles.MoELayer(WIDTH, nn.LayerList([nn.Linear(WIDTH, WIDTH) for _ in range(3)]))
    ours = MoELayer(WIDTH, nn.LayerList([nn.Linear(WIDTH, WIDTH) for _ in range(3)]))
    assert ours.set_state_dict(theirs.state_dict()) == ([], [])
    assert ours.experts[2].weight.tolist() == theirs.experts[2].weight.tolist()
    assert ours.gate.gate.weight.tolist() == theirs.gate.gate.weight.tolist()


def save_on_two_ranks(folder):
    layer, _ = new_layer(dist.init_parallel_env(), None)
    for parameter in layer.experts.parameters():
        parameter.set_value(parameter * 2)
    parallel.save_checkpoint(folder, nn.Sequential(layer))


def test_a_checkpoint_numbers_the_experts_across_ranks(tmp_path):
    on_ranks(2, save_on_two_ranks, tmp_path)
    layer, _ = new_layer(None, None)
    expected = [(2 * parameter).tolist() for parameter in layer.experts.parameters()]
    parallel.load_checkpoint(tmp_path, nn.Sequential(layer))
    assert [parameter.tolist() for parameter in layer.experts.parameters()] == expected


def clipped(expert_grads):
    group = dist.init_parallel_env()
    dense, expert = (paddle.create_parameter([1], "float32", name) for name in ("dense", "expert"))
    clip = ClipGradForMOEByGlobalNorm(1.3, lambda p: p.name == "expert", group)
    optimizer = paddle.optimizer.SGD(1.0, [dense, expert], grad_clip=clip)
    before, own = [dense.item(), expert.item()], expert_grads[group.rank]
    (12 * dense if own is None else 12 * dense + own * expert).sum().backward()
    optimizer.step()
    return [before[0] - dense.item(), before[1] - expert.item()]


@pytest.mark.parametrize(
    ("expert_grads", "steps"),
    [([3, 4], [[1.2, 0.3], [1.2, 0.4]]), ([5, None], [[1.2, 0.5], [1.2, 0]])],
)
def test_the_clip_sums_over_ranks_even_one_without_gradients(device, expert_grads, steps):
    np.testing.assert_allclose(on_ranks(2, clipped, expert_grads, device=device), steps, rtol=1e-5)


def counted():
    group = dist.init_parallel_env()
    ids = to_tensor([[3, 1, 0, 1], [2, 0, 1, 0, 2]][group.rank])
    positions, *counts = utils.count_by_gate(ids, 2, 2, group=group)
    return [
        t.tolist() for t in (positions, *counts, utils.limit_by_capacity(ids, 2, 2, 2, group)[2])
    ]


def test_counts_are_exchanged_and_the_local_ones_left_alone(device):
    assert on_ranks(2, counted, device=device) == [
        [[2, 1, 3, 0], [1, 2, 0, 1], [1, 2, 2, 1], [3, 1, 0, 1]],
        [[1, 3, 2, 0, 4], [2, 1, 2, 0], [0, 1, 2, 0], [2, 0, -1, -1, 2]],
    ]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"gate\['type'\] must be one of"):
        new_layer(None, {"type": "swipe"})
    with pytest.raises(ValueError, match="gate chooses among 4 experts, but"):
        MoELayer(WIDTH, [nn.Identity()], new_layer(None, None)[0].gate)
    with pytest.raises(ValueError, match=r"inp must have shape \[batch, length, d_model\]"):
        new_layer(None, None)[0](paddle.ones([3, WIDTH]))
