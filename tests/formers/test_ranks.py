"""The stock Trainer on two and four ranks, against one process."""

import functools

import numpy as np
import paddle
import pytest
from layouts import FORMS, MICRO_BATCHES, SETTINGS, SHARDED, SPREAD, attached, share_of, start_rank
from support import assert_close, to_float64
from support.ranks import on_ranks
from tiny import (
    MASTER_GRADIENTS,
    Texts,
    arguments,
    assert_all_close,
    auxiliary_gradients,
    build,
    gradients_from,
    needs_paddleformers,
    trained,
)

from paddle_moe import parallel
from paddle_moe.paddleformers import accelerate

pytestmark = needs_paddleformers


def train_forms(folder, layout, names):
    args = start_rank(folder, layout)
    with pytest.raises(ValueError, match="accelerated PaddleFormers model stay"):
        parallel.rebalance(attached(FORMS[names[0]].model(), args).model, None)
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


SOME = ["deepseek_v3", "gpt_oss", "ernie4_5_moe"]
LAYOUTS = {
    "data-parallel": (2, {"sharding": ""}, SOME),
    "data-parallel-master-gradients": (2, {"sharding": "", **MASTER_GRADIENTS}, ["gpt_oss"]),
    "sharding": (2, SHARDED, SOME),
    "overlap": (2, SPREAD | {"stage1_overlap": True}, ["gpt_oss"]),
    "two-expert-ranks": (2, SPREAD, list(FORMS)),
    "two-by-two": (4, SPREAD, SOME),
    "four-expert-ranks": (4, SPREAD | {"expert_model_parallel_size": 4}, ["deepseek_v3"]),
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
            share = share_of(
                expected["updates"], rank, settings.get("expert_model_parallel_size", 1)
            )
            assert_all_close(result[name]["updates"], share, 1e-4)


def train_built_first(folder):
    model = FORMS["qwen3_moe"].model()
    assert model.model.layers[0].mlp.is_whole
    return trained(attached(model, start_rank(folder, SPREAD)))["updates"]


def test_a_model_that_is_built_before_the_arguments_is_spread_too(in_one_process, tmp_path):
    for rank, updates in enumerate(on_ranks(2, train_built_first, tmp_path, shim=True)):
        assert_all_close(updates, share_of(in_one_process("qwen3_moe")["updates"], rank, 2), 1e-4)


def evaluate(args):
    trainer = attached(FORMS["gpt_oss"].model(), args, prediction_loss_only=True)
    return trainer.evaluate(Texts())["eval_loss"]


def evaluate_spread(folder):
    return evaluate(start_rank(folder, SPREAD))


def test_spread_experts_evaluate_as_one_process(tmp_path):
    expected = evaluate(arguments(tmp_path))
    assert on_ranks(2, evaluate_spread, tmp_path, shim=True) == pytest.approx(2 * [expected], 1e-5)


def compare_spread_gates(folder):
    """Those blocks cannot run without DeepEP, but their gates can."""
    start_rank(folder, SPREAD)
    x, weight = paddle.randn([3, 5, 32]), 0.3
    for name in ("qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe-unified"):
        form = FORMS[name]
        model = build(form.family, router_aux_loss_coef=weight, seq_length=7, **dict(form.settings))
        gate = model.model.layers[1].mlp.gate
        results = gate(x)
        scores = results[0 if len(results) == 4 else 3]
        expected = gradients_from(lambda x, gate=gate: weight * gate(x)[-2], gate.weight, x)

        block = accelerate(model).model.layers[1].mlp
        with pytest.raises(RuntimeError, match=r"attach\(trainer\)"):
            block(x)
        ids, ours, _ = block.gate(x)
        dense = paddle.zeros([3, 5, 8]).put_along_axis(ids.astype("int64"), ours, axis=-1)
        assert_close(dense.reshape([-1, 8]), to_float64(scores), 1e-5, name)
        actual = auxiliary_gradients(lambda x, gate=block.gate: gate(x).scores, gate.weight, x)
        assert_all_close(actual, expected, 1e-5)


def test_the_stock_blocks_for_spread_experts_keep_their_scores_and_loss(tmp_path):
    on_ranks(2, compare_spread_gates, tmp_path, shim=True)
