import dataclasses
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.distributed import fleet
from safetensors.numpy import load_file
from support import static_program, to_float64, to_tensor
from support.checkpoints import assert_same_state, assert_same_updates, new_layer, state_of
from support.ranks import on_ranks
from support.training import (
    EXPERTS,
    Plan,
    assert_trains_alike,
    run,
    start_fleet,
    train_alone,
    train_rank,
)

from paddle_moe import MoE, RouterOptions, parallel
from paddle_moe._paddle.optimizers import slots_of
from paddle_moe.parallel import CheckpointError, load_checkpoint, save_checkpoint

BIASED = (("selection_bias", True), ("bias_update_rate", 0.01))
DEEP_ADAM = {"blocks": 8, "optimizer": "AdamW"}
COMMON = {"micro_batches": 4, "router": BIASED}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Plan(sharding=2, mp=2, pp=2), Plan(dp=2, wrapper="none")),
        (
            Plan(dp=2, pp=4, chunks=2, **DEEP_ADAM),
            Plan(sharding=2, mp=2, switches="split_param", **DEEP_ADAM),
        ),
        (Plan(dp=2, own_experts=True), Plan(sharding=2, ep=1, own_experts=True)),
        (Plan(dp=2, lora=True), Plan(sharding=2, ep=1, lora=True)),
    ],
    ids=["hybrid", "interleaved, AdamW", "own experts", "adapters alone"],
)
def test_training_resumes_under_other_layouts_and_in_one_process(first, second, tmp_path, device):
    def phase(plan, steps, **changes):
        return dataclasses.replace(plan, steps=steps, device=device, **COMMON | changes)

    folder = str(tmp_path)
    expected = train_alone(phase(first, range(5)))
    run(train_rank, phase(first, range(2), save=folder))
    for shard in tmp_path.glob("*/*.safetensors"):
        assert all(len(part) < EXPERTS for part in load_file(shard).values() if part.ndim == 3)
    assert_trains_alike(run(train_rank, phase(second, range(2, 5), load=folder)), expected)

    on_cpu = dataclasses.replace(phase(first, range(2, 3), load=folder, save=folder), device="cpu")
    train_alone(on_cpu)
    assert_trains_alike(run(train_rank, phase(second, range(3, 5), load=folder)), expected)


def velocity_of_a_tied_weight(plan, folder):
    """Return it as saved and as loaded, where this rank keeps it, and with two owners in turn."""
    start_fleet(plan)
    group = parallel.expert_group()

    def start(larger_tie):
        commons = [nn.Linear(4, 4, bias_attr=False), nn.Linear(4, 8, bias_attr=False)]

        def expert(_):
            return nn.Sequential(*commons, nn.Linear(8, 4))

        moe = MoE(4, 4, 4, 2, ep_group=group, experts=expert)
        trained = [p for p in moe.parameters() if larger_tie or p is not commons[1].weight]
        plain = paddle.optimizer.Momentum(parameters=trained)
        wrapped = fleet.distributed_model(moe), fleet.distributed_optimizer(plain)
        return moe, parallel.prepare(*wrapped), plain, commons[0].weight

    def velocity(plain, weight):
        return [slot.tolist() for slot in slots_of(plain, weight)[0].values()]

    moe, optimizer, *first = start(larger_tie=False)
    moe(paddle.ones([3, 4])).sum().backward()
    optimizer.step()
    save_checkpoint(folder, moe, first[0])
    moe, optimizer, *second = start(larger_tie=True)
    load_checkpoint(folder, moe, optimizer)
    return velocity(*first), velocity(*second)


def test_a_weight_tied_among_experts_takes_its_slots_to_a_new_owner(tmp_path):
    first_rank, second_rank = run(velocity_of_a_tied_weight, Plan(sharding=2), tmp_path)
    assert np.any(saved := first_rank[0])
    assert (first_rank, second_rank) == ((saved, []), ([], saved))


def save_numbered_experts(folder):
    moe, _ = new_layer(dist.init_parallel_env())
    weight = moe.experts.up_weight
    weight.set_value(
        np.ones(weight.shape, "float32") * np.float32(moe.experts.local_experts)[:, None, None]
    )
    save_checkpoint(folder, moe, extra={"rank": dist.get_rank()})


def load_numbered_experts(folder, spread=True):
    moe, _ = new_layer(dist.init_parallel_env() if spread else None, seed=1)
    try:
        assert load_checkpoint(folder, moe) == {"rank": 0}
    except CheckpointError as error:
        return str(error)
    y = moe(to_tensor(np.sin(np.arange(80)).reshape(10, 8), "float32"))
    return np.unique(moe.experts.up_weight.numpy()).tolist(), y.numpy()


def test_experts_keep_their_numbers_and_a_lost_shard_is_named_on_every_rank(tmp_path):
    on_ranks(2, save_numbered_experts, tmp_path)
    values, y = load_numbered_experts(tmp_path, spread=False)
    assert values == [0, 1, 2, 3]
    for rank, (values, y_there) in enumerate(on_ranks(4, load_numbered_experts, tmp_path)):
        assert values == [rank]
        np.testing.assert_allclose(y_there, y, rtol=1e-5, atol=1e-6)

    (shard,) = tmp_path.glob("*/rank-1.safetensors")
    shard.unlink()
    assert all(f"{shard} is missing" in e for e in on_ranks(2, load_numbered_experts, tmp_path))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"bias": False}, "holds model/experts.up_bias, for which there is no place"),
        ({"router": RouterOptions(selection_bias=True, bias=True)}, "lacks model/router.bias"),
        ({"d_hidden": 6}, r"up_weight has shape \[4, 8, 8\] in .*, but \[4, 8, 12\] here"),
    ],
)
def test_another_model_is_refused(tmp_path, kwargs, message):
    save_checkpoint(tmp_path, new_layer()[0])
    same = {"d_hidden": 4, "bias": True, "router": RouterOptions(selection_bias=True)}
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path, MoE(d_model=8, num_experts=4, top_k=2, **same | kwargs))


def test_a_checkpoint_of_format_version_one_opens_whole():
    """Two ranks wrote these files. Never write them anew: users have ones like them."""
    moe, rate = MoE(2, 1, 2, 1, "relu"), paddle.optimizer.lr.StepDecay(1.0, 1, 0.5)
    optimizer = paddle.optimizer.Momentum(rate, parameters=moe.parameters())
    assert load_checkpoint(Path(__file__).with_name("checkpoint_v1"), moe, optimizer) == {"step": 1}
    velocities = [optimizer._accumulators["velocity"][p.name] for p in moe.parameters()]
    for tensors, step in ((moe.parameters(), 1), (velocities, 2)):
        values = np.concatenate([tensor.numpy().ravel() for tensor in tensors])
        assert_array_equal(values, step * np.arange(1, 13))
    assert rate() == 0.5


@pytest.mark.skipif(not hasattr(paddle.optimizer, "NAdam"), reason="needs NAdam")
def test_version_one_resumes_with_the_powers_that_it_kept_of_one_rank():
    """Two ranks of the release b753c4c wrote these, after two steps on one batch."""

    def train(steps, load=None):
        paddle.seed(0)
        moe = MoE(2, 1, 2, 2, "gelu")
        rate = paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, T_0=2)
        optimizer = paddle.optimizer.NAdam(rate, parameters=moe.parameters())
        if load:
            with pytest.warns(RuntimeWarning, match="version 1, which did not keep .*T_cur"):
                assert load_checkpoint(load, moe, optimizer) == {"$": [1, 2]}
        for _ in range(steps):
            moe(to_tensor([[1.0, -2.0], [0.5, 3.0]], "float32")).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            rate.step()
        return state_of(moe)

    resumed = train(2, load=Path(__file__).with_name("checkpoint_v1_nadam"))
    assert_same_updates(train(2), resumed, train(4))


def test_master_weights_stand_in_when_the_precision_changes(tmp_path):
    wide, optimizer = new_layer()
    save_checkpoint(tmp_path / "wide", wide, optimizer)
    narrow, optimizer = new_layer(seed=1)
    narrow.to(dtype="float16")
    load_checkpoint(tmp_path / "wide", narrow, optimizer)
    assert_array_equal(narrow.router.weight.numpy(), wide.router.weight.numpy().astype("float16"))
    save_checkpoint(tmp_path / "narrow", narrow, optimizer)
    again, optimizer = new_layer(seed=2)
    load_checkpoint(tmp_path / "narrow", again, optimizer)
    assert_same_state(state_of(again), state_of(wide))


def test_bfloat16_and_a_lazy_model(tmp_path):
    paddle.set_default_dtype("bfloat16")
    moe = MoE(8, 4, 4, 2, router=paddle.nn.Identity())
    save_checkpoint(tmp_path, moe, paddle.optimizer.Adam(parameters=moe.parameters()))
    with paddle.LazyGuard():
        lazy = MoE(8, 4, 4, 2, router=paddle.nn.Identity())
    with pytest.raises(CheckpointError, match="up_weight was made under LazyGuard"):
        save_checkpoint(tmp_path, lazy)
    optimizer = paddle.optimizer.Adam(parameters=lazy.parameters(), multi_precision=True)
    load_checkpoint(tmp_path, lazy, optimizer)
    assert_same_state(state_of(lazy), state_of(moe))
    master = optimizer.state_dict()["master_weights"][lazy.experts.up_weight.name]
    assert_array_equal(master.numpy(), to_float64(moe.experts.up_weight))


def test_a_static_program_resumes_from_dygraph_and_back(tmp_path):
    x = np.sin(np.arange(80, dtype="float32")).reshape(10, 8)

    def step(moe, optimizer):
        moe(to_tensor(x)).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    moe, optimizer = new_layer()
    step(moe, optimizer)
    save_checkpoint(tmp_path, moe, optimizer)
    with paddle.static.scope_guard(paddle.static.Scope()), static_program("cpu") as run_program:
        static, static_optimizer = new_layer(seed=1)
        static_optimizer.minimize(static(paddle.static.data("x", [None, 8])).square().sum())
        run_program({"x": x}, [])
        load_checkpoint(tmp_path, static, static_optimizer)
        run_program({"x": x}, [])
        save_checkpoint(tmp_path, static, static_optimizer)
    resumed, resumed_optimizer = new_layer(seed=2)
    load_checkpoint(tmp_path, resumed, resumed_optimizer)
    step(resumed, resumed_optimizer)
    saved = state_of(moe)
    step(moe, optimizer)
    step(moe, optimizer)
    assert_same_updates(saved, state_of(resumed), state_of(moe))
