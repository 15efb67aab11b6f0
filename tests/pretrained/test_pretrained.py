"""`MoE.from_pretrained` against Transformers."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_close, to_tensor
from support.ranks import on_ranks

from paddle_moe import MoE
from paddle_moe._paddle.tensors import dtype_name
from paddle_moe.pretrained.families import FAMILIES

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason='needs the "test-pretrained" extra'
)
FORMS = [*FAMILIES, *(f"{family}-fused-sharded" for family in FAMILIES)]
FORMS += ["bfloat16", "float16", "float64", "sharded", "fp8", "mxfp4"]


def run_transformers(*arguments):
    script = Path(__file__).parents[1] / "support/open_models.py"
    subprocess.run([sys.executable, script, *arguments], check=True, timeout=550)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    run_transformers(folder := tmp_path_factory.mktemp("models"))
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
    run_transformers(tmp_path, name)
    for layer in (0, 11, 23):
        assert_matches(MoE.from_pretrained(name, layer), tmp_path / f"{layer}.npz")


def test_parameters_get_the_type_asked_for_and_train(models):
    moe = MoE.from_pretrained(str(models / "deepseek_v3"), 1, "bfloat16")
    assert {dtype_name(parameter) for parameter in moe.parameters()} == {"bfloat16"}
    assert dtype_name(moe.router.selection_bias) == paddle.get_default_dtype() == "float32"
    moe = MoE.from_pretrained(models / "qwen2_moe", 1)
    before = [parameter.numpy() for parameter in moe.parameters()]
    moe(paddle.randn([50, 64])).sum().backward()
    paddle.optimizer.SGD(0.1, moe.parameters()).step()
    assert all((p.numpy() != old).any() for p, old in zip(moe.parameters(), before, strict=True))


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


def test_only_the_blocks_shards_are_fetched_from_the_hub(models, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, file: fetched.append(file) or models / name.removeprefix("owner/") / file,
    )
    assert_matches(MoE.from_pretrained("owner/sharded", 1), models / "sharded" / "expected.npz")
    needed = {shard for key, shard in shard_of(models / "sharded").items() if "layers.1.mlp" in key}
    assert set(fetched) == {"config.json", "model.safetensors.index.json", *needed}
    assert len(needed) < len(set(shard_of(models / "sharded").values()))


def shard_of(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


def edited(source, target, **changes):
    folder = shutil.copytree(source, target / "model")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v != "gone"})
    )
    return folder


@pytest.mark.parametrize(
    ("form", "changes", "layer", "message"),
    [
        ("mixtral", {"model_type": "llama"}, 1, "unknown family 'llama'"),
        ("deepseek_v3", {}, 0, "layer 0 of .* is dense"),
        ("mixtral", {}, 2, "layer 2 is out of range: .* has 2 layers"),
        ("mixtral", {}, -1, "layer -1 is out of range"),
        ("mixtral", {"quantization_config": {"quant_method": "gptq"}}, 1, "quantised by 'gptq'"),
        (
            "fp8",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            1,
            "not one for each block",
        ),
        ("deepseek_v3", {"n_group": "gone"}, 1, "config.json of .* lacks 'n_group'"),
        ("mixtral", {"hidden_act": "tanh"}, 1, "hidden_act must be one of"),
        ("gpt_oss", {"swiglu_limit": 5.0}, 1, "swiglu_limit must be 7"),
    ],
)
def test_what_cannot_be_loaded_is_named(models, tmp_path, form, changes, layer, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(edited(models / form, tmp_path, **changes), layer)


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"]
)
def test_a_setting_in_quotes_is_named(models, tmp_path, key):
    with pytest.raises(TypeError, match=f"{key} must be .*, got '0'"):
        MoE.from_pretrained(edited(models / "deepseek_v3", tmp_path, **{key: "0"}), 1)


def test_missing_and_cut_files_are_named(models, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        MoE.from_pretrained(tmp_path / "model", 1)
    folder = edited(models / "sharded", tmp_path)
    shard = shard_of(folder)["model.layers.1.mlp.experts.7.up_proj.weight"]
    os.truncate(folder / shard, 1000)
    with pytest.raises(ValueError, match=f"{shard} is damaged or cut short"):
        MoE.from_pretrained(folder, 1)
    (folder / shard).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks the file {shard}"):
        MoE.from_pretrained(folder, 1)
    (folder / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(ValueError, match="lacks 'weight_map'"):
        MoE.from_pretrained(folder, 1)


def test_integer_weights_are_refused(models, tmp_path):
    folder = edited(models / "mixtral", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: t.astype("int8") if ".w1." in key else t for key, t in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"w1\.weight is quantised as I8"):
        MoE.from_pretrained(folder, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_the_same(models, tmp_path, encoding):
    path = edited(models / "mixtral", tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding)
    assert_matches(MoE.from_pretrained(path.parent, 1), path.with_name("expected.npz"))
