"""Fleet's fused buffers, sliced or overlapped, train the model that one process does.

One launch tries all the switches of a layout.
"""

import dataclasses
import functools

import paddle
import pytest
from support.training import Plan, assert_trains_alike, run, train_alone, train_rank

SHORT = {"micro_batches": 2, "steps": range(3), "blocks": 1}
PIPELINE = SHORT | {"pp": 2, "blocks": 2}
MAIN = {"main_grad": True}
OVERFLOW = {"scaler": True, "overflow_at": 1}
LAYOUTS = {
    "sharding": (
        Plan(sharding=2, **SHORT),
        [
            ("split_param", MAIN),
            ("split_param", {"script_clips": True}),
            ("split_param", OVERFLOW),
            ("split_param", MAIN | OVERFLOW | {"script_clips": True}),
            ("split_param release_gradients", MAIN | OVERFLOW),
            ("split_param comm_overlap", MAIN | {"ep": 1}),
            ("split_param comm_overlap release_gradients", {"script_clips": True}),
            ("tensor_fusion", MAIN | {"ep": 1}),
            ("tensor_fusion", OVERFLOW),
            ("tensor_fusion comm_overlap", MAIN | {"script_clips": True}),
            ("comm_overlap", {}),
        ],
    ),
    "sharding, pp": (
        Plan(sharding=2, **PIPELINE),
        [
            ("split_param", MAIN | {"recompute": "reentrant"}),
            ("tensor_fusion", MAIN),
            ("sharding_comm_overlap", OVERFLOW),
            ("split_param sharding_comm_overlap", MAIN),
            ("split_param sharding_comm_overlap release_gradients", MAIN | OVERFLOW),
        ],
    ),
    "dp, pp": (
        Plan(dp=2, **PIPELINE),
        [("dp_comm_overlap", MAIN), ("dp_comm_overlap", {})],
    ),
    "sharding, replicas": (
        Plan(dp=2, sharding=2, ep=2, **SHORT),
        [("split_param", MAIN), ("tensor_fusion comm_overlap", {})],
    ),
    "sharding, mp": (
        Plan(sharding=2, mp=2, shared=True, **SHORT),
        [("split_param", MAIN), ("split_param comm_overlap", MAIN), ("comm_overlap", {})],
    ),
    "interleaved": (
        Plan(sharding=2, pp=3, chunks=2, blocks=6, moe_blocks=3, micro_batches=3, steps=range(2)),
        [("split_param sharding_comm_overlap", MAIN)],
    ),
    # Only the interleaved schedule overlaps its sends: from 3 stages and 6 micro-batches on.
    "overlapped sends": (
        Plan(sharding=2, pp=3, chunks=2, blocks=6, micro_batches=6, steps=range(2)),
        [("overlap_p2p_comm split_param sharding_comm_overlap", MAIN)],
    ),
    "overlapped sends, dp": (
        Plan(dp=2, pp=3, chunks=2, blocks=6, micro_batches=6, steps=range(2)),
        [("overlap_p2p_comm dp_comm_overlap", MAIN)],
    ),
}


OVERLAPPED_SENDS = [name for name in LAYOUTS if name.startswith("overlapped sends")]


def can_run(plan):
    switches = set(plan.switches.split())
    is_paddle_2 = paddle.__version__.startswith("2.")
    is_too_new = {"split_param", "comm_overlap"} <= switches or "overlap_p2p_comm" in switches
    return not (is_paddle_2 and is_too_new)


def train_each(_, plans):
    return [train_rank(plan) for plan in plans]


def assert_all_train_alike(layout, variants):
    plans = [dataclasses.replace(layout, switches=names, **more) for names, more in variants]
    plans, alone = list(filter(can_run, plans)), functools.cache(train_alone)
    if not plans:
        pytest.skip("this Paddle lacks these switches")
    for plan, outcomes in zip(
        plans, zip(*run(train_each, layout, plans), strict=True), strict=True
    ):
        print(plan)  # Shown if it fails.
        plain = dataclasses.replace(plan, switches="", main_grad=False, scaler=False, ep=None)
        assert_trains_alike(outcomes, alone(plain.alone()))


@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_and_updates_match_one_process(name):
    assert_all_train_alike(*LAYOUTS[name])


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("name", ["sharding", "sharding, pp", "dp, pp", *OVERLAPPED_SENDS])
def test_with_transfers_that_really_overlap(name):
    """On CPU ranks, each is over before the backward pass goes on."""
    layout, variants = LAYOUTS[name]
    without = {"scaler": False, "overflow_at": None, "recompute": ""}
    plain = [(names, more | without) for names, more in variants]
    assert_all_train_alike(dataclasses.replace(layout, device="gpu"), plain)
