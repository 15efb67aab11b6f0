"""What `prepare` does to known gradients, and what it refuses."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer
from paddle.incubate import LookAhead
from support import to_tensor
from support.ranks import on_ranks
from support.training import (
    Plan,
    batch_of,
    new_optimizer,
    new_scaler,
    run,
    start_fleet,
    start_model,
)

from paddle_moe import ExpertList, MoE, parallel


class Scalars(nn.Layer):
    """A dense number, and one expert for each rank that multiplies by a number."""

    def __init__(self, group, expert_values):
        super().__init__()
        self.dense = self.create_parameter([1], default_initializer=nn.initializer.Constant(0))

        def expert(expert_id):
            start = nn.initializer.Constant(expert_values[expert_id])
            return nn.Linear(1, 1, paddle.ParamAttr(initializer=start), False)

        self.experts = ExpertList(expert, len(expert_values), ep_group=group)

    def forward(self, x, expert_id, dense_grad):
        y = self.experts(x, paddle.full([1, 1], expert_id, "int64"), paddle.ones([1, 1]))
        return y + dense_grad * self.dense


def one_step(expert_of_rank, x_of_rank, dense_grad, limit, rate):
    group = dist.init_parallel_env()
    model = Scalars(group, [1.0, 2.0])
    clip = nn.ClipGradByGlobalNorm(limit) if limit else None
    wrapped = paddle.DataParallel(model)
    optimizer = parallel.prepare(
        wrapped, paddle.optimizer.SGD(rate, model.parameters(), None, clip)
    )
    x = to_tensor([[x_of_rank[group.rank]]], "float32")
    wrapped(x, expert_of_rank[group.rank], dense_grad).sum().backward()
    optimizer.step()
    return [model.dense.item(), model.experts[group.rank].weight.item()]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([0, 0], [1, 3], 0, None, 1.0), [[0, 1 - 2], [0, 2]]),
        (([0, 1], [2, 6], 0, None, 0.1), [[0, 0.9], [0, 1.7]]),
        (([0, 1], [6, 8], 12, 1.3, 1.0), [[-1.2, 1 - 0.3], [-1.2, 2 - 0.4]]),
    ],
    ids=["scaled by the batches", "never averaged together", "norm of 12, 3 and 4 is 13"],
)
def test_known_gradients(arguments, expected):
    np.testing.assert_allclose(on_ranks(2, one_step, *arguments), expected, rtol=1e-6)


def wrap(plan, group):
    model = start_model(plan, group)
    optimizer = fleet.distributed_optimizer(new_optimizer(plan, model)[0])
    return fleet.distributed_model(model), optimizer


def train_unprepared(plan):
    start_fleet(plan)
    model, optimizer = wrap(plan, parallel.expert_group())
    batch = batch_of(plan, 0, 0)
    with pytest.raises(RuntimeError, match=r"paddle_moe\.parallel\.prepare"):
        model(batch[0])
    with paddle.no_grad():
        model(batch[0])
    parallel.prepare(model, optimizer)
    model(batch[0])


@pytest.mark.parametrize("plan", [Plan(dp=2), Plan(sharding=2)], ids=["dp", "sharding"])
def test_fleet_without_prepare_is_refused(plan):
    run(train_unprepared, plan)


def misuse_without_fleet():
    from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import (
        GroupShardedStage3,
    )

    group = dist.init_parallel_env()
    moe, x = MoE(8, 8, 4, 2, ep_group=group), paddle.ones([3, 8])
    moe(x).sum().backward()  # Taking gradients by hand is allowed.
    sharded = GroupShardedStage3.__new__(GroupShardedStage3)  # Its constructor needs a GPU.
    nn.Layer.__init__(sharded)
    sharded._layer = moe
    with pytest.raises(RuntimeError, match=r"paddle_moe\.parallel\.prepare"):
        paddle.DataParallel(moe)(x)

    def sgd(**kwargs):
        return paddle.optimizer.SGD(parameters=moe.parameters(), **kwargs)

    lamb = paddle.optimizer.Lamb(parameters=moe.parameters())
    for model, optimizer, message in [
        (sharded, sgd(), "sharding stages 2 and 3"),
        (moe, lamb, "Lamb uses the norm"),
        (moe, LookAhead(lamb), "Lamb uses the norm"),
        (moe, MixPrecisionOptimizer(LookAhead(sgd())), "its SGD would never take a step"),
        (moe, sgd(grad_clip=nn.ClipGradByNorm(1.0)), "ClipGradByNorm uses the norm"),
        (moe, parallel.prepare(moe, sgd()), "prepared already"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallel.prepare(model, optimizer)
    scaler = new_scaler()
    with pytest.raises(RuntimeError, match="pass the scaler"):
        scaler.step(parallel.prepare(moe, sgd()))


def test_what_would_train_wrongly_is_refused():
    on_ranks(2, misuse_without_fleet)


def sharded_in_stage(level):
    moe = MoE(8, 8, 4, 2, ep_group=dist.init_parallel_env())
    optimizer = paddle.optimizer.AdamW(parameters=moe.parameters())
    model, optimizer, _ = dist.sharding.group_sharded_parallel(moe, optimizer, level)
    with pytest.raises(ValueError, match="sharding stages 2 and 3"):
        parallel.prepare(model, optimizer)
    with pytest.raises(RuntimeError, match=r"paddle_moe\.parallel\.prepare"):
        model(paddle.ones([3, 8]))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_paddles_own_stages_two_and_three_are_refused(level):
    on_ranks(2, sharded_in_stage, level, device="gpu")


def with_a_group_across_stages(plan):
    start_fleet(plan)
    with pytest.raises(ValueError, match="ep_group must lie within one pipeline stage"):
        parallel.prepare(*wrap(plan, dist.get_group(0)))


def test_a_group_that_spans_stages_is_refused_on_every_rank():
    run(with_a_group_across_stages, Plan(pp=2, micro_batches=2))


def with_look_ahead(plan):
    start_fleet(plan)
    moe = MoE(8, 8, 4, 2, ep_group=parallel.expert_group())
    model = fleet.distributed_model(moe)

    def sgd():
        return paddle.optimizer.SGD(parameters=moe.parameters())

    with pytest.raises(ValueError, match="its SGD would never take a step"):
        parallel.prepare(model, fleet.distributed_optimizer(LookAhead(sgd())))
    with pytest.raises(ValueError, match="LookAhead around fleet's optimizer"):
        parallel.prepare(model, LookAhead(fleet.distributed_optimizer(sgd())))


def test_look_ahead_is_refused_under_sharding():
    run(with_look_ahead, Plan(sharding=2))
