"""The stock Trainer on two and four ranks, against one process."""

import copy
import functools
import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import pytest
from support import assert_close, to_float64
from support.ranks import on_ranks, preload
from tiny import (
    MASTER_GRADIENTS,
    arguments,
    assert_all_close,
    build,
    model_class,
    needs_paddleformers,
    recomputing,
    trained,
    trainer_for,
)

from paddle_moe.paddleformers import accelerate, attach

pytestmark = needs_paddleformers
preload("paddleformers.trainer.trainer")
MICRO_BATCHES = 8  # Of one text each in every layout, so that their balance losses are the same.
SETTINGS = {"per_device_train_batch_size": 1, "moe_router_bias_update_rate": 0.01, "max_steps": 2}
SHARDED = {"sharding": "stage1", "split_param": True, "stage1_reduce_avg": False}
SPREAD = {"use_expert_parallel": True, "expert_model_parallel_size": 2, **SHARDED}


class Form(NamedTuple):
    family: str
    settings: tuple = ()
    balance_loss: float | None = 0.1
    recomputes: bool = False

    def model(self):
        model = build(self.family, **dict(self.settings))
        accelerate(model, balance_loss=self.balance_loss)
        return recomputing(model) if self.recomputes else model


FORMS = {
    "qwen2_moe": Form("qwen2_moe"),
    "qwen2_moe-stacked": Form("qwen2_moe", (("fd_fallback", True),)),
    "qwen3_moe": Form("qwen3_moe", recomputes=True),
    "qwen3_next": Form("qwen3_next"),
    "deepseek_v3": Form("deepseek_v3", recomputes=True),
    "glm4_moe": Form("glm4_moe"),
    "glm4_moe-unified": Form("glm4_moe", (("use_unified_moe", True),)),
    "gpt_oss": Form("gpt_oss"),
    "ernie4_5_moe": Form("ernie4_5_moe", balance_loss=None),
}


def start_rank(folder, layout):
    """Return the Trainer's arguments. Making them starts fleet."""
    os.environ["PADDLE_RANK_IN_NODE"] = os.environ["PADDLE_TRAINER_ID"]  # As the launcher does.
    accumulation = MICRO_BATCHES // paddle.distributed.get_world_size()
    args = arguments(folder, gradient_accumulation_steps=accumulation, **SETTINGS, **layout)
    # The stock blocks for expert parallelism ask for DeepEP as they are built. It is never called.
    model_class("qwen3_moe")
    mock.patch("paddleformers.transformers.token_dispatcher.fused_dispatch", object()).start()
    return args


def attached(model, args, **changes):
    args = copy.copy(args)
    vars(args).update(changes, recompute_granularity=model.config.recompute_granularity)
    attach(trainer := trainer_for(model, args))
    return trainer


def train_forms(folder, layout, names):
    args = start_rank(folder, layout)
    return {name: trained(attached(FORMS[name].model(), args)) for name in names}


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    @functools.cache
    def result_of(name):
        folder = tmp_path_factory.mktemp("alone")
        args = arguments(folder, gradient_accumulation_steps=MICRO_BATCHES, **SETTINGS)
        trainer, norms = attached(FORMS[name].model(), args), []
        step = trainer.optimizer_step

        def measure_and_step(*args, **kwargs):
            gradients = [p.grad for p in trainer.model.parameters() if p.grad is not None]
            norms.append(np.sqrt(sum((to_float64(g) ** 2).sum() for g in gradients)))
            step(*args, **kwargs)

        trainer.optimizer_step = measure_and_step
        result = trained(trainer)
        assert min(norms) > args.max_grad_norm, "clipping is part of the comparison"
        return result | {"global_norm": np.array(norms)}

    return result_of


def share_of(whole, rank, ep_size):
    """Return what a rank holds of a whole model's state, with 8 experts in each block."""
    own = range(8 // ep_size * (rank % ep_size), 8 // ep_size * (rank % ep_size + 1))
    share = {}
    for key, values in whole.items():
        _, _, rest = key.partition(".experts.")
        if rest[:1].isalpha():
            share[key] = values[own.start : own.stop]
        elif not rest or int(rest[0]) in own:
            share[key] = values
    return share


SOME = ["deepseek_v3", "gpt_oss", "ernie4_5_moe"]
LAYOUTS = {
    "data-parallel": (2, {"sharding": ""}, SOME),
    "data-parallel-master-gradients": (2, {"sharding": "", **MASTER_GRADIENTS}, SOME),
    "sharding": (2, SHARDED | MASTER_GRADIENTS, SOME),
    "two-expert-ranks": (2, SPREAD | MASTER_GRADIENTS, list(FORMS)),
    "two-by-two": (4, SPREAD | MASTER_GRADIENTS, SOME),
    "four-expert-ranks": (4, SPREAD | MASTER_GRADIENTS | {"expert_model_parallel_size": 4}, SOME),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_train_as_one_process(layout, in_one_process, tmp_path):
    size, settings, names = LAYOUTS[layout]
    results = on_ranks(size, train_forms, tmp_path, settings, names, shim=True)
    figures = ["loss", "routing_imbalance", "routing_entropy"]
    figures += ["global_norm"] if settings["sharding"] else []
    for name in names:
        expected = in_one_process(name)
        for rank, result in enumerate(results):
            for figure in figures:
                assert_close(result[name][figure], expected[figure], 1e-5, f"{name}: {figure}")
            share = share_of(expected["updates"], rank, settings.get("expert_model_parallel_size", 1))
            assert_all_close(result[name]["updates"], share, 1e-4)
