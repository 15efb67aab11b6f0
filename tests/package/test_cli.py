"""`info`, `bench`, and the messages for a Paddle that does not suit the machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

from paddle_moe import MoE
from paddle_moe.__main__ import main
from paddle_moe.cli import info
from paddle_moe.ops import hardware


def test_info_checks_each_type(device, capsys):
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    assert f"Paddle      {paddle.__version__}" in report
    assert len(re.findall(r"(blas|portable|wgmma) .* ok", report)) == {"cpu": 2, "gpu": 5}[device]


def test_info_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(info, "MoE", lambda *sizes: MoE(*sizes[:-1], "gelu"))
    assert main(["info"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_bench_times_the_given_shape(device, capsys):
    assert main(["bench", "--tokens", "64", "--d-model", "32", "--d-hidden", "16", "--bias"]) == 0
    times = re.findall(r"(\S+) ms +(\S+) TFLOP/s", capsys.readouterr().out)
    flops = [float(ms) * float(rate) * 1e9 for ms, rate in times]
    assert flops == pytest.approx([n * 2 * 64 * 2 * 3 * 32 * 16 for n in (1, 3)], rel=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-k", "99"], "top_k must be between 1 and 16"),
        (["--tokens", "0"], "--tokens must be between"),
        (["--tokens", "9999999999"], "--tokens must be between"),
    ],
)
def test_bench_refuses_with_the_cause(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["bench", *flags])
    assert message in capsys.readouterr().err


def test_info_runs_in_a_new_process():
    """Where nothing has been imported before Paddle, as pytest has here."""
    command = [sys.executable, "-m", "paddle_moe", "info"]
    assert subprocess.check_output(command, text=True, timeout=120).count(" ok\n") >= 2


def test_a_missing_paddle_is_named():
    command = [sys.executable, "-S", "-c", "import paddle_moe"]
    how = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONPATH": ""}}
    result = subprocess.run(command, capture_output=True, text=True, check=False, **how)
    assert "ImportError: paddle_moe needs PaddlePaddle" in result.stderr


def test_a_gpu_beside_the_cpu_build_gets_a_warning(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    monkeypatch.setattr(hardware, "visible_cards", lambda: (90,))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.warns(RuntimeWarning, match=r"(?s)CPU only.*sm_90.*install paddlepaddle-gpu"):
        hardware.warn_of_an_unused_gpu()


def no_kernel_image(*_):
    raise OSError("no kernel image is available for execution on the device")


@pytest.mark.parametrize(
    ("arch", "ones", "message"),
    [
        (90, no_kernel_image, "install paddlepaddle-gpu"),
        (90, paddle.zeros, "install paddlepaddle-gpu"),
        (70, paddle.ones, "from sm_75 on, and gpu:0 is sm_70"),
    ],
)
def test_a_card_that_cannot_be_driven_is_refused(monkeypatch, arch, ones, message):
    monkeypatch.setattr(hardware, "cards", lambda: (arch,))
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:0")
    monkeypatch.setattr(paddle, "ones", ones)
    hardware.require_usable.cache_clear()
    with pytest.raises(RuntimeError, match=message):
        MoE(8, 8, 4, 2)
