"""A run whose experts move after every step trains the model that one process does."""

import collections
import dataclasses
import functools

import numpy as np
import pytest
from support.training import Plan, assert_trains_alike, run, train_alone, train_rank

BIASED = (("scoring", "sigmoid"), ("selection_bias", True), ("bias_update_rate", 0.01))
MOVING = {"rebalances": True, "steps": range(3), "blocks": 1}
SPARE, MAIN = {"spares": 1}, {"main_grad": True}
LAYOUTS = {
    "no wrapper": (
        Plan(dp=3, wrapper="none", **MOVING),
        [
            {},
            SPARE | {"script_clips": True, "micro_batches": 2, "recompute": "reentrant"},
            {"spares": 2, "router": BIASED, "lora": True, "shared": True},
        ],
    ),
    "replicas, sharding": (
        Plan(dp=2, sharding=2, ep=2, **MOVING),
        [
            SPARE | {"optimizer": "AdamW"},
            SPARE | {"own_groups": ((0, 3), (1, 2))},  # One tensor's owners are in both groups.
            SPARE | MAIN | {"switches": "split_param"},
            SPARE | {"ep": 4, "switches": "split_param", "scaler": True, "overflow_at": 1},
            SPARE | {"level": "p_g_os"},
        ],
    ),
    "tensor ranks, pipeline": (
        Plan(mp=2, ep=2, pp=2, micro_batches=2, **MOVING | {"blocks": 2}),
        [SPARE | MAIN | {"recompute": "reentrant"}, SPARE | {"moe_blocks": 1}],
    ),
}


def train_each(_, plans):
    return [train_rank(plan) for plan in plans]


def assert_all_train_alike(layout, variants):
    plans, alone = (
        [dataclasses.replace(layout, **v) for v in variants],
        functools.cache(train_alone),
    )
    for plan, outcomes in zip(
        plans, zip(*run(train_each, layout, plans), strict=True), strict=True
    ):
        print(plan)  # Shown if it fails.
        # These two move a float32 weight by so little that its last bit is 1e-5 of the update.
        is_slow = plan.lora or plan.optimizer == "AdamW"
        assert_trains_alike(outcomes, alone(plan), update_tolerance=1e-4 if is_slow else 1e-5)
        assert any(layer.moved for outcome in outcomes for layer in outcome["moves"])
        assert_copies_are_equal(outcomes, plan)


def assert_copies_are_equal(outcomes, plan):
    copies = collections.defaultdict(list)
    for name, values, (experts, *_) in (part for outcome in outcomes for part in outcome["parts"]):
        for expert, row in zip(experts, values, strict=True) if ".experts." in name else ():
            copies[name, expert].append(row)
    assert (len(set(map(len, copies.values()))) > 1) == (plan.spares > 0)
    for first, *others in copies.values():
        for other in others:
            np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_and_updates_match_one_process(name):
    assert_all_train_alike(*LAYOUTS[name])
