"""What we rely on in fleet's wrappers for sharding stages 2 and 3. One launch serves both."""

import functools
import traceback
from collections import ChainMap

import paddle
import paddle.distributed as dist
from paddle import nn
from support.contracts import contract
from support.ranks import on_ranks

from paddle_moe._paddle.fleet import model_wrappers
from paddle_moe._paddle.group_sharded import Stage2, Stage3, lies_within, slice_of
from paddle_moe._paddle.sharding import part_of
from paddle_moe._paddle.tensors import count_gradient_hooks, has_values, is_sliced


def backward(model):
    """Give each element the gradient 1 on rank 0, and 3 on rank 1."""
    (model(paddle.ones([1, 8])).sum() * (1 + 2 * dist.get_rank())).backward()


def stage_two(layer, group):
    stage, own = Stage2(layer, layer.parameters(), group, 2**10), layer.parameters()[group.rank]
    assert model_wrappers(stage.model)[-1] is layer
    assert [parameter.name for parameter in stage.owned] == [own.name]
    backward(stage.model)
    stage.finish_reducing()
    assert count_gradient_hooks(own) == 0
    assert [lies_within(p.grad, bucket) for p, bucket in stage.in_own_buckets()] == [True]
    assert (own.grad.numpy() == 4).all()
    stage.clear_gradients()
    assert not own.grad.numpy().any()
    own.detach().fill_(5)
    stage.publish()
    assert all((parameter.numpy() == 5).all() for parameter in layer.parameters())


def stage_three(layer, group):
    stage = Stage3(layer, [layer.weight], group, sync_comm=False)
    (part,) = stage.slices
    assert (slice_of(layer.weight), slice_of(layer.bias)) == (part, None)
    assert (has_values(layer.weight), has_values(layer.bias)) == (False, True)
    assert (is_sliced(layer.weight), is_sliced(layer.bias)) == (True, False)
    assert part_of(part.stand_in).elements == (range(32), range(32, 40))[group.rank]
    backward(stage.model)
    assert part.gradient().tolist()[:8] == [2] * 8
    assert (layer.bias.grad.numpy() == 1 + 2 * group.rank).all()
    for value in (5, 6):  # The second time, the parameter is whole at first.
        part.attach().detach().fill_(value + group.rank)
        part.detach()
        assert not has_values(layer.weight)
        stage.model.get_all_parameters()
        assert layer.weight.flatten().tolist() == [value] * 32 + [value + 1] * 8


def run_checks():
    group, failures = dist.init_parallel_env(), {}
    for check in (stage_two, stage_three):
        try:
            check(nn.Linear(8, 5), group)
        except Exception:
            failures[check] = traceback.format_exc()
    return failures


@functools.cache
def failures():
    return dict(ChainMap(*on_ranks(2, run_checks, shim=True)))


@contract(
    *("group_sharded_optimizer_stage2", "group_sharded_stage2", "_comm_task"),
    *("_grad_storages", "_rank", "_params", "_broadcast_params", "_clear_gradients"),
    "_get_scaled_grad_fn",
)
def test_stage_two_sums_each_gradient_on_its_owner():
    assert stage_two not in failures(), failures()


@contract(
    *("group_sharded_stage3", "EagerParamBase", "_unslice_params", "_trainable_params"),
    *("_param2buffer", "_task_flow", "_release_param", "_share_buffer_to", "_clear_data"),
)
def test_stage_three_keeps_a_slice():
    assert stage_three not in failures(), failures()
