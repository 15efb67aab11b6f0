"""Transformers' side of the comparisons. It runs as a process of its own, which keeps PyTorch out
of the one that is tested:

    python open_models.py write FOLDER           tiny random models, and what their blocks compute
    python open_models.py record FOLDER NAME N.. what blocks N.. of a real model compute
    python open_models.py logits SOURCES EXPORTS what exported models compute, and what they should
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

LAYER = 1  # The last.
TOKENS = torch.arange(1, 15).reshape(2, 7)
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
QWEN2 = {"num_experts": 8, "shared_expert_intermediate_size": 40, **ROUTED}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, **QWEN2}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DEEPSEEK = {"n_shared_experts": 2, "q_lora_rank": 64, "kv_lora_rank": 64, **GROUPED, **ROUTED}
DEEPSEEK |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 3}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN2,
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **ROUTED},
    "qwen3_next": HYBRID,
    "qwen3_5_moe": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "deepseek_v3": DEEPSEEK,
    "kimi_k2": DEEPSEEK | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
    "glm4_moe": {"routed_scaling_factor": 1.5, **GROUPED, **ROUTED},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 24},
    "granitemoe": EIGHT,
    "gpt_oss": {"head_dim": 16, **EIGHT},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 3},
    "minimax_m2": {"head_dim": 16, **EIGHT},
}


def block_of(model, layer=LAYER):
    decoder = getattr(model.model, "language_model", model.model).layers[layer]
    return decoder.block_sparse_moe if hasattr(decoder, "block_sparse_moe") else decoder.mlp


def new_model(family, **changes):
    settings, kind = COMMON | FAMILIES[family] | changes, transformers.AutoModelForCausalLM
    if family == "qwen3_5_moe":
        settings = {"text_config": settings, "vision_config": VISION}
        kind = transformers.AutoModelForImageTextToText
    family = "deepseek_v3" if family == "kimi_k2" else family
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    for name, tensor in block_of(model).state_dict().items():
        tensor.normal_(0, 0.5 if family == "gpt_oss" and "experts" in name else 0.15)
    return model


def load_model(folder):
    settings = json.loads((folder / "config.json").read_text())
    if settings["model_type"] == "kimi_k2":  # Transformers knows it under this name only.
        settings["model_type"] = "deepseek_v3"
    kind = getattr(transformers, settings["architectures"][0])
    config = kind.config_class.from_dict(settings)
    model, report = kind.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), (folder, report)
    return model


def run(model, block_output=None):
    """Return the last block's input and the logits, with that block's output replaced if given."""
    inputs = []

    def hook(_, arguments, y):
        inputs.append(arguments[0])
        if block_output is not None:
            return (block_output, *y[1:]) if isinstance(y, tuple) else block_output

    with block_of(model).register_forward_hook(hook), torch.no_grad():
        logits = model(input_ids=TOKENS, use_cache=False).logits
    return inputs[0], logits


def record(path, block, x, **more):
    x = x.detach().clone().requires_grad_()
    y = block(x)
    y = y[0] if isinstance(y, tuple) else y
    y.backward(y_grad := torch.randn_like(y))
    np.savez(path, x=x.detach(), y=y.detach(), y_grad=y_grad, x_grad=x.grad, **more)


def write(folder, model, **how):
    model.save_pretrained(folder, **how)
    x = torch.randn(3, 11, model.config.get_text_config().hidden_size)
    record(folder / "expected.npz", block_of(model.float()), x, x_of_tokens=run(model)[0])


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def rewrite(folder, convert, **changes):
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= convert(key, tensor) if f"layers.{LAYER}.mlp." in key else {key: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, **changes)


def write_fp8(folder):
    """The expected values come from a model with the dequantised weights."""
    new_model("deepseek_v3", hidden_size=192, moe_intermediate_size=136).save_pretrained(folder)
    shutil.copytree(folder, plain := folder.with_name("fp8-dequantised"))
    dequantised = {}

    def quantise(key, weight):
        if "_proj" not in key:
            return {key: weight}
        scales = 1e-3 * (1 + 3 * torch.rand([-(-size // 128) for size in weight.shape]))
        spread = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        dequantised[key] = values.float() * spread
        return {key: values, f"{key}_scale_inv": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    rewrite(folder, quantise, quantization_config=settings)
    rewrite(plain, lambda key, weight: {key: dequantised.get(key, weight)})
    model, x = load_model(plain), torch.randn(3, 11, 192)
    record(folder / "expected.npz", block_of(model), x, x_of_tokens=run(model)[0])


def write_fp8_in_whole_blocks(folder):
    """Transformers' own decoder reads no others."""
    model = new_model("qwen3_moe")
    for weight in block_of(model).experts.state_dict().values():
        weight.copy_((weight * 512).to(torch.float8_e4m3fn).float() / 512)
    write(folder, model)

    def quantise(key, weight):
        if "_proj" not in key:
            return {key: weight}
        scales = torch.full([len(weight) // 8, weight.shape[1] // 4], 1 / 512)
        return {key: (weight * 512).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}

    settings = {"quant_method": "fp8", "weight_block_size": [8, 4]}
    rewrite(folder, quantise, quantization_config=settings)


def write_fp8_by_transformers(folder, family, **settings):
    """It quantises and saves the model itself. Only running that one would need a GPU."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model = new_model(family, hidden_size=128, intermediate_size=128, moe_intermediate_size=128)
    for weight in block_of(model).experts.state_dict().values():  # So that the scales differ.
        weight.mul_(
            0.1 + torch.rand(len(weight), weight.shape[1] // 64, 1).repeat_interleave(64, 1)
        )
    model.save_pretrained(plain := folder.with_name(f"{folder.name}-source"))
    config = transformers.FineGrainedFP8Config(weight_block_size=(64, 64), **settings)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        quantised = type(model).from_pretrained(plain, quantization_config=config)
    quantised.save_pretrained(folder)
    stored = block_of(quantised).state_dict()
    for name, weight in block_of(model).state_dict().items():
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            weight.copy_(stored[name].float() * torch.kron(scales.float(), torch.ones(64, 64)))
    record(folder / "expected.npz", block_of(model), torch.randn(3, 11, 128))


def write_mxfp4(folder):
    """The expected values come from Transformers' own decoder."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, packed = new_model("gpt_oss"), {}
    for layer in range(LAYER + 1):
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(block_of(model, layer).experts, name).data
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(122, 126, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed[f"model.layers.{layer}.mlp.experts.{name}"] = blocks, scales
    write(folder, model)
    tensors = load_file(folder / "model.safetensors")
    for key, (blocks, scales) in packed.items():
        del tensors[key]
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def write_ernie_for_paddle(folder):
    """`[in, out]`, gate and up in one tensor, and bfloat16 as U16 beside a float32 router."""
    model = new_model("ernie4_5_moe")
    for name, weight in block_of(model).state_dict().items():
        weight.copy_(weight.bfloat16() if "experts" in name else weight)
    write(folder, model)
    source, tensors = load_file(folder / "model.safetensors"), {}
    for key, tensor in source.items():
        if ".mlp." not in key or ".gate_proj." in key:
            continue
        if ".up_proj." in key:
            tensor = torch.cat([source[key.replace(".up_proj.", ".gate_proj.")], tensor])
        tensor = tensor.T.contiguous() if key.endswith(".weight") else tensor
        key = key.replace(".up_proj.", ".up_gate_proj.").replace("model.", "ernie.")
        tensors[key] = tensor.bfloat16().view(torch.uint16) if "_proj" in key else tensor
    save_file(tensors, folder / "model.safetensors", {"format": "np"})


def write_all(folder):
    for family in FAMILIES:
        write(folder / family, new_model(family))
        fused = {"save_original_format": False, "max_shard_size": "60KB"}
        write(folder / f"{family}-fused-sharded", new_model(family), **fused)
    for name in ("kimi_k2", "kimi_k2-fused-sharded"):
        edit_config(folder / name, model_type="kimi_k2")
    for dtype in ("bfloat16", "float16", "float64"):
        for parameter in (model := new_model("qwen2_moe")).parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype))  # But not the rotary table.
        write(folder / dtype, model)
    write(folder / "sharded", new_model("qwen3_moe"), max_shard_size="20KB")
    write(folder / "gelu", new_model("olmoe", hidden_act="gelu"))
    write(folder / "gelu_tanh", new_model("olmoe", hidden_act="gelu_pytorch_tanh"))
    write(folder / "empty-shared", new_model("deepseek_v3", n_shared_experts=0))
    write(folder / "no-shared", new_model("ernie4_5_moe", moe_num_shared_experts=0))
    write(folder / "prediction-layer", new_model("deepseek_v3"))
    edit_config(folder / "prediction-layer", num_hidden_layers=1, num_nextn_predict_layers=1)
    write_ernie_for_paddle(folder / "ernie-paddle")
    write_fp8(folder / "fp8")
    write_fp8_in_whole_blocks(folder / "fp8-whole-blocks")
    write_mxfp4(folder / "mxfp4")
    write_fp8_by_transformers(folder / "fp8-mixtral", "mixtral")
    write_fp8_by_transformers(folder / "fp8-granite", "granitemoe")
    write_fp8_by_transformers(folder / "fp8-ue8m0", "glm4_moe", scale_fmt="ue8m0")


def record_real(folder, hub_name, *layers):
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(hub_name)(__doc__, return_tensors="pt")
    inputs = {}
    for layer in map(int, layers):
        block_of(model, layer).register_forward_pre_hook(
            lambda _, arguments, layer=layer: inputs.update({layer: arguments[0]})
        )
    with torch.no_grad():
        model(**text)
    for layer, x in list(inputs.items()):
        record(folder / f"{layer}.npz", block_of(model, layer), x)


def record_logits(sources, exports):
    """Beside each export lies the output of the block that it was made from, on `TOKENS`."""
    for output in Path(exports).glob("*.npy"):
        source = load_model(sources / output.stem.partition("+")[0])
        np.savez(
            output.with_suffix(".npz"),
            before=run(source)[1],
            expected=run(source, torch.from_numpy(np.load(output)))[1],
            exported=run(load_model(output.with_suffix("")))[1],
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads cost tiny models more than they save.
    transformers.logging.disable_progress_bar()
    command = {"write": write_all, "record": record_real, "logits": record_logits}[sys.argv[1]]
    command(Path(sys.argv[2]), *sys.argv[3:])
