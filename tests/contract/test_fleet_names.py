"""What we rely on in fleet. Each check runs on several ranks, and one launch serves many."""

import dataclasses
import functools
import traceback
from collections import ChainMap

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from support.contracts import contract
from support.training import Plan, run, start_fleet

from paddle_moe._paddle import fleet as insides
from paddle_moe._paddle import fused_buffers
from paddle_moe._paddle.optimizers import parameters_of
from paddle_moe._paddle.sharding import Stage1, part_of

PLANS = {"dp": Plan(dp=2), "sharding": Plan(sharding=2), "dp, pp": Plan(dp=2, pp=2)}
CHECKS = {layout: {} for layout in PLANS}


def run_checks(plan, layout):
    failures = {}
    for name, (check, switches) in CHECKS[layout].items():
        start_fleet(dataclasses.replace(plan, switches=switches))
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
    return dict(ChainMap(*run(run_checks, PLANS[layout], layout)))


def under(layout, switches=""):
    """Turn a function of a layer, its optimizer and fleet's wrapper of that into a test."""

    def as_test(check):
        def test():
            assert check.__name__ not in failures_under(layout), failures_under(layout)

        CHECKS[layout][check.__name__] = check, switches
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


@contract("HybridParallelOptimizer", "_inner_opt", "_clip")
@under("dp")
def test_fleet_wraps_the_optimizer(layer, plain, wrapped):
    assert isinstance(wrapped, insides.HybridParallelOptimizer)
    assert wrapped._inner_opt is plain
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


@contract("_step")
@under("dp")
def test_the_second_half_of_a_step_reduces_nothing(layer, plain, wrapped):
    backward(layer)
    insides.update_parameters(wrapped, layer.parameters())
    assert layer.weight.item() == -2 * dist.get_rank()


@contract("_param2rank", "_set_inner_opt_attr")
@under("sharding")
def test_sharding_can_leave_a_parameter_out(layer, plain, wrapped):
    assert plain._grad_clip._clip.clip_norm == 99
    stage = Stage1(wrapped)
    assert (stage.owner(layer.weight), stage.owner(layer.bias)) == (0, 1)
    stage.start_anew([layer.bias])
    assert (stage.owner(layer.bias), stage.fuses) == (0, False)
    stage.take_over_step([layer.weight], layer.weight.detach().zero_)
    insides.update_parameters(wrapped, [])
    assert (layer.weight.item(), layer.bias.item()) == (0, 1)
    assert [p.name for p in parameters_of(plain)] == [layer.weight.name]


@contract("_origin_parameter_list", "_rank2fused", "_apply_decay_param_fun")
@under("sharding", "tensor_fusion")
def test_fusion_hides_the_parameters_and_their_rule_of_decay(layer, *_):
    decays = {layer.weight.name}.__contains__
    plain = paddle.optimizer.AdamW(parameters=layer.parameters(), apply_decay_param_fun=decays)
    stage = Stage1(wrapped := fleet.distributed_optimizer(plain))
    assert list(map(id, parameters_of(wrapped))) == list(map(id, layer.parameters()))
    assert [t.data_ptr() for t in stage.fused_tensors()] == [
        p.data_ptr() for p in layer.parameters()
    ]
    assert plain._apply_decay_param_fun is not decays
    stage.take_over_step([], print)
    assert plain._apply_decay_param_fun is decays


@contract("_comm_buffers", "_task")
@under("sharding", "comm_overlap")
def test_the_backward_pass_starts_the_average(layer, plain, wrapped):
    stage = Stage1(wrapped)
    with pytest.raises(RuntimeError, match="needs a gradient"):
        fused_buffers.finish_reducing(stage.buffers)
    backward(layer)
    fused_buffers.finish_reducing(stage.buffers)
    assert layer.parameters()[dist.get_rank()].grad.item() == 2


@contract(
    *("_slice_params", "_comm_buffer_list", "_build_comm_buffers", "_sharding_param_grad_view"),
    *("_index", "_param_begin", "_param_end", "_slice_grad", "_is_shared_buffer_with"),
    "_slice",
)
@under("sharding", "split_param")
def test_split_param_gives_each_rank_a_run_of_a_buffer(layer, plain, wrapped):
    stage, own = Stage1(wrapped), layer.parameters()[dist.get_rank()]
    stage.start_anew([])
    stage.add_buffers(layer.parameters())
    slices = stage.slices(stage.buffers)
    assert [name for name, part in slices.items() if part.stand_in is not None] == [own.name]
    backward(layer)
    stage.reduce_buffers()
    part = slices[own.name]
    assert part_of(part.stand_in).elements == range(1)
    assert part.gradient().tolist()[:2] == [2, 0]
    assert (part.is_in_place(own.grad), part.is_in_place(own.grad.clone())) == (True, False)
    stage.update([(part.stand_in, part.gradient())])
    stage.buffers[0].sync_params()
    assert (layer.weight.item(), layer.bias.item()) == (-1, -1)
    part.gradient().fill_(7)
    part.clear_padding()
    assert part.gradient().tolist()[:2] == [7, 0]


@contract("_dp_comm_overlap", "_sharding_comm_overlap", "_chunk_2_comm_buffers")
@under("dp, pp", "dp_comm_overlap")
def test_a_pipelines_buffers_can_be_made_anew(layer, plain, wrapped):
    topology = insides.hybrid_group().topology()
    model = fleet.distributed_model(insides.PipelineLayer([layer, layer], topology=topology))
    assert model._sharding_comm_overlap is False
    assert fused_buffers.overlapping_pipeline(model, "dp") is model
    (buffer,) = fused_buffers.overlap_only(model, wrapped, [layer.bias])
    backward(layer)
    fused_buffers.finish_reducing([buffer])
    rank, ranks = dist.get_rank(), insides.hybrid_group().get_data_parallel_group().ranks
    assert (layer.weight.grad.item(), layer.bias.grad.item()) == (1 + 2 * rank, 1 + sum(ranks))
