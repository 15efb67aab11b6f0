"""The stock Trainer on an accelerated model, in one process."""

import types

import numpy as np
import paddle
import pytest
from support import assert_close, to_float64
from tiny import (
    FAMILIES,
    MASTER_GRADIENTS,
    TOKENS,
    UNIFIED,
    arguments,
    assert_all_close,
    build,
    needs_paddleformers,
    recomputing,
    state_of,
    train,
    trained,
    trainer_for,
)

from paddle_moe.paddleformers import accelerate, attach

pytestmark = needs_paddleformers
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def attached(model, folder, **changes):
    attach(trainer := trainer_for(model, arguments(folder, **changes)))
    return trainer


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "ernie4_5_moe"])
def test_losses_and_updates_are_the_stock_models(family, tmp_path):
    settings = {"gradient_accumulation_steps": 2, "weight_decay": 0.1}
    expected = trained(trainer_for(build(family), arguments(tmp_path, **settings)))
    actual = trained(attached(accelerate(build(family)), tmp_path, **settings))
    assert_close(actual["loss"], expected["loss"], 1e-5)
    assert_all_close(actual["updates"], expected["updates"], 1e-4)


def test_stacked_experts_with_master_gradients_and_no_second_line(tmp_path):
    args = arguments(tmp_path, gradient_accumulation_steps=2, **MASTER_GRADIENTS)
    expected = trained(trainer_for(build("qwen3_moe", fd_fallback=True), args))
    actual = trained(trainer_for(accelerate(build("qwen3_moe", fd_fallback=True)), args))
    assert_all_close(actual["updates"], expected["updates"], 1e-4)


@pytest.mark.parametrize(
    ("family", "weight", "reentrant"),
    [("deepseek_v3", 0.5, True), ("deepseek_v3", 0.5, False), ("ernie4_5_moe", None, True)],
)
def test_recompute_changes_neither_updates_nor_statistics(family, weight, reentrant, tmp_path):
    def run(model):
        model, calls = accelerate(model, balance_loss=weight), []
        model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
        return trained(attached(model, tmp_path, moe_router_bias_update_rate=0.01)), len(calls)

    expected, calls = run(build(family))
    actual, recomputed_calls = run(recomputing(build(family), reentrant))
    assert recomputed_calls == 2 * calls
    assert_all_close(actual["updates"], expected["updates"], 1e-5)
    assert_close(actual["routing_entropy"], expected["routing_entropy"], 1e-5)


def test_the_balance_loss_keeps_its_weight_under_accumulation(tmp_path):
    def run(weight, **settings):
        model = accelerate(build("qwen3_moe"), balance_loss=weight)
        args = {"per_device_train_batch_size": 1, "max_steps": 1, **settings}
        trainer = attached(model, tmp_path, **args)
        trainer.train_dataset = paddle.io.Subset(trainer.train_dataset, [0, 0])
        return trained(trainer)["updates"]

    expected, gate = run(0.5), "model.layers.0.mlp.gate.weight"
    assert_all_close(run(0.5, gradient_accumulation_steps=2), expected, 1e-5)
    assert not np.allclose(run(0.0)[gate], expected[gate], atol=1e-4)


def test_the_balance_loss_follows_the_loss_scale(tmp_path):
    def gate_gradient(scale):
        model, gradients = accelerate(build("qwen3_moe"), balance_loss=0.5), []
        trainer = attached(model, tmp_path, max_steps=1)
        # Paddle's own scaler switches itself off on CPU.
        trainer.do_grad_scaling = True
        trainer.scaler = types.SimpleNamespace(scale=lambda loss: scale * loss)
        weight = model.model.layers[0].mlp.gate.weight
        trainer.optimizer_step = lambda *_, **__: gradients.append(to_float64(weight.grad))
        train(trainer)
        return gradients[0]

    assert_close(gate_gradient(64.0), 64 * gate_gradient(1.0), 1e-5)


def stock_load(model, rows):
    chosen = []
    model.model.layers[1].mlp.gate.register_forward_post_hook(
        lambda _, __, result: chosen.append(result[0].numpy())
    )
    model(paddle.to_tensor(TOKENS[rows, :-1]))
    return np.bincount(chosen[0].ravel(), minlength=8)


@pytest.mark.parametrize("by_callback", [False, True])
def test_the_selection_bias_moves_against_the_load_which_is_logged(by_callback, tmp_path):
    from paddleformers.trainer import MoECorrectionBiasAdjustCallback

    load = stock_load(build("deepseek_v3"), slice(8))
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2}
    settings["moe_router_bias_update_rate"] = 0.0 if by_callback else 0.01
    trainer = attached(accelerate(build("deepseek_v3")), tmp_path, **settings)
    if by_callback:
        trainer.add_callback(MoECorrectionBiasAdjustCallback(lr=0.01))
    result = trained(trainer)
    assert_close(result["updates"][BIAS], 0.01 * np.sign(load.mean() - load), 1e-5)
    assert result["routing_imbalance"] == pytest.approx([load.max() / load.mean()])
    assert result["routing_dead_experts"] == [(load == 0).sum()]


def test_ernies_selection_bias_moves_unless_its_gate_is_frozen(tmp_path):
    def largest_move(frozen):
        model = accelerate(build("ernie4_5_moe"))
        model.model.layers[1].mlp.gate.weight.stop_gradient = frozen
        result = trained(attached(model, tmp_path, max_steps=1, moe_router_bias_update_rate=0.01))
        return abs(result["updates"][BIAS.replace("gate", "moe_statics")]).max()

    assert largest_move(frozen=False) == pytest.approx(0.01, rel=1e-5)
    assert largest_move(frozen=True) == 0


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "ernie4_5_moe"])
def test_a_unified_checkpoint_resumes(family, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "moe_router_bias_update_rate": 0.01}
    whole, resumed = (
        attached(accelerate(build(family)), tmp_path, **settings, **UNIFIED) for _ in range(2)
    )
    losses = train(whole)["loss"]
    assert (
        train(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))["loss"] == losses[2:]
    )
    assert_all_close(state_of(resumed.model), state_of(whole.model), 0)


def test_a_stock_model_resumes_an_accelerated_ones_checkpoint(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, **UNIFIED}
    expected = trained(attached(accelerate(build("qwen3_moe")), tmp_path, **settings))
    stock = trainer_for(build("qwen3_moe"), arguments(tmp_path, **settings))
    actual = trained(stock, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_all_close(actual["updates"], expected["updates"], 1e-4)


def test_attach_refuses_bad_arguments(tmp_path):
    trainer = trainer_for(build("qwen3_moe"), arguments(tmp_path))
    with pytest.raises(TypeError, match="trainer must be"):
        attach(trainer.model)
    with pytest.raises(ValueError, match="not accelerated"):
        attach(trainer)
    accelerate(trainer.model)
    attach(trainer)
    with pytest.raises(ValueError, match="attached already"):
        attach(trainer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_model_parallel_size": 2}, "tensor_model_parallel_size must be 1"),
        ({"context_parallel_size": 2}, "context_parallel_size must be 1"),
        ({"to_static": True}, "to_static must be False"),
        ({"expert_model_parallel_size": 2, "sharding": ["stage2"]}, "sharding must be 'stage1'"),
        ({"expert_model_parallel_size": 3}, "must divide the 8 experts"),
        ({"expert_model_parallel_size": 2, **UNIFIED}, "must be 'flex_checkpoint'"),
        ({"expert_model_parallel_size": 2}, "fd_fallback must be False"),
    ],
)
def test_attach_refuses_a_layout_and_changes_nothing(changes, message, tmp_path):
    from paddleformers.trainer.trainer_utils import ShardingOption

    model = build("qwen2_moe", fd_fallback="fd_fallback" in message)
    trainer = trainer_for(accelerate(model), arguments(tmp_path))
    stages = [ShardingOption(stage) for stage in changes.get("sharding", ["stage1"])]
    vars(trainer.args).update(changes, sharding=stages)
    callbacks, state = list(trainer.callback_handler.callbacks), state_of(trainer.model)
    with pytest.raises((NotImplementedError, ValueError), match=message):
        attach(trainer)
    assert trainer.callback_handler.callbacks == callbacks
    assert_all_close(state_of(trainer.model), state, 0)
