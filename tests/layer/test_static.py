"""The layer in static programs, under `to_static`, and saved for inference."""

import numpy as np
import paddle
import pytest
from paddle import inference
from support import Case, assert_close, in_the_scope, parameters_of, static_program

import reference
from paddle_moe import MoE, RouterOptions, set_aux_loss_scale

RATE = 0.0625


@pytest.mark.parametrize("aux", ["returned", "added", "added at a fed scale"])
@pytest.mark.parametrize("bias", [False, True])
def test_minimize_takes_the_references_steps(device, bias, aux):
    rng = np.random.default_rng(0)
    with static_program(device) as run:
        x, y_grad = (paddle.static.data(name, [None, 16]) for name in ("x", "y_grad"))
        moe = MoE(16, 24, 4, 2, bias=bias, router=RouterOptions(balance_loss=8.0))
        if aux == "added at a fed scale":
            set_aux_loss_scale(moe, paddle.static.data("scale", [1]))
        y, aux_loss = moe(x, return_aux=True) if aux == "returned" else (moe(x), 0)
        assert list(y.shape) == [-1, 16]
        paddle.optimizer.SGD(RATE).minimize((y * y_grad).sum() + aux_loss)
        parameters = parameters_of(moe)

        def step(feed):
            return {"y": run(feed, [y])[0]} | in_the_scope(parameters)

        weights = None
        for tokens, scale in ((5, 1.0), (40, 2.0), (1, 0.5), (17, 3.0)):
            feed = {name: rng.standard_normal((tokens, 16), "float32") for name in ("x", "y_grad")}
            if aux == "added at a fed scale":
                feed["scale"] = np.array([scale], "float32")
            after = step(feed)
            if weights:
                aux_grad = scale if "scale" in feed else 1
                x64, grad64 = feed["x"].astype(float), feed["y_grad"].astype(float)
                out = reference.layer(x64, weights, grad64, aux_grad, "swiglu", 2, True, 8.0)
                assert_close(after["y"], out["y"], 1e-5)
                for name, before in weights.items():
                    assert_close(before - after[name], RATE * out[name], 1e-5, name)
            weights = {name: after[name].astype(float) for name in parameters}


def test_input_gradient_with_frozen_experts(device):
    x_value = np.random.default_rng(0).standard_normal((2, 9, 16), "float32")
    with static_program(device) as run:
        x = paddle.static.data("x", [None, None, 16])
        x.stop_gradient = False
        moe = MoE(16, 24, 4, 2, "gelu")
        for parameter in moe.experts.parameters():
            parameter.stop_gradient = True
        (x_grad,) = paddle.static.gradients(moe(x).sum(), x)
        parameters = parameters_of(moe)
        actual, *values = run({"x": x_value}, [x_grad, *parameters.values()])
    weights = {name: value.astype(float) for name, value in zip(parameters, values, strict=True)}
    rows = x_value.reshape(-1, 16).astype(float)
    expected = reference.layer(rows, weights, np.ones_like(rows), 0, "gelu", 2, True, 0)["x"]
    assert_close(actual, expected.reshape(x_value.shape), 1e-5)


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("by_weight", [False, True])
@pytest.mark.parametrize("part", ["layer", "router", "experts"])
def test_a_second_derivative_raises(part, by_weight, is_linear):
    with static_program("cpu"):
        x = paddle.static.data("x", [3, 16])
        x.stop_gradient = by_weight
        moe, ids = MoE(16, 24, 4, 2), paddle.zeros([3, 2], "int64")
        y = {
            "layer": lambda: moe(x),
            "router": lambda: moe.router(x).scores,
            "experts": lambda: moe.experts(x, ids, paddle.ones([3, 2])),
        }[part]()
        weight = moe.router.weight if part == "router" else moe.experts.up_weight
        leaf = weight if by_weight else x
        outputs = [y if is_linear else y.square(), leaf.square()]
        (slope,) = paddle.static.gradients(outputs, leaf)
        with pytest.raises(NotImplementedError, match="no second derivatives"):
            paddle.static.gradients(slope.square(), leaf)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize("bias", [False, True])
def test_to_static(plain_backend, bias, full_graph):
    case = Case(plain_backend, bias=bias, options={"balance_loss": 8.0})
    paddle.jit.to_static(case.moe, full_graph=full_graph)
    case.check(case.step(), case.expected(aux_grad=1.0))
    set_aux_loss_scale(case.moe, 3.0)
    case.check(case.step(), case.expected(aux_grad=3.0))


def test_tracing_layers_of_several_sizes(plain_backend):
    """Paddle 3 then takes even the weights' sizes for unknown."""
    for size in (8, 16, 24, 32):
        case = Case(plain_backend, size, (size, size + 8, size // 2, 2))
        case.check(case.step(paddle.jit.to_static(case.moe, full_graph=False)))


def test_a_traced_program_gives_a_frozen_parameter_no_gradient_even_once_thawed(plain_backend):
    case = Case(plain_backend)
    frozen = case.parameters["up_weight"]
    frozen.stop_gradient = True
    paddle.jit.to_static(case.moe, full_graph=True)
    case.check(case.step())
    frozen.stop_gradient = False
    assert case.step()["up_weight"] is None  # As for Paddle's own layers.


def test_to_static_returns_the_loss(plain_backend):
    case = Case(plain_backend, options={"balance_loss": 8.0})
    y, aux = paddle.jit.to_static(case.moe, full_graph=True)(case.x, return_aux=True)
    (case.objective(y, aux.dtype) + 2 * aux).backward()
    case.check(case.results(y) | {"aux": aux}, case.expected(aux_grad=2.0))


@pytest.mark.parametrize("bias", [False, True])
def test_saved_model_runs_in_jit_load_and_inference(plain_backend, tmp_path, bias):
    case = Case(plain_backend, bias=bias, options={"balance_loss": 0.01})
    path = str(tmp_path / "moe")
    paddle.jit.save(case.moe, path, input_spec=[paddle.static.InputSpec([None, 32])])
    x, expected = case.x.numpy(), case.expected()["y"]
    assert_close(paddle.jit.load(path)(case.x), expected, 1e-5)

    (program,) = [*tmp_path.glob("moe.json"), *tmp_path.glob("moe.pdmodel")]
    config = inference.Config(str(program), f"{path}.pdiparams")
    config.disable_glog_info()
    if plain_backend.device == "gpu":
        config.enable_use_gpu(64, 0)
    predictor = inference.create_predictor(config)
    for tokens in (50, 3):
        predictor.get_input_handle(*predictor.get_input_names()).copy_from_cpu(x[:tokens])
        predictor.run()
        y = predictor.get_output_handle(*predictor.get_output_names()).copy_to_cpu()
        assert_close(y, expected[:tokens], 1e-5)


@pytest.mark.skipif(paddle.__version__.startswith("2."), reason="it has no symbolic shapes")
def test_cinns_shape_pass_knows_our_operators(capfd):
    passes = paddle.pir.PassManager()
    with static_program("cpu"):
        moe = MoE(16, 24, 4, 2, router=RouterOptions(balance_loss=0.01, capacity_factor=1.0))
        moe(paddle.static.data("x", [None, 16]))
        program = paddle.static.default_main_program()
        paddle.base.libpaddle.pir.infer_symbolic_shape_pass(passes, program)
        passes.run(program)
    ours = [op for op in program.global_block().ops if "paddle_moe" in op.name()]
    assert ours
    assert all("sym_shape_str" in op.attrs() for op in ours)
    assert "paddle_moe" not in capfd.readouterr().err
