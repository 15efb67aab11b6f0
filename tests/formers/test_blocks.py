"""Accelerated models against stock ones: results, gradients, state and refusals."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
from support import assert_close, to_float64
from tiny import (
    FAMILIES,
    assert_all_close,
    auxiliary_gradients,
    build,
    gradients_from,
    logits_of,
    needs_paddleformers,
    with_lora,
)

from paddle_moe.paddleformers import accelerate

pytestmark = needs_paddleformers
STACKABLE = ["qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe"]
# ERNIE's stock block has no CPU kernels. test_export.py compares it with Transformers.
FORMS = [(family, {}) for family in FAMILIES if family != "ernie4_5_moe"]
FORMS += [(family, {"fd_fallback": True}) for family in STACKABLE]
FORMS += [
    ("qwen3_moe", {"num_experts_per_tok": 3, "norm_topk_prob": False}),
    ("qwen3_moe", {"moe_subbatch_token_num_before_dispatch": 13}),
    ("glm4_moe", {"n_group": 1, "norm_topk_prob": False}),
    ("deepseek_v3", {"scoring_func": "softmax", "topk_method": "greedy"}),  # It ignores both.
]


def gradients_of(model):
    """An expert without tokens has none in some stock blocks, and zeros in ours."""
    return {
        key: np.zeros(p.shape) if p.grad is None else to_float64(p.grad)
        for key, p in model.named_parameters()
    }


def logits_and_gradients(model):
    logits = logits_of(model)
    (logits * paddle.arange(64, dtype="float32").sin()).sum().backward()
    return {"logits": to_float64(logits), **gradients_of(model)}


@pytest.mark.parametrize(("family", "settings"), FORMS, ids=str)
def test_logits_and_gradients_are_the_stock_models(family, settings):
    expected = logits_and_gradients(build(family, **settings))
    model = accelerate(build(family, **settings))
    assert_all_close(logits_and_gradients(model), expected, 1e-5)
    model.eval()
    assert_close(logits_of(model), expected["logits"], 1e-5)


def test_gpt_oss_clamps_alike():
    x = 30 * paddle.randn([2, 5, 32])
    expected, _ = build("gpt_oss").model.layers[0].mlp(x)
    actual, _ = accelerate(build("gpt_oss")).model.layers[0].mlp(x)
    assert_close(actual, to_float64(expected), 1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_experts_of_another_type_than_the_float32_gate(family):
    block, x = accelerate(build(family)).model.layers[1].mlp, paddle.randn([2, 5, 32])
    expected = to_float64(block(x))
    for part in set(block.children()) - {block.gate}:
        part.to(dtype="float64")
    y = block(x.astype("float64"))
    assert y.dtype == paddle.float64
    assert_close(y, expected, 1e-5)


def test_gpt_oss_with_experts_of_another_type_than_the_router():
    block, x = accelerate(build("gpt_oss")).model.layers[1].mlp, paddle.randn([2, 5, 32])
    expected = to_float64(block(x)[0])
    block.experts.to(dtype="float64")
    assert_close(block(x.astype("float64"))[0], expected, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_dict_has_the_same_tensors_under_the_same_keys(family):
    def identities():
        sharded = {key: w.local_tensor for key, w in model.sharded_state_dict().items()}
        states = model.state_dict(), dict(model.named_parameters()), sharded
        return [[(key, id(tensor)) for key, tensor in state.items()] for state in states]

    model = build(family)
    before, stock = identities(), model.model.layers[1].mlp
    assert accelerate(model) is model
    assert model.model.layers[1].mlp is not stock
    assert identities() == before


def test_a_copy_has_its_own_state():
    model = accelerate(build("deepseek_v3"))
    expected, twin = to_float64(logits_of(model)), copy.deepcopy(model)
    model.model.layers[1].mlp.gate.e_score_correction_bias[0] = 9.0
    assert not np.allclose(to_float64(logits_of(model)), expected)
    assert_close(logits_of(twin), expected, 0)


def test_one_layer_keeps_its_mode():
    layer = build("qwen3_moe").model.layers[0]
    layer.eval()
    assert not any(part.training for part in accelerate(layer).sublayers())


@pytest.mark.parametrize(
    "weights", [(0.1, 0, 0), (0, 0.1, 0), (0.001, 0, 0.1)], ids=["balance", "z", "orthogonal"]
)
def test_ernie_keeps_its_auxiliary_losses(weights):
    names = "router_aux_loss_coef", "router_z_loss_coef", "moe_orthogonal_loss_lambda"
    model = build("ernie4_5_moe", **dict(zip(names, weights, strict=True)))
    stock = model.model.layers[1].mlp

    def stock_loss(x):  # With fewer tokens than experts, it needs one GPU kernel only.
        logits = x @ stock.gate.weight
        return stock._calc_router_loss(None, logits, stock.gate.act(logits), 8, False, 1)

    x = paddle.randn([7, 32])
    with mock.patch(
        "paddleformers.nn.moe.topk_gate.int_bincount",
        lambda ids, _, size, dtype: paddle.bincount(ids, minlength=size),
    ):
        expected = gradients_from(stock_loss, stock.gate.weight, x)
    block = accelerate(model).model.layers[1].mlp
    assert_all_close(auxiliary_gradients(block, block.gate.weight, x), expected, 1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", "ernie4_5_moe"])
def test_balance_loss_takes_the_place_of_the_stock_losses(family):
    model = build(family, moe_use_aux_free=False)
    block, x = accelerate(model, balance_loss=0.3).model.layers[1].mlp, paddle.randn([20, 32])

    def loss(x):
        probabilities = paddle.nn.functional.softmax(x @ block.gate.weight)
        load = np.bincount(probabilities.topk(2)[1].numpy().ravel(), minlength=8) / 40
        return 0.3 * 8 * (paddle.to_tensor(load, "float32") * probabilities.mean(0)).sum()

    expected = gradients_from(loss, block.gate.weight, x)
    assert_all_close(auxiliary_gradients(block, block.gate.weight, x), expected, 1e-5)


def test_lora_beside_the_routed_experts_trains_as_on_the_stock_model():
    targets = ".*o_proj", ".*shared_expert.*_proj"
    expected = logits_and_gradients(with_lora(build("qwen2_moe"), *targets))
    actual = logits_and_gradients(with_lora(accelerate(build("qwen2_moe")), *targets))
    assert_all_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("stacked", "target"), [(False, ".*down_proj"), (True, ".*experts"), (False, r".*\.gate")]
)
def test_lora_on_the_routed_experts_or_the_gate_raises_in_either_order(stacked, target):
    with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp: .*LoRA"):
        accelerate(with_lora(build("qwen3_moe", fd_fallback=stacked), target))
    with pytest.raises((NotImplementedError, ValueError), match="LoRA"):
        logits_of(with_lora(accelerate(build("qwen3_moe", fd_fallback=stacked)), target))


def assert_refused(model, kind, message, **options):
    before = model.sublayers()
    with pytest.raises(kind, match=message):
        accelerate(model, **options)
    assert model.sublayers() == before


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("qwen3_moe", "hidden_act", "gelu"),
        ("qwen3_moe", "mlp_bias", True),
        ("ernie4_5_moe", "moe_capacity", [8, 2, 8]),
        ("ernie4_5_moe", "moe_dropout_prob", 0.1),
        ("ernie4_5_moe", "moe_group_experts", True),
        ("ernie4_5_moe", "scoring_func", "sigmoid"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(family, name, value):
    assert_refused(build(family, **{name: value}), ValueError, rf"model\.layers\.\d\.mlp: {name}")


def test_an_unknown_block_is_named():
    model = build("qwen3_moe")
    block = model.model.layers[1].mlp
    block.__class__ = type("Variant", (type(block),), {})
    assert_refused(model, TypeError, r"model\.layers\.1\.mlp: .*Variant is an unknown MoE block")


def test_an_unknown_tensor_is_named():
    model = build("qwen3_moe")
    model.model.layers[1].mlp.extra = paddle.nn.Linear(1, 1, bias_attr=False)
    assert_refused(model, ValueError, r"extra\.weight")


@pytest.mark.parametrize("part", ["", ".gate", ".experts.3", ".experts.3.down_proj"])
def test_a_hook_is_never_skipped(part):
    model = build("qwen3_moe")
    hooked = dict(model.named_sublayers())[f"model.layers.1.mlp{part}"]
    hooked.register_forward_pre_hook(lambda *_: None)
    assert_refused(model, NotImplementedError, "hook")


@pytest.mark.parametrize("name", ["tensor_model_parallel_size", "pipeline_model_parallel_size"])
def test_a_split_model_is_refused(name):
    model = build("qwen3_moe")
    setattr(model.config, name, 2)
    assert_refused(model, NotImplementedError, name)


def test_bad_arguments():
    model = build("qwen3_moe")
    with pytest.raises(TypeError, match="model must be"):
        accelerate("qwen3")
    assert_refused(model, ValueError, "balance_loss must be", balance_loss=-1)
    assert_refused(model.model.layers[0].mlp, ValueError, "no MoE block among its sublayers")
    with mock.patch("importlib.metadata.version", return_value="1.20.0"):
        assert_refused(model, NotImplementedError, r"must be release 1\.2, got 1\.20")
    assert_refused(accelerate(model), ValueError, "accelerated already")


def test_importing_the_package_leaves_paddleformers_alone():
    check = "import sys, paddle_moe; paddle_moe.paddleformers; exit('paddleformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)
