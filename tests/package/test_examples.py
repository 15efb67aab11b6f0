"""The scripts in examples/ do what they say. The one for fleet runs in test_launch.py."""

import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import DEMO_TEXT

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY_FLAGS = ("--model", "model", "--text", "text.txt", "--output", "tuned")
TINY_LOSS = "3.1985"  # What Transformers gives for `tiny_granite`, before the tuning.
needs_transformers = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason='needs the "test-pretrained" extra'
)


def test_one_process(device, capsys):
    runpy.run_path(str(EXAMPLES / "one_process.py"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 4


def test_static_inference(device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "static_inference.py"))
    assert float(re.search(r"from dygraph: (\S+)", capsys.readouterr().out)[1]) < 1e-6


@pytest.fixture
def tiny_granite(tmp_path, monkeypatch):
    """A random model in `model` and a text in `text.txt`, in the current folder."""
    from tokenizers import Tokenizer, models

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(DEMO_TEXT, "utf-8")
    Path("model").mkdir()
    letters = sorted(set(DEMO_TEXT + "\r\ufeff"))
    Tokenizer(models.BPE({c: i for i, c in enumerate(letters)}, [])).save("model/tokenizer.json")
    config = {"model_type": "granitemoe", "vocab_size": len(letters), "tie_word_embeddings": True}
    config |= {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 24}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 500.0}
    config |= {"num_local_experts": 6, "num_experts_per_tok": 3, "rms_norm_eps": 0.1}
    config |= {"attention_multiplier": 0.7, "embedding_multiplier": 3.0}
    config |= {"residual_multiplier": 0.6, "logits_scaling": 2.0}
    Path("model/config.json").write_text(json.dumps(config))

    block = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    block |= {f"self_attn.{part}_proj": (32 if part in "qo" else 16, 32) for part in "qkvo"}
    moe = {"router.layer": (6, 32), "input_linear": (6, 48, 32), "output_linear": (6, 32, 24)}
    block |= {f"block_sparse_moe.{name}": shape for name, shape in moe.items()}
    shapes = {"embed_tokens": (len(letters), 32), "norm": (32,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(tensors, "model/model.safetensors", {"format": "pt"})


@pytest.fixture
def granite(tiny_granite, monkeypatch):
    """The script as a module, with the usual flags."""
    monkeypatch.syspath_prepend(EXAMPLES / "granite")
    monkeypatch.setattr(sys, "argv", ["granite", *TINY_FLAGS])
    spec = importlib.util.spec_from_file_location("granite", EXAMPLES / "granite/__main__.py")
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    return script


def inputs_of(granite, *flags):
    with mock.patch.object(sys, "argv", [*sys.argv, *flags]):
        return granite.read_inputs(granite.parse_arguments())


def assert_granite_is_tuned(report):
    """The script fails by itself if the logits differ or the loss does not fall."""
    differences = dict(re.findall(r"(.*): logits differ by (\S+)", report))
    assert float(differences["Decoder against the source"]) < 2e-5
    moved, kept = (float(differences[f"Tuned model against the {m}"]) for m in ("source", "export"))
    assert moved > 10 * kept


@needs_transformers
@pytest.mark.huge
@pytest.mark.timeout(960)
@pytest.mark.parametrize("flags", [TINY_FLAGS, ("--output", "tuned")], ids=["tiny", "published"])
def test_granite_against_transformers(tiny_granite, flags):
    command = [sys.executable, EXAMPLES / "granite", *flags]
    report = subprocess.check_output(command, text=True, timeout=900)
    assert_granite_is_tuned(report)
    assert flags != TINY_FLAGS or f"in Transformers: {TINY_LOSS} before" in report


@pytest.fixture
def granite_alone(granite):
    """Transformers is slow to import, so the decoder reads the folders in its place."""

    def in_paddle(folder, windows):
        return granite.evaluate(granite.Decoder(granite.Checkpoint(folder)), windows)

    granite.in_transformers = in_paddle
    granite.ProcessPoolExecutor = lambda *_: ThreadPoolExecutor(1)
    return granite


@needs_transformers
def test_granite_on_a_tiny_model(granite_alone, capsys):
    granite_alone.main()
    assert_granite_is_tuned(report := capsys.readouterr().out)
    assert f"in Paddle: {TINY_LOSS} before" in report


@needs_transformers
def test_granite_exports_nothing_unless_the_loss_falls(granite_alone):
    granite_alone.tune = lambda *_: None
    with pytest.raises(SystemExit, match="did not fall"):
        granite_alone.main()
    assert not Path("tuned").exists()


@needs_transformers
def test_granite_notices_an_export_without_the_tuning(granite_alone, monkeypatch):
    monkeypatch.setattr("paddle_moe.export_pretrained", lambda _, *paths: shutil.copytree(*paths))
    with pytest.raises(SystemExit, match="does not give the tuned logits"):
        granite_alone.main()


@needs_transformers
def test_granite_reads_a_text_from_windows_alike(granite):
    Path("windows.txt").write_text(DEMO_TEXT, "utf-8-sig", newline="\r\n")
    np.testing.assert_equal(inputs_of(granite, "--text", "windows.txt")[1], inputs_of(granite)[1])


@needs_transformers
def test_granite_trains_on_nothing_that_it_holds_out(granite):
    Path("text.txt").write_text("a" * 9000 + "b" * 1000)
    corpus = inputs_of(granite)[1]
    assert not np.isin(corpus.held_out, corpus.batches).any()


@needs_transformers
@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        (["--text", "absent.txt"], {}, "absent.txt: No such file"),
        ([], {"text.txt": b""}, "too short"),
        ([], {"text.txt": b"bab " * 100}, "too short"),
        ([], {"text.txt": DEMO_TEXT.encode("latin-1")}, "not UTF-8"),
        ([], {"text.txt": DEMO_TEXT.encode("utf-16")}, "not UTF-8"),
        ([], {"model/config.json": b'{"model_type": "mixtral"}'}, "must be 'granitemoe'"),
        ([], {"model/config.json": b'{"rope_parameters": {"rope_type": "yarn"}}'}, "'yarn'"),
        (["--model", "./absent"], {}, "no such folder"),
        (["--output", "."], {}, "not empty"),
        (["--output", "model/tuned"], {}, "outside --model"),
        (["--output", "text.txt/tuned"], {}, "not a folder"),
        (["--steps", "0"], {}, "--steps must be positive"),
    ],
)
def test_granite_refuses_before_it_starts(granite, capsys, flags, files, message):
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(SystemExit) as refusal:
        inputs_of(granite, *flags)
    assert message in f"{refusal.value} {capsys.readouterr().err}"
