import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from support import to_tensor
from support.ranks import on_ranks
from support.routers import recomputed

from paddle_moe import MoE, RouterOptions, RoutingMonitor, RoutingStats

PREFERENCES = np.array([0.7, 0.1, 0.1, 0.1])
ENTROPY = -(PREFERENCES * np.log(PREFERENCES)).sum()


def top_one(ep_group=None, **options):
    moe = MoE(4, 4, 4, 1, ep_group=ep_group, router=RouterOptions(**options))
    moe.router.weight.set_value(np.eye(4, dtype="float32"))
    return moe


def preferring(*experts):
    logits = [np.log(np.roll(PREFERENCES, expert)) for expert in experts]
    return to_tensor(logits, "float32", trainable=True)


def stats(tokens, expert_load, rank_load, dropped_share, imbalance, dead_experts):
    entropy = pytest.approx(ENTROPY * (tokens > 0))
    return RoutingStats(
        tokens, expert_load, rank_load, dropped_share, imbalance, dead_experts, entropy
    )


@pytest.mark.parametrize("call", ["plain", "recompute", "full graph", "SOT"])
def test_each_read_covers_the_calls_since_the_last(device, call):
    model = nn.Sequential(moe := top_one(capacity_factor=2.0))
    moe(preferring(3))
    monitor = RoutingMonitor(model)
    if call == "recompute":
        moe = functools.partial(recompute, moe, preserve_rng_state=False)
    elif call != "plain":
        moe = paddle.jit.to_static(moe, full_graph=call == "full graph")
    for x in (preferring(0, 0, 0, 1), preferring(0, 0, 0, 2)):
        moe(x).sum().backward()
    assert monitor.read() == {"0.router": stats(8, (6, 1, 1, 0), (8,), 0.25, 3, 1)}
    assert monitor.read() == {"0.router": stats(0, (0, 0, 0, 0), (0,), 0, 0, 4)}
    model.eval()
    model[0](preferring(1, 2), mask=to_tensor([True, False]))
    assert monitor.read()["0.router"].scalars() == {
        "tokens": 1,
        "dropped_share": 0,
        "imbalance": 4,
        "dead_experts": 3,
        "entropy": pytest.approx(ENTROPY),
    }


def on_each_rank(picture):
    moe = top_one(dist.init_parallel_env())
    monitor = RoutingMonitor(moe)
    moe(preferring(*[[0, 1, 3], [0]][dist.get_rank()]))
    read = monitor.read()
    if dist.get_rank() == 0:
        monitor.plot(picture)
    return read


def test_ranks_are_summed(device, tmp_path):
    expected = {"router": stats(4, (2, 1, 0, 1), (3, 1), 0, 2, 1)}
    assert on_ranks(2, on_each_rank, tmp_path / "routing.svg", device=device) == [expected] * 2
    assert "Load of each rank" in (tmp_path / "routing.svg").read_text()


def test_it_changes_no_result_and_no_state_dict(device):
    moe, x = MoE(8, 8, 4, 2), paddle.randn([20, 8])
    before = moe(x).tolist(), list(moe.state_dict())
    RoutingMonitor(moe)
    assert (moe(x).tolist(), list(moe.state_dict())) == before


def test_the_picture_takes_any_names_and_sizes(tmp_path):
    model = nn.Sequential((r"$\bad{$", top_one()), ("_wide", MoE(4, 4, 16, 2)))
    monitor = RoutingMonitor(model)
    with pytest.raises(RuntimeError, match="nothing to draw"):
        monitor.plot(tmp_path / "routing.svg")
    model(preferring(0, 1))
    monitor.read(step=10)
    monitor.plot(tmp_path / "routing.svg")
    assert "_wide" in (tmp_path / "routing.svg").read_text()


@pytest.mark.parametrize("how", ["reentrant", "hooks"])
@pytest.mark.parametrize("options", [{}, {"capacity_factor": 4.0}], ids=["one operator", "two"])
def test_no_repeat_is_counted_among_several_recomputed_calls(device, how, options):
    moe, values = MoE(8, 4, 4, 2, router=RouterOptions(**options)), paddle.randn([5, 8])
    monitor, gradients = RoutingMonitor(moe), []
    for way in (how, ""):
        hidden = x = to_tensor(values.numpy(), "float32", trainable=True)
        for _ in range(3):
            hidden = recomputed(way, moe, hidden)
        hidden.sum().backward()
        gradients.append(x.grad.tolist())
        assert monitor.read()["router"].tokens == 15
    assert gradients[0] == gradients[1]
