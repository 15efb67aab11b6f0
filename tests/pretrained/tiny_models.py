"""Model folders with MoE blocks only, written without Transformers or the weight map."""

import json

import numpy as np
import paddle
from safetensors import safe_open
from safetensors.numpy import save_file
from support import to_float64

D_MODEL, D_HIDDEN, NUM_EXPERTS = 32, 12, 6
BLOCK = "model.layers.0.mlp."
INDEX = "model.safetensors.index.json"
GONE = object()
CONFIGS = {
    "qwen3_moe": {"num_experts": NUM_EXPERTS, "norm_topk_prob": True},
    "qwen2_moe": {"num_experts": NUM_EXPERTS, "shared_expert_intermediate_size": D_HIDDEN},
    "deepseek_v3": {"n_routed_experts": NUM_EXPERTS, "n_shared_experts": 1, "norm_topk_prob": True}
    | {"routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1},
    "ernie4_5_moe": {"moe_num_experts": NUM_EXPERTS, "moe_k": 2, "moe_num_shared_experts": 1},
    "gpt_oss": {"num_local_experts": NUM_EXPERTS, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
}


def shapes_of(family):
    d, h, e = D_MODEL, D_HIDDEN, NUM_EXPERTS
    if family == "gpt_oss":
        shapes = {"gate_up_proj": (d, 2 * d), "gate_up_proj_bias": (2 * d,)}
        shapes |= {"down_proj": (d, d), "down_proj_bias": (d,)}
        shapes = {f"experts.{key}": (e, *shape) for key, shape in shapes.items()}
        return shapes | {"router.weight": (e, d), "router.bias": (e,)}
    shared, shapes = {
        "qwen3_moe": ([], {}),
        "qwen2_moe": (["shared_expert"], {"shared_expert_gate.weight": (1, d)}),
        "deepseek_v3": (["shared_experts"], {"gate.e_score_correction_bias": (e,)}),
        "ernie4_5_moe": (["shared_experts"], {"moe_statics.e_score_correction_bias": (1, e)}),
    }[family]
    for name in (*(f"experts.{expert}" for expert in range(e)), *shared):
        for part, shape in {"gate": (h, d), "up": (h, d), "down": (d, h)}.items():
            shapes[f"{name}.{part}_proj.weight"] = shape
    return shapes | {"gate.weight": (e, d)}


def random_tensors(family, seed=0, dtype="float32"):
    """Two layers, and a tensor that belongs to neither."""
    random = np.random.default_rng(seed)
    return {"model.positions": np.arange(5)} | {
        f"model.layers.{layer}.mlp.{key}": random.normal(0, 0.2, shape).astype(dtype)
        for layer in range(2)
        for key, shape in shapes_of(family).items()
    }


def write_model(folder, family, tensors=None, num_shards=1, **settings):
    """Neighbouring tensors go to different shards."""
    folder.mkdir(exist_ok=True)
    config = {"model_type": family, "num_hidden_layers": 2, "hidden_size": D_MODEL}
    config |= {"num_experts_per_tok": 2} | CONFIGS[family] | settings
    config = {name: value for name, value in config.items() if value is not GONE}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = random_tensors(family) if tensors is None else tensors
    names = [f"part-{i}.safetensors" for i in range(num_shards)]
    names = names if num_shards > 1 else ["model.safetensors"]
    shard_of = {key: names[i % num_shards] for i, key in enumerate(tensors)}
    for name in names:
        own = {key: np.ascontiguousarray(t) for key, t in tensors.items() if shard_of[key] == name}
        save_file(own, folder / name, {"format": "pt"})
    if num_shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder


def tensors_in(folder, ending=""):
    shards = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
    keys = {key: shard for shard in shards for key in shard.offset_keys() if key.endswith(ending)}
    return {key: shard.get_tensor(key) for key, shard in keys.items()}


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in actual.items():
        assert values.dtype == expected[key].dtype, key
        np.testing.assert_array_equal(values, expected[key], key)


def values_of(moe):
    return {name: to_float64(tensor) for name, tensor in moe.state_dict().items()}


def tokens(count=20):
    values = np.random.default_rng(7).normal(size=(count, D_MODEL))
    return paddle.to_tensor(values.astype("float32"))
