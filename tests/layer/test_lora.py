"""LoRA on the fused experts, against the float64 reference on merged weights."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from support import Backend, Case, assert_close, static_program, to_float64

from paddle_moe import MoE, SharedExpertOptions, add_lora, fmoe, merge_lora, parallel

SCALE = 1.5
CPU = Backend("cpu", "float32")


class LoraCase(Case):
    """Its adapters are random, and change each matrix by about its own size."""

    def __init__(self, backend, *args, rank=8, **kwargs):
        super().__init__(backend, *args, **kwargs)
        self.base = dict(self.parameters)
        add_lora(self.moe, rank, scale=SCALE)
        self.moe.router.weight.trainable = True
        for name, factor in self.moe.experts.named_parameters():
            if "lora" in name:
                values = self.random(factor.shape, factor.shape[1] ** -0.5 * 0.7)
                factor.copy_(values.astype(factor.dtype), True)
                self.parameters[name] = factor

    def factors(self, product):
        return (to_float64(self.parameters[f"{product}_lora.{name}"]) for name in "ab")

    def weights(self):
        weights = {name: to_float64(value) for name, value in self.base.items()}
        for product in ("up", "down"):
            a, b = self.factors(product)
            weights[f"{product}_weight"] += SCALE * a @ b
        return weights

    def expected(self):
        out = super().expected()
        for product in ("up", "down"):
            (a, b), grad = self.factors(product), SCALE * out[f"{product}_weight"]
            out[f"{product}_lora.a"] = grad @ b.swapaxes(1, 2)
            out[f"{product}_lora.b"] = a.swapaxes(1, 2) @ grad
        return out


@pytest.mark.parametrize(
    ("tokens", "sizes", "rank", "arguments"),
    [
        pytest.param(300, (136, 72, 8, 2), 16, {}, id="gated"),
        pytest.param(300, (136, 72, 8, 2), 8, {"activation": "gelu", "bias": True}, id="biased"),
        pytest.param(40, (33, 17, 5, 2), 3, {"bias": True}, id="odd widths"),
        pytest.param(40, (32, 48, 8, 2), 4, {}, id="a rank that TMA cannot load"),
        pytest.param(1100, (264, 328, 16, 2), 72, {}, id="a rank of two steps"),
        pytest.param(700, (264, 136, 3, 2), 40, {}, id="a rank of two narrow tiles"),
        pytest.param(3000, (584, 72, 3, 2), 16, {}, id="groups of several chunks and slices"),
        pytest.param(2100, (640, 256, 16, 4), 16, {}, id="several waves of tiles"),
        pytest.param(2, (32, 48, 8, 2), 8, {}, id="empty experts"),
        pytest.param(0, (32, 48, 8, 2), 8, {}, id="no tokens"),
    ],
)
def test_output_and_gradients(backend, tokens, sizes, rank, arguments):
    case = LoraCase(backend, tokens, sizes, rank=rank, **arguments)
    results = case.step()
    assert len(results) == 7
    case.check(results)
    assert all(p.grad is None for name, p in case.base.items() if name != "router")


@pytest.mark.parametrize("only", ["up_lora.a", "up_lora.b", "down_lora.a", "down_lora.b"])
def test_any_one_factor_trains_alone(plain_backend, only):
    case = LoraCase(plain_backend)
    case.x.stop_gradient = True
    for name, parameter in case.parameters.items():
        parameter.trainable = name == only
    case.check(case.step())


@pytest.mark.parametrize("way", ["eval", "thawed", "recompute", "main_grad", "whole", "bytecode"])
@pytest.mark.parametrize("bias", [False, True])
def test_other_ways_of_running(plain_backend, way, bias):
    case, layer = LoraCase(plain_backend, bias=bias), None
    if way == "eval":  # The backward pass then works out again what was not kept.
        case.moe.eval()
    elif way == "thawed":
        for parameter in case.base.values():
            parameter.trainable = True
    elif way == "recompute":
        layer = lambda x: recompute(case.moe, x, preserve_rng_state=False)  # noqa: E731
    elif way == "main_grad":
        mix_precision_utils.MixPrecisionLayer(case.moe, "bfloat16")
    else:
        paddle.jit.to_static(case.moe, full_graph=way == "whole")
    results = case.step(layer)
    if way == "main_grad":
        results |= {name: p.main_grad for name, p in case.parameters.items() if p.trainable}
    case.check(results)


def test_tracing_layers_of_several_sizes(plain_backend):
    for size in (8, 16, 24, 32):
        case = LoraCase(plain_backend, size, (size, size + 8, size // 2, 2), bias=False)
        case.check(case.step(paddle.jit.to_static(case.moe, full_graph=False)))


def test_a_saved_model_keeps_its_adapters(plain_backend, tmp_path):
    case, path = LoraCase(plain_backend), str(tmp_path / "moe")
    paddle.jit.save(case.moe, path, input_spec=[paddle.static.InputSpec([None, 32])])
    assert_close(paddle.jit.load(path)(case.x), case.expected()["y"], 1e-5)


def test_it_starts_as_the_identity_and_only_adapters_train(device):
    model = nn.Sequential(nn.Linear(16, 16), MoE(16, 24, 4, 2, shared=SharedExpertOptions(8)))
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal((9, 16), "float32"))
    before = model(x).numpy()
    assert add_lora(model, 4) is model
    assert_array_equal(model(x).numpy(), before)
    assert [name for name, p in model.named_parameters() if p.trainable] == [
        f"1.{owner}.{product}_lora.{factor}"
        for owner in ("experts", "shared.expert")
        for product in ("up", "down")
        for factor in "ab"
    ]


def test_a_global_initializer_does_not_reach_the_adapters():
    moe, x = MoE(16, 24, 4, 2), paddle.randn([9, 16])
    before = moe(x).numpy()
    nn.initializer.set_global_initializer(nn.initializer.Constant(1))
    try:
        add_lora(moe, 4)
    finally:
        nn.initializer.set_global_initializer(None)
    assert_array_equal(moe(x).numpy(), before)
    assert len(np.unique(moe.experts.up_lora.a.numpy())) > 1


def test_merging_gives_the_adapted_weights_under_the_old_keys(backend):
    case = LoraCase(backend, bias=True)
    weights, expected = case.weights(), case.expected()["y"]
    assert merge_lora(case.moe) is case.moe
    assert case.moe.state_dict().keys() == MoE(32, 48, 6, 2, bias=True).state_dict().keys()
    for name, parameter in case.base.items():
        assert_close(parameter, weights[name], backend.tolerance / 2, name)
    assert_close(case.moe(case.x), expected, backend.tolerance)
    assert_close(add_lora(case.moe, 2)(case.x), expected, backend.tolerance)


def test_traces_follow_the_adapters_or_warn():
    case = LoraCase(CPU)
    expected = case.expected()["y"]
    traced = paddle.jit.to_static(lambda x: case.moe(x), full_graph=False)
    assert_close(traced(case.x), expected, 1e-5)
    merge_lora(case.moe)
    assert_close(traced(case.x), expected, 1e-5)
    paddle.jit.to_static(case.moe, full_graph=True)(case.x)
    with pytest.warns(UserWarning, match="trace the model again"):
        add_lora(case.moe)


def test_a_checkpoint_of_the_adapters_alone_brings_their_scale(tmp_path):
    case, fresh = LoraCase(CPU), Case(CPU)
    parallel.save_checkpoint(tmp_path, case.moe, skip_frozen=True)
    assert "up_weight" not in (tmp_path / "checkpoint.json").read_text()
    add_lora(fresh.moe, 8)
    with pytest.raises(parallel.CheckpointError, match=r"lacks model/experts\.up_weight"):
        parallel.load_checkpoint(tmp_path, fresh.moe)
    parallel.load_checkpoint(tmp_path, fresh.moe, skip_frozen=True)
    assert_close(fresh.moe(case.x), case.expected()["y"], 1e-5)
    with pytest.raises(parallel.CheckpointError, match="has shape"):
        parallel.load_checkpoint(tmp_path, add_lora(Case(CPU).moe, 4), skip_frozen=True)
    with pytest.raises(parallel.CheckpointError, match="no place"):
        parallel.load_checkpoint(tmp_path, Case(CPU).moe, skip_frozen=True)


def test_fmoes_adapters_are_averaged_where_their_weights_are():
    layer = add_lora(fmoe.FMoETransformerMLP(4, 8, 8, expert_dp_comm="dp"), 2)
    assert {parameter.dp_comm for parameter in layer.experts.parameters()} == {"dp"}


def with_a_shared_weight():
    second = MoE(8, 8, 2, 1)
    second.experts.down_weight = (first := MoE(8, 8, 2, 1)).experts.down_weight
    return nn.LayerList([first, second])


@pytest.mark.parametrize(
    ("other", "arguments", "error", "message"),
    [
        (nn.Tanh, {"rank": 0}, ValueError, "rank must be between"),
        (nn.Tanh, {"rank": 2.0}, TypeError, "rank must be an integer"),
        (nn.Tanh, {"rank": 9}, ValueError, r"rank must be at most 8, .* of model\.0\.experts"),
        (nn.Tanh, {"scale": 0}, ValueError, "scale must be positive"),
        (nn.Tanh, {"scale": np.nan}, ValueError, "scale must be finite"),
        (lambda: add_lora(MoE(8, 8, 2, 1)), {}, ValueError, "adapters already"),
        (lambda: MoE(8, 8, 2, 1, experts=lambda _: nn.Linear(8, 8)), {}, TypeError, "ExpertList"),
        (lambda: fmoe.FMoETransformerMLP(2, 8, 8, paddle.tanh), {}, TypeError, "only fused"),
        (with_a_shared_weight, {}, ValueError, "share a weight"),
    ],
)
def test_a_refusal_changes_nothing(other, arguments, error, message):
    model = nn.LayerList([MoE(8, 8, 2, 1), other()])
    with pytest.raises(error, match=message):
        add_lora(model, **arguments)
    assert [parameter.trainable for parameter in model[0].parameters()] == [True] * 3


def test_models_and_modes_that_cannot_be_adapted():
    with pytest.raises(ValueError, match=r"has no paddle_moe\.Experts"):
        add_lora(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="has no adapters"):
        merge_lora(MoE(8, 8, 2, 1))
    with pytest.raises(ValueError, match="call add_lora first"):
        add_lora(mix_precision_utils.MixPrecisionLayer(MoE(8, 8, 2, 1), "bfloat16"))
    with static_program("cpu"), pytest.raises(RuntimeError, match="dygraph"):
        add_lora(MoE(8, 8, 2, 1))


def test_adapters_that_diverged_do_not_spoil_the_weights():
    case = LoraCase(CPU)
    before = case.base["up_weight"].numpy()
    case.moe.experts.down_lora.b.set_value(np.full((6, 8, 32), np.nan, "float32"))
    with pytest.raises(ValueError, match="NaN"):
        merge_lora(case.moe)
    assert_array_equal(case.base["up_weight"].numpy(), before)
