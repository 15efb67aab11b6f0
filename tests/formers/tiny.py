"""Tiny PaddleFormers models of each family, and its Trainer on CPU."""

import importlib
import importlib.util
import sys
import types
from unittest import mock

import numpy as np
import paddle
import pytest
from support import assert_close, to_float64

needs_paddleformers = pytest.mark.skipif(
    importlib.util.find_spec("paddleformers") is None, reason='needs the "paddleformers" extra'
)

UNIFIED = dict.fromkeys(["save_checkpoint_format", "load_checkpoint_format"], "unified_checkpoint")
# The Trainer keeps master gradients only under AMP, which leaves all in float32 on CPU.
MASTER_GRADIENTS = {"amp_master_grad": True, "bf16": True, "fp16_opt_level": "O1"}
TOKENS = np.random.default_rng(0).integers(3, 64, [64, 13])
COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
    "use_cache": False,
    "fuse_rms_norm": False,
}
QWEN3 = {"num_experts": 8, "head_dim": 8, "norm_topk_prob": True}
QWEN2 = {"num_experts": 8, "shared_expert_intermediate_size": 20}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, **QWEN2}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "n_shared_experts": 1}
GROUPED |= {"first_k_dense_replace": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
GROUPED |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
YARN = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 64}
YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = {"q_lora_rank": 16, "kv_lora_rank": 16, "rope_scaling": YARN, **GROUPED}
DEEPSEEK |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
DEEPSEEK |= {"max_position_embeddings": 64}
GPT_OSS = {"num_local_experts": 8, "head_dim": 8, "intermediate_size": 12}
ERNIE = {"moe_num_experts": 8, "moe_k": 2, "moe_num_shared_experts": 1, "head_dim": 8}
ERNIE |= {"moe_layer_start_index": 1, "moe_layer_end_index": 1, "moe_group": "dummy"}
ERNIE |= {"num_nextn_predict_layers": 0, "moe_use_aux_free": True}
FAMILIES = {
    "qwen2_moe": ("Qwen2MoeForCausalLMDeprecated", QWEN2),
    "qwen3_moe": ("Qwen3MoeForCausalLMDeprecated", QWEN3),
    "qwen3_next": ("Qwen3NextForCausalLM", HYBRID),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "glm4_moe": ("Glm4MoeForCausalLMDeprecated", {"head_dim": 8, **GROUPED}),
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
    "ernie4_5_moe": ("Ernie4_5_MoeForCausalLM", ERNIE),
}


def model_class(family):
    _stand_in_for_paddlefleet()
    module = importlib.import_module(f"paddleformers.transformers.{family}.modeling")
    return getattr(module, FAMILIES[family][0])


def _stand_in_for_paddlefleet():
    """It is not on PyPI. Several families' modules import it, but these classes do not use it."""
    operators = types.ModuleType("paddlefleet_ops")
    operators.is_deep_ep_available = lambda: False
    provider = types.ModuleType("paddleformers.transformers.gpt_provider")
    provider.GPTModelProvider = type("GPTModelProvider", (), {"transform_rules": {}})
    for module in (operators, provider):
        sys.modules.setdefault(module.__name__, module)


def build(family, **settings):
    """Each tensor's values depend on its key alone, so they are the same in every layout."""
    kind = model_class(family)
    config = kind.config_class(**(COMMON | FAMILIES[family][1] | settings))
    config._attn_implementation = "eager"
    model = kind(config)
    for key, tensor in model.state_dict().items():
        if "inv_freq" not in key:
            values = np.random.default_rng(list(key.encode())).normal(size=tensor.shape)
            spread = 0.05 if "correction_bias" in key else 0.2
            tensor.set_value((spread * values + ("norm" in key)).astype("float32"))
    return model


def recomputing(model, reentrant=True):
    config = model.config
    config.recompute_granularity, config.recompute_method = "full", "uniform"
    config.recompute_num_layers, config.recompute_use_reentrant = 1, reentrant
    return model


def with_lora(model, *targets):
    from paddleformers.peft import LoRAConfig, LoRAModel

    paddle.seed(1)
    adapted = LoRAModel(model, LoRAConfig(target_modules=list(targets), r=2))
    for key, parameter in adapted.named_parameters():
        if "lora" in key:
            parameter.set_value(paddle.linspace(-1, 1, parameter.size).reshape(parameter.shape))
    return adapted


def load(family, folder, **settings):
    model = model_class(family).from_pretrained(str(folder), dtype="float32", **settings)
    model.config._attn_implementation, model.config.fuse_rms_norm = "eager", False
    model.train()  # Stock GPT-OSS weights the experts wrongly in evaluation.
    return model


def logits_of(model):
    return model(paddle.to_tensor(TOKENS[:4]), return_dict=True).logits


def state_of(model):
    return {key: to_float64(tensor) for key, tensor in model.state_dict().items()}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert_close(np.asarray(actual[key]), np.asarray(values), tolerance, key)


def auxiliary_gradients(call, weight, x):
    x = x.detach()
    x.stop_gradient = False
    (0 * call(x)).sum().backward()
    return {"x": to_float64(x.grad), "weight": to_float64(weight.grad)}


def gradients_from(loss_of, weight, x):
    x = x.detach()
    x.stop_gradient = False
    of_x, of_weight = paddle.grad(loss_of(x), [x, weight])
    return {"x": to_float64(of_x), "weight": to_float64(of_weight)}


class Texts(paddle.io.Dataset):
    def __len__(self):
        return len(TOKENS)

    def __getitem__(self, index):
        return {"input_ids": TOKENS[index, :-1], "labels": TOKENS[index, 1:]}


def arguments(folder, **changes):
    from paddleformers.trainer import TrainingArguments

    settings = {
        "output_dir": str(folder),
        "device": "cpu",
        "do_train": True,
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.03,
        "lr_scheduler_type": "constant",
        # So large that updates follow the gradients' size, which Adam would otherwise hide.
        "adam_epsilon": 0.1,
        "amp_master_grad": False,
        "dataloader_shuffle": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return TrainingArguments(**(settings | changes))


def trainer_for(model, args):
    from paddleformers.trainer import Trainer

    return Trainer(model=model, args=args, train_dataset=Texts())


def train(trainer, **options):
    """Return each logged figure's values, step by step."""
    from paddleformers.trainer import TrainerCallback

    figures = {}

    class Recorder(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            for name, value in logs.items() if "loss" in logs else ():
                figures.setdefault(name, []).append(value)

    trainer.callback_handler.callbacks.insert(0, Recorder())  # Where the reporters are.
    with mock.patch("paddle.device.synchronize"):  # It raises on CPU.
        trainer.train(**options)
    return figures


def trained(trainer, **options):
    """Return those figures, and under "updates" how far each tensor moved."""
    before = state_of(trainer.model)
    figures = {name: np.array(values) for name, values in train(trainer, **options).items()}
    return figures | {"updates": {k: v - before[k] for k, v in state_of(trainer.model).items()}}


def round_gates(model):
    """PaddleFormers exports them as bfloat16."""
    for key, tensor in model.state_dict().items():
        if key.endswith("gate.weight"):
            tensor.set_value(tensor.astype("bfloat16").astype("float32"))
