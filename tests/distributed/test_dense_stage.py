"""What is called on every rank also takes a pipeline stage that has no MoE layer."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from support import assert_close, to_float64
from support.training import WIDTH, Plan, batch_of, mean_square, run, start_fleet

from paddle_moe import (
    MoE,
    add_lora,
    merge_lora,
    parallel,
    record_routing,
    replay_routing,
    upcycle,
)

PLAN = Plan(pp=2, micro_batches=2)
IDS = np.random.default_rng(0).random((2, 3, PLAN.length, 4)).argsort()[..., :2]


def new_layers():
    paddle.seed(0)
    return [MoE(WIDTH, 8, 4, 2), nn.Linear(WIDTH, WIDTH)]


def adapted(model):
    paddle.seed(1)
    return add_lora(model, 2), paddle.optimizer.SGD(100.0, model.parameters())


def tune_alone():
    model, optimizer = adapted(nn.Sequential(*new_layers()))
    with replay_routing(model, {"0.router": list(IDS)}):
        for x, target in zip(*(t.split(2) for t in batch_of(PLAN, 0, 0)), strict=True):
            (mean_square(model(x), target) / 2).backward()
    optimizer.step()
    return merge_lora(model)[0]


def tune_in_stages(plan):
    hybrid, layers = start_fleet(plan), new_layers()
    start, is_first = to_float64(layers[0].experts.up_weight), hybrid.get_stage_id() == 0
    bare = PipelineLayer(layers, topology=hybrid.topology(), loss_fn=mean_square)
    with pytest.warns(UserWarning, match="no block to convert in this pipeline stage"):
        upcycle(bare, 4, 2)
    bare, optimizer = adapted(parallel.add_spares(bare))
    model = fleet.distributed_model(bare)
    optimizer = parallel.prepare(model, fleet.distributed_optimizer(optimizer))
    with record_routing(model) as names:
        assert len(names) == is_first
    with replay_routing(model, {name: list(IDS) for name in names}):
        model.train_batch(list(batch_of(plan, 0, 0)), optimizer)
    assert not any(parameter.trainable for parameter in merge_lora(model).parameters())

    dense_first = PipelineLayer(new_layers()[::-1], topology=hybrid.topology())
    if is_first:
        updates = (to_float64(moe.experts.up_weight) - start for moe in (layers[0], tune_alone()))
        assert_close(*updates, 1e-5)
        with pytest.raises(ValueError, match="first stage and has no experts"):
            add_lora(dense_first)


def test_lora_and_replay_train_as_in_one_process():
    run(tune_in_stages, PLAN)
