"""`info`, `bench`, and the messages for a Paddle that does not suit the machine."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import paddle
import pytest
from support.ranks import on_ranks

from paddle_moe import Experts, MoE
from paddle_moe.__main__ import main
from paddle_moe.cli import info, spread_bench, timing
from paddle_moe.dispatch.all_to_all import AllToAllDispatcher
from paddle_moe.dispatch.pipeline import PipelinedDispatcher
from paddle_moe.ops import hardware

SMALL = ("--tokens", "64", "--d-model", "32", "--d-hidden", "16")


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
    assert main(["bench", *SMALL, "--bias"]) == 0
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


def status_and_report(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as report:
        return main(arguments), report.getvalue()


def changing(owner, name, change):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments: change(original(*arguments)))


def scaled(y, value=1.0, gradient=1.0):
    wide = y.astype("float64")
    return (value * wide.detach() + gradient * (wide - wide.detach())).astype(y.dtype)


def info_under_faults():
    """Each fault is on the last rank only."""
    faults = {
        "none": contextlib.nullcontext(),
        "rows": changing(PipelinedDispatcher, "combine", lambda y: scaled(y, value=float("nan"))),
        "gradients": changing(PipelinedDispatcher, "combine", lambda y: scaled(y, gradient=1.01)),
        "kernels": mock.patch.object(info, "MoE", lambda *sizes: MoE(*sizes[:-1], "gelu")),
    }
    results = {}
    for name, fault in faults.items():
        is_last = paddle.distributed.get_rank() == 2
        with fault if is_last else contextlib.nullcontext():
            results[name] = status_and_report("info")
    return results


def test_info_checks_the_spread_layer_and_can_fail(device):
    first, *others = on_ranks(3, info_under_faults, device=device)
    assert {name: status for name, (status, _) in first.items()} == {
        name: int(name != "none") for name in first
    }
    assert others == [{name: (status, "") for name, (status, _) in first.items()}] * 2
    assert re.search(r"over 3 ranks.*\nbfloat16 [^\n]* ok\n", first["none"][1], re.S)
    assert re.search(r"float32 +nan .* WRONG\n  on rank 2: output", first["rows"][1])
    assert re.search(r"on rank 2: x.grad, .*experts.down_bias.grad", first["gradients"][1])
    assert "output," not in first["gradients"][1]
    assert re.search(r"\n1 .* ok\n2 .* WRONG\n", first["kernels"][1])


def bench_on_a_made_up_clock(saved):
    """The experts take 60 ms, the exchange 40, and the whole layer `saved` less than both."""
    clock = mock.Mock(now=0.0)

    def taking(seconds):
        def advance(result):
            clock.now += seconds
            return result

        return advance

    def scatter(rows, *_):
        clock.now += 0.1 + rows.shape[0] * rows.shape[1] * 4 / 2e9

    with (
        mock.patch.object(timing, "timeit", mock.Mock(default_timer=lambda: clock.now)),
        mock.patch.object(spread_bench.ops, "global_scatter", scatter),
        changing(Experts, "compute", taking(0.06)),
        changing(AllToAllDispatcher, "combine", taking(0.04)),
        changing(PipelinedDispatcher, "combine", taking(0.04)),
        changing(MoE, "forward", taking(-saved)),
    ):
        return status_and_report("bench", *SMALL)[1]


def bench_in_three_ways():
    made_up = [bench_on_a_made_up_clock(saved) for saved in (0, 0.03)]
    with mock.patch.object(timing, "_BATCH_SECONDS", 0.001):
        return *made_up, status_and_report("bench", *SMALL)[1]


def test_bench_times_the_spread_layer_and_its_exchange(device):
    (in_series, overlapped, real), others = on_ranks(2, bench_in_three_ways, device=device)
    assert others == ("", "", "")

    def figure(name, report):
        return float(re.search(rf"^{name} +(\S+)", report, re.M)[1])

    names = ("with backward", "compute alone", "exchange alone", "link", "hidden")
    assert [figure(name, in_series) for name in names] == [100, 60, 40, 2, 0]
    assert [figure(name, overlapped) for name in names] == [70, 60, 40, 2, 75]
    assert all(figure(name, real) > 0 for name in names[:-1])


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
