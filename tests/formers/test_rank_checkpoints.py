"""The Trainer's checkpoints and exports on several ranks."""

import paddle
import pytest
from layouts import FORMS, SHARDED, SPREAD, attached, share_of, start_rank
from support.ranks import on_ranks
from tiny import UNIFIED, assert_all_close, load, needs_paddleformers, round_gates, state_of, train

pytestmark = needs_paddleformers
SAVING = {"save_strategy": "steps", "save_steps": 1}


def resume(folder, layout, names):
    args = start_rank(folder, layout | SAVING)
    for name in names:
        own = {"output_dir": str(folder / name), "output_signal_dir": str(folder / name)}
        whole = attached(FORMS[name].model(), args, **own)
        losses = train(whole)["loss"]
        paddle.distributed.barrier()
        resumed = attached(FORMS[name].model(), args, **own, save_strategy="no")
        checkpoint = str(folder / name / "checkpoint-1")
        assert train(resumed, resume_from_checkpoint=checkpoint)["loss"] == losses[1:], name
        assert_all_close(state_of(resumed.model), state_of(whole.model), 0)


@pytest.mark.parametrize(
    ("size", "layout", "names"),
    [
        (4, SPREAD, ["deepseek_v3", "gpt_oss"]),
        (2, SHARDED, ["ernie4_5_moe"]),
        # With split_param, not even a stock model resumes from this format.
        (2, SHARDED | UNIFIED | {"split_param": False}, ["deepseek_v3"]),
    ],
    ids=["two-by-two", "sharding", "sharding-unified"],
)
def test_ranks_resume_exactly(size, layout, names, tmp_path):
    on_ranks(size, resume, tmp_path, layout, names, shim=True)


def export_and_import(folder, names):
    args, states = start_rank(folder, SPREAD), {}
    for name in names:
        trainer = attached(FORMS[name].model(), args, max_steps=1)
        train(trainer)
        round_gates(trainer.model)
        trainer.save_model(str(folder / name), last_fc_to_hf=True)
        states[name] = state_of(trainer.model)
        paddle.distributed.barrier()

        if name == "qwen3_moe":  # Its constructor builds only this rank's experts.
            assert_all_close(state_of(load(name, folder / name)), states[name], 0)

        loading = {"load_from_hf": True, "ignore_load_lr_and_optim": True}
        frozen = {"max_steps": 1, "learning_rate": 0.0, "moe_router_bias_update_rate": 0.0}
        fresh = attached(FORMS[name].model(), args, **loading, **frozen)
        train(fresh, resume_from_checkpoint=str(folder / name))
        assert_all_close(state_of(fresh.model), states[name], 0)
    return states


def test_spread_experts_are_exported_whole_and_each_rank_loads_its_own(tmp_path):
    names = ["qwen3_moe", "gpt_oss", "ernie4_5_moe"]
    results = on_ranks(2, export_and_import, tmp_path, names, shim=True)
    for name in names:
        whole = state_of(load(FORMS[name].family, tmp_path / name, **dict(FORMS[name].settings)))
        for rank, states in enumerate(results):
            assert_all_close(states[name], share_of(whole, rank, 2), 0)
