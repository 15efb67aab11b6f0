"""Sharding stages 2 and 3 train the model that one process does. One launch tries a layout."""

import dataclasses
import functools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.incubate import LookAhead
from support import assert_close, to_float64
from support.ranks import on_ranks
from support.training import Plan, assert_trains_alike, run, train_alone, train_rank

from paddle_moe import MoE, SharedExpertOptions, add_lora, merge_lora, parallel, quantize
from paddle_moe._paddle.tensors import has_values

LEVELS = ("os_g", "p_g_os")
SHORT = {"micro_batches": 2, "steps": range(3), "blocks": 1, "shared": True}
BIASED = (("scoring", "sigmoid"), ("selection_bias", True), ("bias_update_rate", 0.01))
SMALL_PARTS = (("segment_size", 0), ("buffer_max_size", 128), ("sync_comm", True))
LAYOUTS = {
    "no fleet": (
        Plan(dp=2, wrapper="none", **SHORT),
        [
            {"optimizer": "AdamW", "router": BIASED},
            {"main_grad": True, "ep": 1, "level_options": SMALL_PARTS},
            {"script_clips": True, "recompute": "reentrant", "frozen": "column", "scaler": True},
            {"scaler": True, "overflow_at": 1, "main_grad": True},
            {"param_groups": True, "own_experts": True, "recompute": "hooks"},
            {"lora": True, "ep": 1},
        ],
    ),
    "dp, sharding": (
        Plan(dp=2, sharding=2, ep=2, **SHORT),
        [{"main_grad": True, "spares": 1, "rebalances": True}],
    ),
    "sharding, mp": (Plan(sharding=2, mp=2, sequence_parallel=True, length=4, **SHORT), [{}]),
}


def train_each(_, plans):
    return [train_rank(plan) for plan in plans]


def assert_all_train_alike(layout, variants):
    plans = [
        dataclasses.replace(layout, level=level, **more) for more in variants for level in LEVELS
    ]
    alone = functools.cache(train_alone)
    outcomes = zip(*run(train_each, plans[0], plans), strict=True)
    for plan, of_ranks in zip(plans, outcomes, strict=True):
        print(plan)  # Shown if it fails.
        assert_trains_alike(of_ranks, alone(dataclasses.replace(plan, level="")))


@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_and_updates_match_one_process(name):
    assert_all_train_alike(*LAYOUTS[name])


@pytest.mark.usefixtures("gpu")
def test_on_nccl_ranks(tmp_path):
    layout, variants = LAYOUTS["no fleet"]
    layout = dataclasses.replace(layout, device="gpu")
    assert_all_train_alike(layout, [more | {"scaler": False} for more in variants[:3]])
    assert_resumes(layout, tmp_path)


def assert_resumes(layout, folder):
    """One step each alone, in stage 3, in stage 2 and in stage 3, and the last alone again."""
    whole = dataclasses.replace(layout, optimizer="AdamW", steps=range(5), frozen="column")
    first, *sharded, last = (
        dataclasses.replace(
            whole,
            level=level,
            steps=range(step, step + 1),
            load=str(folder / str(step - 1)) if step else None,
            save=str(folder / str(step)),
        )
        for step, level in enumerate(["", "p_g_os", "os_g", "p_g_os", ""])
    )
    train_alone(first)
    run(train_each, sharded[0], sharded)
    resumed = train_alone(last)
    resumed |= {"data_rank": 0, "losses": [losses[0] for losses in resumed["losses"]]}
    assert_trains_alike([resumed], train_alone(whole))


def test_checkpoints_pass_between_the_stages_and_one_process(tmp_path):
    assert_resumes(LAYOUTS["no fleet"][0], tmp_path)


class Branches(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.moe = MoE(8, 8, 4, 2, ep_group=dist.get_group(0))
        self.always, self.sometimes = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, both=True):
        x = self.moe(self.always(x))
        return (self.sometimes(x) if both else x).square().mean()


def sharded(level, bare=None, **options):
    bare = bare or Branches()
    optimizer = paddle.optimizer.Momentum(0.5, parameters=bare.parameters())
    model, optimizer, _ = parallel.group_sharded_parallel(
        bare, optimizer, level, segment_size=8, **options
    )
    return bare, model, optimizer


def stage_two_raises_where_fleet_would_skip_a_gradient(x):
    def twice(model):
        for loss in [model(x), model(x)]:
            loss.backward()

    for message, backward in [
        ("its own call of the model", lambda bare, model: bare(x).backward()),
        ("its own call of the model", lambda bare, model: twice(model)),
        ("every trained dense parameter", lambda bare, model: model(x, both=False).backward()),
        ("has left fleet's bucket", lambda bare, m: (m.clear_gradients(), m(x).backward())),
    ]:
        bare, model, optimizer = sharded("os_g")
        model(x).backward()
        optimizer.step()
        optimizer.clear_grad()
        backward(bare, model)
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()


def stage_three_keeps_slices_and_copes_with_an_idle_layer(x):
    def train(model, optimizer, between):
        for both in (False, True, False, True):
            model(x, both).backward()
            parallel.clip_grad_norm_(optimizer, 0.1)
            between()
            optimizer.step()
            optimizer.clear_grad()

    expected = Branches()
    plain = paddle.optimizer.Momentum(0.5, parameters=expected.parameters())
    train(expected, parallel.prepare(expected, plain), lambda: None)
    bare, model, optimizer = sharded("p_g_os")
    train(model, optimizer, paddle.no_grad()(lambda: model(x)))
    assert [has_values(bare.always.weight), has_values(bare.moe.router.weight)] == [False, True]
    model.get_all_parameters()
    for got, want, start in zip(
        *(m.parameters() for m in (bare, expected, Branches())), strict=True
    ):
        assert_close(to_float64(got - start), to_float64(want - start), 1e-4)

    assert has_values(sharded("p_g_os", exclude_layer=["Linear"])[0].always.weight)
    (bare := Branches()).always.weight.stop_gradient = True
    _, model, optimizer = sharded("p_g_os", bare)
    bare.always.weight.stop_gradient = False
    with pytest.raises(RuntimeError, match="was frozen when"):
        optimizer.step()


def weights_that_stage_three_has_cut_stay_as_they_are():
    moe = MoE(64, 64, 4, 2, ep_group=dist.get_group(0), shared=SharedExpertOptions(64))
    sharded("p_g_os", add_lora(moe, 2))
    for change in (merge_lora, add_lora, functools.partial(quantize, format="int8")):
        with pytest.raises(ValueError, match=r"stage 3 has cut the weights of model.shared.expert"):
            change(moe)
    assert moe.experts.up_lora is not None


class Clamping(paddle.optimizer.SGD):
    def step(self):
        super().step()
        for parameter in self._parameter_list:
            parameter.detach().clip_(-1, 1)


def bad_arguments_are_refused(x):
    def sgd():
        return paddle.optimizer.SGD(parameters=bare.parameters())

    bare, own = Branches(), MoE(8, 8, 4, 2, experts=lambda _: nn.Linear(8, 8))
    stepped = paddle.optimizer.Adam(parameters=bare.parameters())
    bare(x).backward()
    stepped.step()
    apart = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for message, model, optimizer, options in [
        ("level must be one of", bare, sgd(), {"level": "p_g"}),
        ("segment_size must be", bare, sgd(), {"segment_size": -1}),
        (r"group must hold the ranks \[0, 1\]", bare, sgd(), {"group": apart}),
        ("dp_group must hold the ranks", bare, sgd(), {"dp_group": dist.get_group(0)}),
        ("or DataParallel", paddle.DataParallel(Branches()), sgd(), {}),
        ("LookAhead, whose own step", bare, LookAhead(sgd()), {}),
        ("Clamping, whose own step", bare, Clamping(parameters=bare.parameters()), {}),
        ("your own experts and no ep_group", own, sgd(), {}),
        ("Lamb uses the norm", bare, paddle.optimizer.Lamb(parameters=bare.parameters()), {}),
        ("already keeps state", bare, stepped, {"segment_size": 8}),
        ("prepared already", *sharded("os")[1:], {}),
    ]:
        with pytest.raises(ValueError, match=message):
            parallel.group_sharded_parallel(model, optimizer, **{"level": "p_g_os"} | options)


def misuse():
    dist.init_parallel_env()
    x = paddle.to_tensor(np.random.default_rng(dist.get_rank()).standard_normal((5, 8), "float32"))
    stage_two_raises_where_fleet_would_skip_a_gradient(x)
    stage_three_keeps_slices_and_copes_with_an_idle_layer(x)
    weights_that_stage_three_has_cut_stay_as_they_are()
    bad_arguments_are_refused(x)


def test_what_fleet_would_get_wrong():
    on_ranks(2, misuse, shim=True)


def test_a_cpu_is_refused():
    moe = MoE(8, 8, 4, 2)
    with pytest.raises(ValueError, match="CPUs, on which Paddle has no sharding stages"):
        parallel.group_sharded_parallel(moe, paddle.optimizer.SGD(0.1, moe.parameters()), "os_g")
