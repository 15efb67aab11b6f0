"""Writes tiny random models of each family with Transformers, and what their MoE blocks compute.

It runs as a process of its own, `python open_models.py FOLDER [HUB_NAME]`, which keeps PyTorch out
of the one that loads them.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

LAYER = 1
COMMON = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 16,
    "pad_token_id": 0,
}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
DEEPSEEK = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 8, "shared_expert_intermediate_size": 40, **ROUTED},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **ROUTED},
    "deepseek_v3": {"n_shared_experts": 2, "q_lora_rank": 8, **DEEPSEEK, **ROUTED},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 24},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 3},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, "head_dim": 16},
}


def block_of(model, layer):
    decoder = model.model.layers[layer]
    return decoder.block_sparse_moe if hasattr(decoder, "block_sparse_moe") else decoder.mlp


def record(path, block, x):
    x = x.detach().clone().requires_grad_()
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(y_grad := torch.randn_like(y))
    np.savez(path, x=x.detach(), y=y.detach(), y_grad=y_grad, x_grad=x.grad)


def new_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in block_of(model, LAYER).state_dict().items():
        tensor.normal_(0, 0.5 if family == "gpt_oss" and "experts" in name else 0.15)
    return model


def write(folder, model, **how):
    model.save_pretrained(folder, **how)
    x = torch.randn(3, 11, model.config.hidden_size)
    record(folder / "expected.npz", block_of(model.float(), LAYER), x)


def rewrite(folder, convert, quantization_config):
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(key, tensor) if f"layers.{LAYER}.mlp." in key else {key: tensor}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))


def write_fp8(folder):
    """The expected values come from a model with the dequantised weights."""
    new_model("deepseek_v3", hidden_size=192, moe_intermediate_size=136).save_pretrained(folder)
    shutil.copytree(folder, plain := folder.with_name("dequantised"))
    dequantised = {}

    def quantise(key, weight):
        if "_proj" not in key:
            return {key: weight}
        scales = 1e-3 * (1 + 3 * torch.rand([-(-size // 128) for size in weight.shape]))
        spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        dequantised[key] = values.float() * spread
        return {key: values, f"{key}_scale_inv": scales}

    rewrite(folder, quantise, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    save_file(load_file(plain / "model.safetensors") | dequantised, plain / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    record(folder / "expected.npz", block_of(model, LAYER), torch.randn(3, 11, 192))


def write_mxfp4(folder):
    """The expected values come from Transformers' own decoder."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, packed = new_model("gpt_oss"), {}
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(block_of(model, LAYER).experts, name).data
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        packed[name] = blocks, torch.randint(122, 126, shape, dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(*packed[name], dtype=torch.float32))
    write(folder, model)

    def pack(key, weight):
        parts = packed.get(key.rpartition(".")[2])
        return {f"{key}_blocks": parts[0], f"{key}_scales": parts[1]} if parts else {key: weight}

    rewrite(folder, pack, {"quant_method": "mxfp4"})


def record_real(folder, hub_name):
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(hub_name)(__doc__, return_tensors="pt")
    inputs, last = {}, model.config.num_hidden_layers - 1
    for layer in (0, last // 2, last):
        block_of(model, layer).register_forward_pre_hook(
            lambda _, arguments, layer=layer: inputs.update({layer: arguments[0]})
        )
    with torch.no_grad():
        model(**text)
    for layer, x in list(inputs.items()):
        record(folder / f"{layer}.npz", block_of(model, layer), x)


def main(folder, hub_name=None):
    torch.manual_seed(0)
    if hub_name:
        return record_real(folder, hub_name)
    for family in FAMILIES:
        write(folder / family, new_model(family))
        fused = {"save_original_format": False, "max_shard_size": "20KB"}
        write(folder / f"{family}-fused-sharded", new_model(family), **fused)
    for dtype in ("bfloat16", "float16", "float64"):
        write(folder / dtype, new_model("qwen2_moe").to(getattr(torch, dtype)))
    write(folder / "sharded", new_model("qwen3_moe"), max_shard_size="20KB")
    write_fp8(folder / "fp8")
    write_mxfp4(folder / "mxfp4")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
