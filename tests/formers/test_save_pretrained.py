"""What `save_pretrained` writes after training, in stock PaddleFormers and in Transformers."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, to_float64
from tiny import (
    FAMILIES,
    TOKENS,
    Texts,
    arguments,
    assert_all_close,
    build,
    load,
    logits_of,
    needs_paddleformers,
    round_gates,
    state_of,
    train,
    trainer_for,
)

from paddle_moe.paddleformers import accelerate

pytestmark = needs_paddleformers
FORMS = {family: (family, False) for family in FAMILIES}
# PaddleFormers cannot export DeepSeek-V3's stacked experts, accelerated or not.
FORMS |= {f"{family}-stacked": (family, True) for family in ("qwen2_moe", "qwen3_moe", "glm4_moe")}
# Nor does it write Qwen3-Next under the keys of Transformers.
FOR_TRANSFORMERS = [form for form in FORMS if form != "qwen3_next"]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each form's folder, and the model that was saved there."""
    root, models = tmp_path_factory.mktemp("exports"), {}
    for form, (family, stacked) in FORMS.items():
        model = models[form] = accelerate(build(family, fd_fallback=stacked))
        train(trainer_for(model, arguments(root / "runs", max_steps=1)))
        round_gates(model)
        if family == "gpt_oss":
            model.config.num_local_experts = model.config.num_experts
        model.save_pretrained(str(root / form))
    return root, models


@pytest.fixture(scope="module")
def transformers_logits(exports):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs PyTorch")
    root, _ = exports
    np.save(root / "tokens.npy", TOKENS[:4])
    script = Path(__file__).with_name("transformers_logits.py")
    subprocess.run([sys.executable, script, root, *FOR_TRANSFORMERS], check=True, timeout=300)
    return {form: np.load(root / form / "logits.npy") for form in FOR_TRANSFORMERS}


@pytest.mark.parametrize("form", FORMS)
def test_stock_paddleformers_loads_it(form, exports):
    (root, models), (family, stacked) = exports, FORMS[form]
    stock = load(family, root / form, fd_fallback=stacked)
    assert_all_close(state_of(stock), state_of(models[form]), 0)
    if family != "ernie4_5_moe":  # Its stock block has no CPU kernels.
        assert_close(logits_of(stock), to_float64(logits_of(models[form])), 1e-5)


@pytest.mark.parametrize("form", FOR_TRANSFORMERS)
def test_transformers_loads_it(form, exports, transformers_logits):
    assert_close(logits_of(exports[1][form]), transformers_logits[form], 1e-5)


def test_the_example_in_the_docs(exports, tmp_path, monkeypatch):
    root, models = exports
    page = Path(__file__).parents[2] / "docs/paddleformers.md"
    names = {"source": str(root / "gpt_oss"), "dataset": Texts()}
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)[0], names)
    tuned = to_float64(logits_of(names["model"]))
    assert_close(logits_of(load("gpt_oss", tmp_path / "tuned")), tuned, 1e-5)
    assert not np.allclose(tuned, to_float64(logits_of(models["gpt_oss"])), atol=1e-4)
