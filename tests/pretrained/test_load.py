"""`MoE.from_pretrained` follows a model's files and settings, or says why it cannot."""

import json
import os

import huggingface_hub
import ml_dtypes
import numpy as np
import paddle
import pytest
from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import load_file, save_file
from tiny_models import (
    BLOCK,
    D_HIDDEN,
    D_MODEL,
    GONE,
    INDEX,
    NUM_EXPERTS,
    assert_same_tensors,
    random_tensors,
    tokens,
    values_of,
    write_model,
)

from paddle_moe import MoE
from paddle_moe._paddle.tensors import dtype_name


def assert_same_block(folder, other):
    assert_same_tensors(*(values_of(MoE.from_pretrained(each, 0)) for each in (folder, other)))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_moe", {"model_type": "llama"}, "unknown family 'llama'"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "gptq"}}, "quantised by 'gptq'"),
        ("qwen3_moe", {"quantization_config": "fp8"}, "must be a JSON object"),
        ("deepseek_v3", {"n_group": GONE}, "config.json of .* lacks 'n_group'"),
        ("qwen3_moe", {"hidden_act": "relu2"}, "hidden_act must be one of"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit must be 7 .* has 5.0"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit must be 7 .* has None"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha must be 1.702"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ("gpt_oss", {"experts_per_token": 3}, "different values: .*'experts_per_token': 3"),
        ("deepseek_v3", {"swiglu_limit": 10.0}, "swiglu_limit must be left out"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func must be 'sigmoid'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method must be 'noaux_tc'"),
        ("qwen3_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor must be 1"),
        ("qwen2_moe", {"model_type": "qwen3_5_moe_text", "norm_topk_prob": False}, "must be True"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias must be False"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min must be 1e-12"),
        ("ernie4_5_moe", {"moe_norm_gate_logits": False}, "moe_norm_gate_logits must be True"),
        ("ernie4_5_moe", {"moe_capacity": [6, 2, 6]}, "moe_capacity must be .* at least 6"),
        ("ernie4_5_moe", {"moe_k": 3}, "different values: .*'moe_k': 3"),
        ("ernie4_5_moe", {"moe_use_aux_free": False}, "holds .*e_score_correction_bias"),
        ("qwen3_moe", {"num_experts": 4}, "num_experts is 4 in .*, but 6 in the tensors"),
        ("qwen3_moe", {"hidden_size": 16}, "hidden_size is 16 in .*, but 32 in the tensors"),
        ("qwen3_moe", {"moe_intermediate_size": 8}, "moe_intermediate_size is 8 in .*, but 12"),
        ("deepseek_v3", {"n_shared_experts": 0}, "n_shared_experts is 0 in .*, but 1"),
        ("qwen2_moe", {"shared_expert_intermediate_size": 24}, "size is 24 in .*, but 12"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, family, settings, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(write_model(tmp_path, family, **settings), 0)


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"]
)
def test_a_setting_in_quotes_is_named(tmp_path, key):
    with pytest.raises(TypeError, match=f"{key} must be .*, got '0'"):
        MoE.from_pretrained(write_model(tmp_path, "deepseek_v3", **{key: "0"}), 0)


def test_other_libraries_settings_are_taken_where_they_agree(tmp_path):
    settings = {"scoring_func": "softmax", "moe_use_aux_free": True, "moe_capacity": [64, 64, 64]}
    settings |= {"num_experts_per_tok": None, "n_group": None, "moe_expert_capacity_factor": 0.0}
    for family, more in [("ernie4_5_moe", settings), ("gpt_oss", {"use_bias": False})]:
        assert MoE.from_pretrained(write_model(tmp_path, family, **more), 0).router.top_k == 2


@pytest.mark.parametrize(("family", "renormalizes"), [("qwen2_moe", False), ("qwen3_next", True)])
def test_a_setting_that_is_left_out_has_its_familys_default(tmp_path, family, renormalizes):
    moe = MoE.from_pretrained(write_model(tmp_path, "qwen2_moe", model_type=family), 0)
    assert moe.router.options.renormalize is renormalizes


def test_jitter_is_followed_with_a_word_on_how_it_differs(tmp_path):
    tensors = {
        key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2"): values
        for key, values in random_tensors("qwen3_moe").items()
    }
    write_model(tmp_path, "qwen3_moe", tensors, model_type="mixtral", router_jitter_noise=0.1)
    with pytest.warns(UserWarning, match="reaches only the router"):
        assert MoE.from_pretrained(tmp_path, 0).router.options.jitter == 0.1


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("family", "dropped", "added", "message"),
    [
        ("deepseek_v3", "shared_experts", {}, "lacks the tensor .*shared_experts.gate_proj"),
        ("ernie4_5_moe", "shared_experts", {}, "lacks the tensor .*shared_experts.gate_proj"),
        ("qwen2_moe", "shared_expert", {}, "lacks the tensor .*shared_expert.gate_proj"),
        ("qwen2_moe", "shared_expert_gate", {}, "lacks the tensor .*shared_expert_gate.weight"),
        ("deepseek_v3", "gate.e_score", {}, "lacks the tensor .*e_score_correction_bias"),
        ("gpt_oss", "experts.down_proj_bias", {}, "lacks the tensor .*down_proj_bias"),
        ("qwen3_moe", "experts.5.up", {}, "lacks the tensor .*experts.5.up_proj"),
        (
            "qwen3_moe",
            "experts.5.up",
            {"odd": zeros(1)},
            "up_proj.weight, and holds the unknown odd",
        ),
        ("qwen3_moe", "", {}, "lacks layer 0: no tensor starts with model.layers.0.mlp"),
        ("qwen3_moe", "", {"down_proj.weight": zeros(2, 2)}, "layer 0 of .* is dense"),
        *(
            ("qwen3_moe", None, {key: zeros(1)}, f"holds {BLOCK}{key}, for which .* no place")
            for key in (
                "gate.bias",
                "gate.e_score_correction_bias",
                "shared_expert.up_proj.weight",
                "experts.2.up_proj.bias",
                "experts.6.up_proj.weight",
                "experts.gate_up_proj",
            )
        ),
        ("qwen3_moe", None, {"experts.2.up_proj.weight_scale_inv": zeros(1)}, "F32 but has FP8"),
        ("qwen3_moe", None, {"gate.weight": zeros(6)}, "gate.weight .* should have 2 axes"),
        (
            "qwen3_moe",
            None,
            {"experts.3.up_proj.weight": zeros(D_MODEL, D_HIDDEN)},
            r"experts.3.up_proj.weight of .* has shape \[32, 12\], and should have \[12, 32\]",
        ),
        (
            "gpt_oss",
            None,
            {"experts.down_proj": zeros(NUM_EXPERTS + 1, D_MODEL, D_MODEL)},
            r"has shape \[7, 32, 32\], and should have \[6, 32, 32\]",
        ),
        (
            "qwen3_moe",
            None,
            {"experts.0.up_proj.weight": zeros(D_HIDDEN, D_MODEL, dtype="int8")},
            r"up_proj\.weight is quantised as I8",
        ),
        *(
            (
                "qwen3_moe",
                None,
                {"experts.0.up_proj.weight": zeros(12, 32, dtype=ml_dtypes.float8_e4m3fn)} | scales,
                message,
            )
            for scales, message in [
                ({}, "there is no .*weight_scale_inv"),
                ({"experts.0.up_proj.weight_scale_inv": zeros(2, 1)}, "not one for each block"),
                ({"experts.0.up_proj.weight_scale_inv": zeros(1, 1, dtype="u1")}, "float scales"),
            ]
        ),
        (
            "qwen3_moe",
            None,
            {
                "experts.0.gate_proj.weight": zeros(12, 32, dtype=ml_dtypes.float8_e4m3fn),
                "experts.gate_up_proj_scale_inv": zeros(NUM_EXPERTS, 1, 1),
            },
            r"gate_up_proj_scale_inv has shape \[6, 1, 1\], .* an even number of rows",
        ),
    ],
)
def test_a_missing_or_unknown_tensor_is_named(tmp_path, family, dropped, added, message):
    tensors = {
        key: values
        for key, values in random_tensors(family).items()
        if dropped is None or not key.startswith(BLOCK + dropped)
    }
    tensors |= {BLOCK + key: values for key, values in added.items()}
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(write_model(tmp_path, family, tensors), 0)


def test_a_layer_that_is_not_there_or_is_there_twice_is_named(tmp_path):
    write_model(tmp_path, "qwen3_moe", num_hidden_layers=1)
    for layer in (-1, 1):
        with pytest.raises(ValueError, match=f"layer {layer} is out of range: .* has 1 layers"):
            MoE.from_pretrained(tmp_path, layer)
    write_model(tmp_path, "deepseek_v3", num_hidden_layers=1, num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match="layer 1 is out of range"):
        MoE.from_pretrained(tmp_path, 1)
    tensors = random_tensors("qwen3_moe") | {"layers.0.mlp.gate.weight": zeros(1)}
    with pytest.raises(ValueError, match="holds layer 0 twice"):
        MoE.from_pretrained(write_model(tmp_path, "qwen3_moe", tensors), 0)


def test_files_are_chosen_as_transformers_chooses_them(tmp_path):
    old, new = random_tensors("qwen3_moe", 1), random_tensors("qwen3_moe", 2)
    both = write_model(tmp_path / "both", "qwen3_moe", old, num_shards=2)
    write_model(both, "qwen3_moe", new)
    assert_same_block(both, write_model(tmp_path / "new", "qwen3_moe", new))
    write_model(both, "qwen3_moe", new, transformers_weights=INDEX)
    assert_same_block(both, write_model(tmp_path / "old", "qwen3_moe", old))
    write_model(both, "qwen3_moe", new, transformers_weights="../new/model.safetensors")
    with pytest.raises(ValueError, match="must name a file within the model's folder"):
        MoE.from_pretrained(both, 0)
    (tmp_path / "new/adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        MoE.from_pretrained(tmp_path / "new", 0)


@pytest.mark.parametrize("key", ["gate.bias", "gate.weight"])
def test_a_tensor_that_the_index_hides_is_named(tmp_path, key):
    write_model(tmp_path, "qwen3_moe", num_shards=2)
    shard = next(p for p in tmp_path.glob("part-*") if BLOCK + "gate.weight" not in load_file(p))
    save_file(load_file(shard) | {BLOCK + key: zeros(NUM_EXPERTS)}, shard)
    with pytest.raises(ValueError, match=f"holds {BLOCK}{key}, which the index does not put there"):
        MoE.from_pretrained(tmp_path, 0)


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        MoE.from_pretrained(tmp_path / "model", 0)
    write_model(tmp_path, "qwen3_moe", num_shards=2)
    shard, index = tmp_path / "part-1.safetensors", tmp_path / INDEX
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    outside = json.dumps({"weight_map": {"a": "../part-0.safetensors"}})
    for damage, kind, message in [
        (lambda: os.truncate(shard, 1000), ValueError, "part-1.safetensors is damaged or cut"),
        (lambda: shard.write_text(pointer), ValueError, "part-1.safetensors is a git-lfs pointer"),
        (shard.unlink, FileNotFoundError, "lacks the file part-1.safetensors"),
        (lambda: index.write_text(pointer), ValueError, "index.json is a git-lfs pointer"),
        (lambda: index.write_text("{}"), ValueError, "lacks 'weight_map'"),
        (lambda: index.write_text(outside), ValueError, "within the model's folder"),
        (index.unlink, FileNotFoundError, "only safetensors can be read"),
    ]:
        damage()
        with pytest.raises(kind, match=message):
            MoE.from_pretrained(tmp_path, 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write_model(tmp_path / "windows", "qwen3_moe") / "config.json"
    path.write_text(path.read_text(), encoding)
    assert_same_block(path.parent, write_model(tmp_path / "plain", "qwen3_moe"))


def test_only_the_blocks_shards_are_fetched_from_the_hub(tmp_path, monkeypatch):
    tensors = random_tensors("qwen3_moe")
    write_model(tmp_path, "qwen3_moe", tensors, num_shards=len(tensors))
    fetched = set()

    def download(name, file):
        if name != "owner/model" or not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        fetched.add(file)
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_block("owner/model", tmp_path)
    needed = {f"part-{i}.safetensors" for i, key in enumerate(tensors) if key.startswith(BLOCK)}
    assert fetched == {"config.json", INDEX, *needed}


def test_parameters_get_the_type_asked_for_and_train(tmp_path):
    moe = MoE.from_pretrained(str(write_model(tmp_path, "qwen2_moe")), 0, "bfloat16")
    assert {dtype_name(parameter) for parameter in moe.parameters()} == {"bfloat16"}
    assert paddle.get_default_dtype() == "float32"
    moe = MoE.from_pretrained(tmp_path, 0)
    before = [parameter.numpy() for parameter in moe.parameters()]
    moe(tokens()).sum().backward()
    paddle.optimizer.SGD(0.1, moe.parameters()).step()
    assert all((p.numpy() != old).any() for p, old in zip(moe.parameters(), before, strict=True))


def test_a_weight_that_float16_cannot_hold_is_named(tmp_path):
    tensors = random_tensors("qwen3_moe", dtype=ml_dtypes.bfloat16)
    tensors[BLOCK + "experts.4.down_proj.weight"][1, 2] = 1e5
    with pytest.raises(ValueError, match=r"4\.down_proj\.weight has values .* large for float16"):
        MoE.from_pretrained(write_model(tmp_path, "qwen3_moe", tensors), 0, "float16")


@pytest.mark.parametrize(
    ("family", "experts_dtype"),
    [("ernie4_5_moe", "float32"), ("deepseek_v3", "float32"), ("qwen3_moe", ml_dtypes.bfloat16)],
)
def test_a_float32_router_stays_so_and_chooses_the_same(tmp_path, family, experts_dtype, device):
    """By its family, or because the files keep it wider than the experts."""
    tensors = random_tensors(family)
    tensors |= {key: t.astype(experts_dtype) for key, t in tensors.items() if "_proj" in key}
    write_model(tmp_path, family, tensors)
    x = tokens(4096).astype("bfloat16")
    expected = MoE.from_pretrained(tmp_path, 0).router(x.astype("float32")).ids.numpy()

    loaded = MoE.from_pretrained(tmp_path, 0, "bfloat16")
    cast = MoE.from_pretrained(tmp_path, 0)
    if device == "gpu":
        cast = paddle.amp.decorate(cast, level="O2", dtype="bfloat16")
    else:  # Where `decorate` does nothing.
        cast.to(dtype="bfloat16")
    for moe in (loaded, cast):
        assert dtype_name(moe.experts.up_weight) == "bfloat16"
        np.testing.assert_array_equal(moe.router.weight.numpy(), tensors[BLOCK + "gate.weight"].T)
        with paddle.amp.auto_cast(device == "gpu", level="O2", dtype="bfloat16"):
            np.testing.assert_array_equal(moe.router(x).ids.numpy(), expected)
