"""Every supported layout trains the model that one process does."""

import dataclasses

import pytest
from paddle.distributed import fleet
from support.training import Plan, assert_trains_alike, run, train_alone, train_rank

BIASED = (("scoring", "sigmoid"), ("selection_bias", True), ("bias_update_rate", 0.01))
RICH = (*BIASED, ("balance_over", "sequence"), ("z_loss", 0.01), ("bias", True))
PIPELINE = {"pp": 2, "micro_batches": 4, "recompute": "reentrant"}

PLANS = {
    "no wrapper": Plan(dp=2, wrapper="none"),
    "no wrapper, replicas": Plan(dp=4, ep=2, wrapper="none", recompute="reentrant"),
    "DataParallel": Plan(dp=2, wrapper="DataParallel"),
    "dp": Plan(dp=4),
    "uneven experts": Plan(dp=3, wrapper="none"),
    "dp, replicas": Plan(dp=4, ep=2),
    "dp, experts not spread": Plan(dp=2, ep=1),
    "recompute": Plan(dp=2, recompute="hooks", router=BIASED),
    "accumulation": Plan(dp=2, micro_batches=3),
    "parameter groups": Plan(dp=2, mp=2, param_groups=True),
    "mp": Plan(mp=2),
    "mp, capacity": Plan(mp=2, ep=2, router=(("capacity_factor", 0.9),)),
    "dp, mp": Plan(dp=2, mp=2, shared=True, router=RICH),
    "experts over dp and mp": Plan(dp=2, mp=2, ep=4),
    "sequence parallel": Plan(dp=2, mp=2, sequence_parallel=True, length=4, router=RICH),
    "sequence parallel, capacity": Plan(
        mp=2, ep=2, sequence_parallel=True, length=4, router=(("capacity_factor", 0.9),)
    ),
    "sep": Plan(dp=2, sep=2, ep=2, sequence_length=6, router=RICH, micro_batches=2),
    "sep, sharding, pp": Plan(sharding=2, sep=2, sequence_length=6, main_grad=True, **PIPELINE),
    "cp": Plan(sharding=4, cp=2, ep_degree=2, sequence_length=6, router=RICH),
    "pp": Plan(dp=2, pp=2, micro_batches=4),
    "pp, experts in one stage": Plan(dp=2, pp=2, micro_batches=2, moe_blocks=1),
    "pp, interleaved": Plan(dp=2, pp=4, micro_batches=4, chunks=2, blocks=8),
    "global balance": Plan(mp=2, router=(("balance_over", "global"),), **PIPELINE),
    "sharding": Plan(sharding=2),
    "sharding, replicas": Plan(dp=2, sharding=2, ep=2, router=BIASED),
    "own experts": Plan(sharding=4, ep=2, own_experts=True),
    "LoRA": Plan(sharding=2, mp=2, ep=2, lora=True, shared=True, main_grad=True),
    "LoRA, split_param": Plan(sharding=4, ep=2, lora=True, switches="split_param"),
    "main_grad": Plan(dp=2, main_grad=True, micro_batches=2),
    "main_grad, sharding, pp": Plan(sharding=2, main_grad=True, **PIPELINE),
    "DP2-MP2-PP2": Plan(dp=2, mp=2, **PIPELINE),
    "sharding2-MP2-PP2": Plan(sharding=2, mp=2, **PIPELINE),
    "ep_degree": Plan(sharding=2, mp=2, ep_degree=2, **PIPELINE),
}


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_losses_and_updates_match_one_process(plan, device):
    if plan.ep_degree > 1 and "ep_degree" not in fleet.DistributedStrategy().hybrid_configs:
        pytest.skip("this Paddle has no ep_degree")
    plan = dataclasses.replace(plan, device=device)
    expected = train_alone(plan)
    assert_trains_alike(run(train_rank, plan), expected)


def test_expert_gradients_that_are_off_by_a_thousandth_fail():
    plan = Plan(dp=2, wrapper="none", expert_error=1.001)
    with pytest.raises(AssertionError, match="the update of"):
        assert_trains_alike(run(train_rank, plan), train_alone(plan))


def test_sixteen_ranks_with_adam():
    plan = Plan(dp=4, mp=2, blocks=6, optimizer="Adam", **PIPELINE)
    assert_trains_alike(run(train_rank, plan), train_alone(plan))


@pytest.mark.parametrize(
    "plan",
    [Plan(dp=2, micro_batches=2), Plan(dp=2, wrapper="none"), Plan(sharding=2, **PIPELINE)],
    ids=["dp", "no wrapper", "sharding, pp"],
)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(plan, device):
    plan = dataclasses.replace(plan, scaler=True, overflow_at=2, device=device)
    outcomes = run(train_rank, plan)
    assert_trains_alike(outcomes, train_alone(plan))
    assert {outcome["scale"] for outcome in outcomes} == {512}  # Doubled, halved, doubled.


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 1e-2), ("float16", 2e-3)])
def test_sixteen_bits(dtype, tolerance):
    """Against float32. Rounding changes a few tokens' experts, which the tolerance allows for."""
    plan = Plan(sharding=2, length=65, autocast=dtype, scaler=dtype == "float16", device="gpu")
    expected = train_alone(plan)
    assert_trains_alike(run(train_rank, plan), expected, tolerance, update_tolerance=0.1)
    for error in (0.3, 1.5):
        spoilt = run(train_rank, dataclasses.replace(plan, expert_error=error))
        with pytest.raises(AssertionError, match="the update of"):
            assert_trains_alike(spoilt, expected, tolerance, update_tolerance=0.1)


def refused(plan, message):
    with pytest.raises(ValueError, match=message):
        train_rank(plan)


def test_an_overlap_that_would_average_over_sep_is_refused():
    plan = Plan(dp=2, sep=2, switches="dp_comm_overlap", **PIPELINE)
    run(refused, plan, "dp_comm_overlap with sep_degree")


def test_cp_degree_is_refused_where_fleet_ignores_it():
    if "cp_degree" not in fleet.DistributedStrategy().hybrid_configs:
        pytest.skip("this Paddle has no cp_degree")
    run(refused, Plan(sharding=2, cp=2), "cp_degree without ep_degree")
