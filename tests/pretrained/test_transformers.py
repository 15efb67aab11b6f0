"""Open models' blocks against Transformers."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_close, to_tensor
from support.ranks import on_ranks

from paddle_moe import MoE, export_pretrained, quantize
from paddle_moe.pretrained.families import FAMILIES

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason='needs the "test-pretrained" extra'
)
FORMS = [*FAMILIES, *(f"{family}-fused-sharded" for family in FAMILIES)]
FORMS += ["bfloat16", "float16", "float64", "sharded", "fp8", "fp8-whole-blocks", "mxfp4"]
FORMS += ["gelu", "gelu_tanh", "empty-shared", "no-shared", "prediction-layer", "ernie-paddle"]
QUANTISED_BY_TRANSFORMERS = ["fp8-mixtral", "fp8-granite", "fp8-ue8m0"]


def run_transformers(*arguments):
    script = Path(__file__).parents[1] / "support/open_models.py"
    subprocess.run([sys.executable, script, *arguments], check=True, timeout=550)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    run_transformers("write", folder := tmp_path_factory.mktemp("models"))
    return folder


def assert_matches(moe, recording):
    expected = np.load(recording)
    y = moe(x := to_tensor(expected["x"], trainable=True))
    paddle.autograd.backward([y], [to_tensor(expected["y_grad"])])
    assert_close(y, expected["y"], 1e-5, "y")
    assert_close(x.grad, expected["x_grad"], 1e-5, "x's gradient")


@pytest.mark.parametrize("form", FORMS)
def test_outputs_and_input_gradients(models, form, device):
    assert_matches(MoE.from_pretrained(models / form, layer=1), models / form / "expected.npz")
    assert "torch" not in sys.modules


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("form", QUANTISED_BY_TRANSFORMERS)
def test_a_model_that_transformers_quantised(models, form, keep, device):
    moe = MoE.from_pretrained(models / form, 1, keep_quantized=keep)
    assert_matches(moe, models / form / "expected.npz")


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("form", QUANTISED_BY_TRANSFORMERS)
def test_such_a_model_is_exported_with_new_scales(models, tmp_path, form, dequantize):
    weight = (moe := MoE.from_pretrained(models / form, 1)).experts.up_weight
    factors = 64.0 ** np.random.default_rng(0).integers(-1, 2, (weight.shape[0], 1, 4))
    weight.set_value(weight.numpy() * factors.repeat(64, -1).astype("float32"))
    export_pretrained({1: moe}, models / form, tmp_path, dequantize=dequantize)
    found = MoE.from_pretrained(tmp_path, 1).experts.up_weight
    np.testing.assert_allclose(found.numpy(), weight.numpy(), 2**-8 if dequantize else 1e-6)
    assert (b"_scale_inv" in (tmp_path / "model.safetensors").read_bytes()) != dequantize


@pytest.mark.huge
def test_real_weights_on_real_hidden_states(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    run_transformers("record", tmp_path, name, "0", "11", "17", "23")
    for layer in (0, 11, 23):
        assert_matches(MoE.from_pretrained(name, layer), tmp_path / f"{layer}.npz")
    recorded = np.load(tmp_path / "17.npz")
    for format, plainly_rounded in {
        "int8": 0.013,
        "fp8": 0.038,
        "mxfp4": 0.17,
        "int4": 0.19,
    }.items():
        moe = quantize(MoE.from_pretrained(name, 17), format)
        assert_close(moe(to_tensor(recorded["x"])), recorded["y"], plainly_rounded, format)


def load_from_own_folder(folders):
    group = dist.init_parallel_env()
    for folder in folders[group.rank]:
        assert_matches(MoE.from_pretrained(folder, 1, ep_group=group), folder / "expected.npz")


def test_a_rank_reads_only_its_layer_and_its_experts(models, tmp_path):
    """Each rank's copy lacks all the other tensors. The experts do not divide evenly."""
    folders = []
    for rank, experts in enumerate([range(3), range(3, 6), range(6, 8)]):
        folder = shutil.copytree(models / "qwen3_moe", tmp_path / str(rank))
        wanted = ("gate.", *(f"experts.{e}." for e in experts))
        tensors = load_file(folder / "model.safetensors")
        own = [key for key in tensors if key.removeprefix("model.layers.1.mlp.").startswith(wanted)]
        save_file({key: tensors[key] for key in own}, folder / "model.safetensors")
        folders.append([folder, models / "mxfp4", models / "deepseek_v3-fused-sharded"])
    on_ranks(3, load_from_own_folder, folders)


def tune(moe, x):
    """Take a step that moves every parameter by a tenth of its size, and shuffle the choice."""
    moe(x).square().sum().backward()
    with paddle.no_grad():
        for parameter in moe.parameters():
            parameter.add_(-0.1 * parameter.std() * parameter.grad.sign())
        if moe.router.selection_bias is not None:
            moe.router.selection_bias.set_value(moe.router.selection_bias.flip(0))


def test_transformers_computes_with_an_export_what_the_tuned_block_does(models, tmp_path):
    """Where the files round the weights, that is the block that is loaded from them again."""
    exact = [form for form in FORMS if form.removesuffix("-fused-sharded") in FAMILIES]
    exact += ["float64", "empty-shared"]
    rounding = ["bfloat16", "float16", "fp8-whole-blocks", "mxfp4"]
    for name in [*exact, *rounding, "fp8-whole-blocks+expanded", "mxfp4+expanded"]:
        source = models / name.partition("+")[0]
        recording = np.load(source / "expected.npz")
        tune(moe := MoE.from_pretrained(source, 1), to_tensor(recording["x"]))
        export_pretrained({1: moe}, source, tmp_path / name, dequantize="+" in name)
        moe = moe if name in exact else MoE.from_pretrained(tmp_path / name, 1)
        np.save(tmp_path / f"{name}.npy", moe(to_tensor(recording["x_of_tokens"])).numpy())
    run_transformers("logits", models, tmp_path)
    for output in tmp_path.glob("*.npy"):
        logits = np.load(output.with_suffix(".npz"))
        assert_close(logits["exported"], logits["expected"], 1e-5, output.stem)
        assert np.abs(logits["exported"] - logits["before"]).max() > 1e-2, output.stem


@pytest.mark.parametrize(
    "form", ["ernie-paddle", "prediction-layer", "fp8", "no-shared", *QUANTISED_BY_TRANSFORMERS]
)
def test_a_block_is_written_back_bit_for_bit(models, tmp_path, form):
    export_pretrained({1: MoE.from_pretrained(models / form, 1)}, models / form, tmp_path)
    for path in (models / form).iterdir():
        assert (tmp_path / path.name).read_bytes() == path.read_bytes(), path.name
