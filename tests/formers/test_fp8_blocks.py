"""`accelerate(model, precision="fp8")` under the stock Trainer."""

from unittest import mock

import numpy as np
import paddle
import pytest
from support import assert_close
from tiny import arguments, build, needs_paddleformers, trained, trainer_for

from paddle_moe import keep_fp8_weights
from paddle_moe.ops import fp8
from paddle_moe.paddleformers import accelerate, attach

pytestmark = needs_paddleformers
WIDE = {"hidden_size": 128, "moe_intermediate_size": 128}


def test_the_trainer_searches_the_weights_once_for_each_step(tmp_path):
    def run(precision, attached):
        model = accelerate(build("qwen3_moe", **WIDE), precision=precision)
        trainer = trainer_for(model, arguments(tmp_path, gradient_accumulation_steps=2))
        if attached:
            attach(trainer)
        with mock.patch.object(fp8._CAST, "run_now", wraps=fp8._CAST.run_now) as cast:
            losses = trained(trainer)["loss"]
        return losses, sum(not call.args[0]["trusts_samples"] for call in cast.call_args_list)

    (plain, _), (fresh, searches) = run(None, False), run("fp8", False)
    kept, fewer = run("fp8", True)
    np.testing.assert_array_equal(kept, fresh)
    assert searches == 2 * fewer == 2 * 2 * len(kept)  # There are two blocks.
    assert (fresh != plain).any()
    assert_close(fresh, plain, 0.02)


def test_kept_weights_follow_a_counted_write_to_one_expert():
    block = accelerate(build("qwen3_moe", **WIDE), precision="fp8").model.layers[0].mlp
    x = paddle.randn([1, 64, 128])
    with keep_fp8_weights(block), paddle.no_grad():
        before = block(x).numpy()
        block.experts[0].down_proj.weight[77, 31] = 5
        kept = block(x).numpy()
    np.testing.assert_array_equal(kept, block(x).numpy())
    assert (kept != before).any()


def test_an_interrupted_step_keeps_no_weights(tmp_path):
    model = accelerate(build("qwen3_moe", **WIDE), precision="fp8")
    attach(trainer := trainer_for(model, arguments(tmp_path)))
    interrupt = mock.patch.object(trainer, "training_step", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        trainer.train()
    block, x = model.model.layers[0].mlp, paddle.randn([1, 64, 128])
    before, weight = block(x).numpy(), block.experts[0].down_proj.weight
    values = weight.numpy()
    values[77, 31] = 5
    weight.set_value(values)  # Paddle does not count this write, and no sample shows it.
    assert (block(x).numpy() != before).any()


def test_narrow_experts_are_refused():
    with pytest.raises(ValueError, match=r"layers.0.mlp: precision='fp8' needs d_model to be a"):
        accelerate(build("qwen3_moe"), precision="fp8")
