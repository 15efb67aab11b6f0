"""`accelerate(model, precision="fp8")` under the stock Trainer."""

from unittest import mock

import numpy as np
import pytest
from support import assert_close
from tiny import arguments, build, needs_paddleformers, trained, trainer_for

from paddle_moe.ops import fp8
from paddle_moe.paddleformers import accelerate, attach

pytestmark = needs_paddleformers
WIDE = {"hidden_size": 128, "moe_intermediate_size": 128}


def test_the_trainer_casts_once_for_each_step(tmp_path):
    def run(precision, attached):
        model = accelerate(build("qwen3_moe", **WIDE), precision=precision)
        trainer = trainer_for(model, arguments(tmp_path, gradient_accumulation_steps=2))
        if attached:
            attach(trainer)
        with mock.patch.object(fp8._CAST, "run_now", wraps=fp8._CAST.run_now) as cast:
            losses = trained(trainer)["loss"]
        return losses, sum("Earlier" not in call.args[0] for call in cast.call_args_list)

    (plain, _), (fresh, casts) = run(None, False), run("fp8", False)
    kept, fewer_casts = run("fp8", True)
    np.testing.assert_array_equal(kept, fresh)
    assert casts == 2 * fewer_casts == 2 * 2 * len(kept)  # There are two blocks.
    assert (fresh != plain).any()
    assert_close(fresh, plain, 0.02)


def test_narrow_experts_are_refused():
    with pytest.raises(ValueError, match=r"layers.0.mlp: precision='fp8' needs d_model to be a"):
        accelerate(build("qwen3_moe"), precision="fp8")
