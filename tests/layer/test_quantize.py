"""Quantised experts, against the float64 reference on the weights that their tiles stand for."""

import copy
import hashlib
import sys

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle import inference, nn
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from support import (
    TOLERANCES,
    Backend,
    assert_close,
    captured_step,
    static_program,
    to_float64,
    to_tensor,
)
from support.quantized import FORMATS, QuantizedCase, matrices_of

import reference
from paddle_moe import (
    Experts,
    MoE,
    SharedExpertOptions,
    add_lora,
    fmoe,
    merge_lora,
    parallel,
    quantize,
)
from paddle_moe._paddle.tensors import adopt_values, dtype_name

CPU = Backend("cpu", "float32")
every_format = pytest.mark.parametrize("format", FORMATS)


@every_format
@pytest.mark.parametrize(
    ("tokens", "sizes", "arguments"),
    [
        pytest.param(1, (192, 64, 8, 6), {}, id="one token"),
        pytest.param(20, (128, 192, 8, 2), {"bias": True}, id="a few rows each"),
        pytest.param(20, (64, 64, 8, 2), {"rank": 3}, id="a few rows, and adapters"),
        pytest.param(90, (64, 64, 8, 2), {"activation": "gelu", "rank": 8}, id="some rows each"),
        pytest.param(400, (320, 192, 5, 2), {"bias": True}, id="several tiles"),
        pytest.param(400, (64, 320, 5, 2), {"activation": "gelu", "bias": True}, id="not gated"),
        pytest.param(400, (320, 192, 5, 2), {"rank": 24}, id="many rows, and adapters"),
        pytest.param(0, (64, 64, 8, 2), {}, id="no tokens"),
    ],
)
def test_output_and_gradients(backend, format, tokens, sizes, arguments):
    case = QuantizedCase(backend, format, tokens, sizes, **arguments)
    if (
        tokens == 1
    ):  # A random one can leave the router's gradient, a difference, all but cancelled.
        case.y_grad = to_tensor(case.expected()["y"], backend.dtype)
    results = case.step()
    assert len(results) >= 3
    case.check(results)


@pytest.mark.parametrize("gemm", ["auto", "portable"])
@pytest.mark.parametrize(
    ("format", "tokens", "sizes"),
    [
        ("int4", 150, (128, 64, 160, 4)),
        ("int8", 1500, (128, 64, 160, 4)),
        ("mxfp4", 6000, (192, 64, 8, 4)),
        ("fp8", 2, (2048, 128, 4, 2)),
        ("fp8", 200, (2048, 128, 4, 2)),
    ],
)
def test_many_experts_tiles_or_steps_repeat(gpu, gemm, format, tokens, sizes):
    rank = 40 if format == "mxfp4" else 0
    case = QuantizedCase(Backend("gpu", "bfloat16", gemm), format, tokens, sizes, rank)
    case.check(first := case.step())
    first = {name: to_float64(value) for name, value in first.items()}
    for name, value in case.step().items():
        assert_array_equal(to_float64(value), first[name], name)


@pytest.mark.parametrize(
    ("format", "low", "high", "bits"),
    [
        ("fp8", 0.025, 0.028, 8.03125),
        ("int8", 0.005, 0.0062, 8.25),
        ("int4", 0.08, 0.092, 4.25),  # Without a choice of scales, 0.096.
        ("mxfp4", 0.1, 0.113, 4.25),
    ],
)
def test_the_error_and_size_of_normal_weights(format, low, high, bits):
    case = QuantizedCase(CPU, format, 1, (256, 192, 2, 1))
    for name, values in case.matrices.items():
        error = np.linalg.norm(values - case.original[name]) / np.linalg.norm(values)
        assert low < error < high
        assert (
            8 * case.moe.state_dict()[f"experts.{name}_{format}"].numpy().size == bits * values.size
        )


@every_format
def test_zeros_and_weights_of_very_different_sizes(format):
    experts = Experts(128, 128, 5)
    sizes = np.array([0, 1e-30, 1e-3, 1, 1e4])[:, None, None]
    values = sizes * np.random.default_rng(0).uniform(-5, 5, (5, 128, 256))
    values[..., 128:] /= 1000  # The up half has scales of its own.
    experts.up_weight.set_value(values.astype("float32"))
    rounded = matrices_of(quantize(experts, format))["up_weight"]
    for actual, wanted in zip(np.split(rounded, 2, -1), np.split(values, 2, -1), strict=True):
        for expert in range(5):
            assert_close(actual[expert], wanted[expert], 0.13, f"expert {expert}")


@pytest.mark.parametrize(
    ("format", "digest"),
    [
        ("fp8", "56b0a5d954a0"),
        ("int8", "860c67de4337"),
        ("int4", "1a121078311e"),
        ("mxfp4", "3f60e5f7fac3"),
    ],
)
def test_saved_bytes_keep_their_meaning(backend, format, digest):
    """Every code, under random scales. The digest pins what the test's own reader makes of them."""
    case = QuantizedCase(backend, format, 30, (128, 64, 2, 2))
    state, num_codes = case.moe.experts.state_dict(), 4096 if format.endswith("8") else 2048
    for name, tiles in state.items():
        stream = hashlib.shake_128(name.encode()).digest(tiles.numpy().size)
        values = np.frombuffer(stream, "uint8").reshape(tiles.shape).copy()
        scales = values[..., num_codes:]
        if format == "mxfp4":
            scales[:] = 120 + scales % 4
        else:
            step, exponent = {"fp8": (4, 0x3A), "int8": (2, 0x3A), "int4": (2, 0x3C)}[format]
            scales[..., step - 1 :: step] = scales[..., step - 1 :: step] & 0x80 | exponent
        tiles.copy_(paddle.to_tensor(values.view(dtype_name(tiles))), True)
    case.matrices = matrices_of(case.moe.experts)
    assert_close(case.moe(case.x), case.expected()["y"], backend.tolerance)
    weights = np.ascontiguousarray(case.matrices["up_weight"] + 0.0)
    assert hashlib.sha256(weights).hexdigest()[:12] == digest


@every_format
@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_inputs_of_very_different_sizes(gpu, format, tokens, size):
    """The kernels move powers of two between the codes, the rows and the sums."""
    case = QuantizedCase(Backend("gpu", "bfloat16"), format, tokens, (128, 64, 2, 1))
    case.x = case.random(case.x.shape, size)
    ids, scores = np.zeros((tokens, 1), int), np.ones((tokens, 1))
    x = to_float64(case.x)
    with np.errstate(over="ignore"):
        expected = reference.experts(x, ids, scores, case.matrices, x, "swiglu")["y"]
    y = case.moe.experts(case.x, to_tensor(ids), to_tensor(scores, "float32"))
    assert_close(y, expected, case.backend.tolerance)


@pytest.mark.parametrize("way", ["eval", "recompute", "main_grad", "whole", "bytecode", "copy"])
@pytest.mark.parametrize("rank", [0, 4])
def test_other_ways_of_running(plain_backend, way, rank):
    case, layer = QuantizedCase(plain_backend, "int4", rank=rank), None
    if way == "eval":
        case.moe.eval()
    elif way == "recompute":
        layer = lambda x: recompute(case.moe, x, preserve_rng_state=False)  # noqa: E731
    elif way == "main_grad":
        mix_precision_utils.MixPrecisionLayer(case.moe, "bfloat16")
    elif way == "copy":
        return assert_close(copy.deepcopy(case.moe)(case.x), case.expected()["y"], 1e-5)
    else:
        paddle.jit.to_static(case.moe, full_graph=way == "whole")
    results = case.step(layer)
    if way == "main_grad":
        results |= {name: p.main_grad for name, p in case.parameters.items() if p.trainable}
    case.check(results)


@pytest.mark.parametrize(
    ("format", "arguments"),
    [("fp8", {}), ("int8", {"bias": True}), ("int4", {"rank": 4}), ("mxfp4", {"bias": True})],
)
def test_a_saved_model_runs_in_jit_load_and_inference(plain_backend, tmp_path, format, arguments):
    case, path = QuantizedCase(plain_backend, format, **arguments), str(tmp_path / "moe")
    paddle.jit.save(case.moe, path, input_spec=[paddle.static.InputSpec([None, 128])])
    expected = case.expected()["y"]
    assert_close(paddle.jit.load(path)(case.x), expected, 1e-5)
    assert (tmp_path / "moe.pdiparams").stat().st_size < 1.5 * 6 * 3 * 128 * 64

    (program,) = [*tmp_path.glob("moe.json"), *tmp_path.glob("moe.pdmodel")]
    config = inference.Config(str(program), f"{path}.pdiparams")
    config.disable_glog_info()
    if plain_backend.device == "gpu":
        config.enable_use_gpu(64, 0)
    predictor = inference.create_predictor(config)
    predictor.get_input_handle(*predictor.get_input_names()).copy_from_cpu(case.x.numpy())
    predictor.run()
    y = predictor.get_output_handle(*predictor.get_output_names()).copy_to_cpu()
    assert_close(y, expected, 1e-5)


@pytest.mark.parametrize("tokens", [4, 300])
def test_a_step_replays_from_a_cuda_graph_with_new_routing(gpu, tokens):
    case = QuantizedCase(Backend("gpu", "bfloat16"), "mxfp4", tokens)
    with captured_step(case) as (graph, results):
        with paddle.no_grad():
            case.x.copy_(case.random(case.x.shape), True)
        graph.replay()
        case.check(results)


def test_a_cast_of_the_model_leaves_the_tiles_alone():
    case = QuantizedCase(CPU, "int4", sizes=(128, 64, 2, 2))
    model = nn.Sequential(case.moe)
    model.to(dtype="bfloat16")
    assert dtype_name(case.moe.router.weight) == "bfloat16"
    case.x = case.x.astype("bfloat16")
    assert_close(model(case.x), case.expected()["y"], TOLERANCES["bfloat16"])


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_auto_cast_and_a_move_to_the_cpu(gpu, level):
    case = QuantizedCase(Backend("gpu", "float32"), "fp8", sizes=(128, 64, 2, 2), rank=8)
    for tensor in (case.x, *case.parameters.values()):  # So that the casts change nothing.
        tensor.copy_(to_tensor(to_float64(to_tensor(tensor.numpy(), "bfloat16")), "float32"), True)
    if level == "O2":
        paddle.amp.decorate(case.moe, level=level, dtype="bfloat16")
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        y = case.moe(case.x)
    assert dtype_name(y) == "bfloat16"
    assert_close(y, case.expected()["y"], TOLERANCES["bfloat16"])
    case.moe.to(device="cpu")
    assert all(tensor.place.is_cpu_place() for tensor in case.moe.state_dict().values())


@every_format
def test_a_state_dict_loads_into_its_own_format_only(format, tmp_path):
    case, path = QuantizedCase(CPU, format), str(tmp_path / "state")
    paddle.save(case.moe.state_dict(), path)
    fresh = quantize(MoE(128, 64, 6, 2), format)
    assert fresh.set_state_dict(paddle.load(path)) == ([], [])
    assert_close(fresh(case.x), case.expected()["y"], 1e-5)
    other = quantize(MoE(128, 64, 6, 2), FORMATS[FORMATS.index(format) - 1])
    for state, layer in [(fresh, other), (fresh, MoE(128, 64, 6, 2)), (MoE(128, 64, 6, 2), fresh)]:
        with pytest.raises(ValueError, match="state_dict holds up_weight"):
            layer.set_state_dict(state.state_dict())


def test_a_checkpoint_loads_into_a_model_that_never_had_weights(tmp_path):
    case = QuantizedCase(CPU, "mxfp4")
    parallel.save_checkpoint(tmp_path, case.moe)
    with paddle.LazyGuard():
        fresh = MoE(128, 64, 6, 2)
    quantize(fresh, "mxfp4")
    assert np.isnan(fresh.experts(case.x, *case.moe.router(case.x)[:2]).numpy()).all()
    parallel.load_checkpoint(tmp_path, fresh)
    assert_close(fresh(case.x), case.expected()["y"], 1e-5)
    with pytest.raises(parallel.CheckpointError, match=r"weight_int4|weight_mxfp4"):
        parallel.load_checkpoint(tmp_path, quantize(MoE(128, 64, 6, 2), "int4"))


def test_adapters_train_save_alone_and_fit_the_unquantized_model(tmp_path):
    case = QuantizedCase(CPU, "int4", rank=4)
    optimizer = paddle.optimizer.Adam(0.01, parameters=case.moe.parameters())
    losses = []
    for _ in range(10):
        (loss := case.moe(case.x).square().mean()).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    assert_array_equal(matrices_of(case.moe.experts)["up_weight"], case.matrices["up_weight"])

    parallel.save_checkpoint(tmp_path, case.moe, skip_frozen=True)
    assert "up_weight" not in (tmp_path / "checkpoint.json").read_text()
    with pytest.raises(ValueError, match="is quantised, and rounding would lose"):
        merge_lora(case.moe)
    plain = add_lora(MoE(128, 64, 6, 2), 4)
    parallel.load_checkpoint(tmp_path, plain, skip_frozen=True)
    assert_array_equal(plain.experts.up_lora.b.numpy(), case.moe.experts.up_lora.b.numpy())


@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="its jit.load gives no gradients")
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_loaded_program_trains_its_other_parameters(format, tmp_path):
    moe, x = quantize(MoE(64, 64, 4, 2), format), paddle.randn([9, 64])
    paddle.jit.save(moe, path := str(tmp_path / "moe"), [paddle.static.InputSpec([None, 64])])
    loaded = paddle.jit.load(path)
    loaded.train()
    for model in (moe, loaded):
        model(x).square().sum().backward()
        paddle.optimizer.SGD(0.1, model.parameters()).step()
    assert_close(loaded(x), to_float64(moe(x)), 1e-5)


def test_the_quantised_weights_cannot_be_trained():
    case = QuantizedCase(CPU, "fp8")
    assert [name for name, _ in case.moe.named_parameters()] == ["router.weight"]
    with pytest.raises(AttributeError, match=r"quantised to fp8.* add_lora"):
        case.moe.experts.up_weight.trainable = True
    with pytest.raises(AttributeError, match="quantised to fp8"):
        case.moe.experts.up_weight = Experts(128, 64, 6).up_weight
    case.moe.state_dict()["experts.down_weight_fp8"].trainable = True
    with pytest.raises(RuntimeError, match=r"quantised to fp8.* add_lora"):
        case.moe(case.x)


def test_a_shared_expert_and_earlier_adapters():
    moe = add_lora(MoE(64, 64, 2, 1, shared=SharedExpertOptions(128)))
    assert quantize(moe, "int8") is moe
    assert moe.experts.up_lora is not None
    assert "format=int8" in str(moe)
    x = np.random.default_rng(0).standard_normal((9, 64), "float32")
    weights, ones = matrices_of(moe.shared.expert), np.ones((9, 1), int)
    expected = reference.experts(x.astype(float), 0 * ones, 1.0 * ones, weights, x, "swiglu")
    assert_close(moe.shared(to_tensor(x), None), expected["y"], 1e-5)


@pytest.mark.skipif(
    paddle.__version__.startswith("2.") and sys.version_info >= (3, 12), reason="no bytecode tracer"
)
def test_a_trace_follows_or_warns():
    moe, x = MoE(64, 64, 2, 1), paddle.randn([5, 64])
    traced = paddle.jit.to_static(lambda x: moe(x), full_graph=False)
    traced(x)
    assert_array_equal(quantize(moe, "int4")(x).numpy(), traced(x).numpy())
    paddle.jit.to_static(moe := MoE(64, 64, 2, 1), full_graph=True)(x)
    with pytest.warns(UserWarning, match="trace the model again"):
        quantize(moe, "int4")


def holding(value):
    moe = MoE(64, 64, 2, 1)
    moe.experts.down_weight.set_value(np.full((2, 64, 64), value, "float32"))
    return moe


def with_a_shared_weight():
    second = MoE(64, 64, 2, 1)
    second.experts.down_weight = (first := MoE(64, 64, 2, 1)).experts.down_weight
    return nn.LayerList([first, second])


def with_a_computed_weight():
    nn.utils.weight_norm((moe := MoE(64, 64, 2, 1)).experts, "up_weight")
    return moe


@pytest.mark.parametrize(
    ("other", "format", "error", "message"),
    [
        (nn.Tanh, "int2", ValueError, "format must be"),
        (lambda: MoE(64, 96, 2, 1), "fp8", ValueError, r"multiples of 64, but model\.1\.experts"),
        (lambda: holding(np.nan), "int8", ValueError, r"1\.experts\.down_weight holds nan"),
        (lambda: holding(-1e5), "fp8", ValueError, "only finite weights up to 57344"),
        (lambda: quantize(holding(1), "fp8"), "int4", ValueError, "quantised already, to fp8"),
        (lambda: MoE(8, 8, 2, 1, experts=lambda _: nn.Tanh()), "fp8", TypeError, "ExpertList"),
        (
            lambda: fmoe.FMoETransformerMLP(2, 64, 64, paddle.tanh),
            "fp8",
            TypeError,
            "Experts itself",
        ),
        (lambda: MoE(128, 128, 2, 1, precision="fp8"), "fp8", ValueError, "is for training"),
        (with_a_shared_weight, "fp8", ValueError, "share a weight"),
        (with_a_computed_weight, "fp8", ValueError, "up_weight is not a parameter"),
    ],
)
def test_a_refusal_changes_nothing(other, format, error, message):
    model = nn.LayerList([MoE(64, 64, 2, 1), other()])
    with pytest.raises(error, match=message):
        quantize(model, format)
    assert type(model[0].experts) is Experts
    assert len(model[0].parameters()) == 3


def test_models_and_modes_that_cannot_be_quantised():
    with pytest.raises(ValueError, match=r"has no paddle_moe\.Experts"):
        quantize(nn.Linear(2, 2), "fp8")
    with pytest.raises(ValueError, match="call quantize first"):
        quantize(mix_precision_utils.MixPrecisionLayer(MoE(64, 64, 2, 1), "bfloat16"), "fp8")
    with static_program("cpu"), pytest.raises(RuntimeError, match="dygraph"):
        quantize(MoE(64, 64, 2, 1), "fp8")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [([2, 1, 1, 2175], "int8"), ([2, 1, 1, 2176], "float32"), ([2, 64, 64], "int8")],
)
def test_the_operator_refuses_what_only_looks_like_tiles(shape, dtype):
    moe = quantize(MoE(64, 64, 2, 1), "int4")
    adopt_values(moe.experts.matrices()[1], paddle.to_tensor(np.zeros(shape, dtype)))
    with pytest.raises(ValueError, match="down_weight must be floats in 3 dimensions, or what"):
        moe(paddle.randn([3, 64]))
