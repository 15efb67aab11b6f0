"""What we rely on in fleet. Each check runs on two ranks, and one launch serves several."""

import functools
import traceback

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from support.contracts import contract
from support.training import Plan, run, start_fleet

from paddle_moe._paddle import fleet as insides

PLANS = {"dp": Plan(dp=2), "sharding": Plan(sharding=2)}
CHECKS = {layout: {} for layout in PLANS}


def run_checks(plan, layout):
    start_fleet(plan)
    failures = {}
    for name, check in CHECKS[layout].items():
        constant = nn.initializer.Constant(1.0)
        layer = nn.Linear(1, 1, constant, constant)
        plain = paddle.optimizer.SGD(1.0, layer.parameters(), None, nn.ClipGradByGlobalNorm(99.0))
        try:
            check(layer, plain, fleet.distributed_optimizer(plain))
        except Exception:
            failures[name] = traceback.format_exc()
    return failures


@functools.cache
def failures_under(layout):
    return run(run_checks, PLANS[layout], layout)[0]


def under(layout):
    """Turn a function of a layer, its optimizer and fleet's wrapper of that into a test."""

    def as_test(check):
        def test():
            assert check.__name__ not in failures_under(layout), failures_under(layout)

        CHECKS[layout][check.__name__] = check
        return test

    return as_test


def backward(layer):
    """Give both parameters the gradient 1 on rank 0, and 3 on rank 1."""
    (layer(paddle.ones([1, 1])).sum() * (1 + 2 * dist.get_rank())).backward()


@contract("_hcg", "_user_defined_strategy", "_role_maker", "Group")
@under("dp")
def test_fleet_keeps_its_settings(*_):
    assert insides.hybrid_group() is fleet.get_hybrid_communicate_group()
    assert isinstance(insides.hybrid_group().get_data_parallel_group(), insides.Group)
    assert insides.hybrid_configs()["dp_degree"] == 2
    assert fleet.fleet._role_maker is not None


@contract("_layers", "MetaParallelBase", "MixPrecisionLayer")
@under("sharding")
def test_wrappers_hold_the_model(layer, *_):
    wrapped = fleet.distributed_model(insides.MixPrecisionLayer(layer, "bfloat16"))
    assert isinstance(wrapped, insides.MetaParallelBase)
    assert insides.model_wrappers(wrapped)[2:] == [layer]
    assert layer.weight.main_grad is None


@contract("HybridParallelOptimizer", "_inner_opt", "_clip", "_use_dp_mode")
@under("dp")
def test_fleet_wraps_the_optimizer(layer, plain, wrapped):
    assert isinstance(wrapped, insides.HybridParallelOptimizer)
    assert wrapped._inner_opt is plain
    assert insides.leaves_averaging_to_the_model(wrapped)
    assert plain._grad_clip.clip_norm == 99


@contract("MixPrecisionOptimizer")
@under("dp")
def test_the_mixed_precision_wrapper_never_calls_step(layer, plain, wrapped):
    insides.MixPrecisionLayer(layer, "bfloat16")
    mixed, plain.step = insides.MixPrecisionOptimizer(plain), None
    layer.weight.sum().backward()
    mixed.step()
    assert layer.weight.item() == 0
    assert (insides.bypasses_step(mixed), insides.bypasses_step(wrapped)) == (True, False)


@contract("fused_allreduce_gradients_with_group")
@under("dp")
def test_averaging_in_buckets(layer, *_):
    backward(layer)
    insides.average_in_buckets([layer.weight], insides.hybrid_group().get_data_parallel_group())
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (2, 1 + 2 * dist.get_rank())


@contract("_hybrid_sync_grad", "_step")
@under("sharding")
def test_a_step_is_two_halves(layer, plain, wrapped):
    assert plain._grad_clip._clip.clip_norm == 99
    backward(layer)
    insides.reduce_gradients(wrapped, layer.parameters())
    assert layer.weight.item() == 1
    with paddle.no_grad():
        insides.update_parameters(wrapped, layer.parameters())
    assert (layer.weight.item(), layer.bias.item()) == (-1, -1)


@contract(
    *("_partition_parameters", "_map_param_to_rank", "_rank2params", "_param2rank"),
    *("_sharding_rank", "_set_inner_opt_attr"),
)
@under("sharding")
def test_sharding_can_leave_a_parameter_out(layer, plain, wrapped):
    insides.shard_only(
        wrapped, [layer.weight], [layer.bias], lambda: [(layer.bias, layer.bias.grad)]
    )
    backward(layer)
    insides.reduce_gradients(wrapped, [layer.weight])
    with paddle.no_grad():
        insides.update_parameters(wrapped, [layer.weight])
    assert (layer.weight.item(), layer.bias.item()) == (-1, -2 * dist.get_rank())
