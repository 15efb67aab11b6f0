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

from paddle_moe import MoE
from paddle_moe.pretrained.families import FAMILIES

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason='needs the "test-pretrained" extra'
)
FORMS = [*FAMILIES, *(f"{family}-fused-sharded" for family in FAMILIES)]
FORMS += ["bfloat16", "float16", "float64", "sharded", "fp8", "fp8-whole-blocks", "mxfp4"]
FORMS += ["gelu", "empty-shared", "no-shared", "prediction-layer", "ernie-paddle"]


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


@pytest.mark.huge
def test_real_weights_on_real_hidden_states(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    run_transformers("record", tmp_path, name)
    for layer in (0, 11, 23):
        assert_matches(MoE.from_pretrained(name, layer), tmp_path / f"{layer}.npz")


def load_from_own_folder(folders):
    group = dist.init_parallel_env()
    for folder in folders[group.rank]:
        assert_matches(MoE.from_pretrained(folder, 1, ep_group=group), folder / "expected.npz")


def test_a_rank_reads_only_its_layer_and_its_experts(models, tmp_path):
    """Each rank's copy lacks all the other tensors."""
    folders = []
    for rank in range(2):
        folder = shutil.copytree(models / "qwen3_moe", tmp_path / str(rank))
        wanted = ("gate.", *(f"experts.{e}." for e in range(4 * rank, 4 * rank + 4)))
        tensors = load_file(folder / "model.safetensors")
        own = [key for key in tensors if key.removeprefix("model.layers.1.mlp.").startswith(wanted)]
        save_file({key: tensors[key] for key in own}, folder / "model.safetensors")
        folders.append([folder, models / "mxfp4", models / "deepseek_v3-fused-sharded"])
    on_ranks(2, load_from_own_folder, folders)
