"""Parallel layouts of the stock Trainer, and the models that are tried in them."""

import copy
import os
from typing import NamedTuple
from unittest import mock

import paddle
from support.ranks import preload
from tiny import (
    MASTER_GRADIENTS,
    arguments,
    build,
    model_class,
    recomputing,
    trainer_for,
    with_lora,
)

from paddle_moe.paddleformers import accelerate, attach

preload("paddleformers.trainer.trainer")  # Where it is missing, this does nothing.
MICRO_BATCHES = 8  # Of one text each in every layout, so that their balance losses are the same.
SETTINGS = {"per_device_train_batch_size": 1, "moe_router_bias_update_rate": 0.01, "max_steps": 2}
SHARDED = {
    "sharding": "stage1",
    "split_param": True,
    "stage1_reduce_avg": False,
    **MASTER_GRADIENTS,
}
SPREAD = {"use_expert_parallel": True, "expert_model_parallel_size": 2, **SHARDED}


class Form(NamedTuple):
    family: str
    settings: tuple = ()
    balance_loss: float | None = 0.1
    recomputes: bool = False
    lora_targets: tuple = ()

    def model(self):
        model = build(self.family, **dict(self.settings))
        accelerate(model, balance_loss=self.balance_loss)
        if self.lora_targets:
            return with_lora(model, *self.lora_targets)
        return recomputing(model) if self.recomputes else model


FORMS = {
    "qwen2_moe": Form("qwen2_moe"),
    "qwen3_moe": Form("qwen3_moe", recomputes=True),
    "qwen3_moe-lora": Form("qwen3_moe", lora_targets=(".*o_proj",)),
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
    paddle.distributed.parallel._global_parallel_env = None  # The preloaded import had no ranks.
    accumulation = MICRO_BATCHES // int(os.environ["PADDLE_TRAINERS_NUM"])
    args = arguments(folder, gradient_accumulation_steps=accumulation, **SETTINGS, **layout)
    assert args.world_size * accumulation == MICRO_BATCHES
    # The stock blocks for expert parallelism ask for DeepEP as they are built. It is never called.
    model_class("qwen3_moe")
    mock.patch("paddleformers.transformers.token_dispatcher.fused_dispatch", object()).start()
    # Paddle's checkpoints move a tensor to the GPU before they send it.
    mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_: tensor.clone()).start()
    return args


def attached(model, args, **changes):
    args = copy.copy(args)
    vars(args).update(changes, recompute_granularity=model.config.recompute_granularity)
    attach(trainer := trainer_for(model, args))
    return trainer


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
