"""The commands, the benchmark and the documented scripts under Paddle's launcher, on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import paddle
import pytest
from support import DEMO_TEXT
from support.ranks import free_port

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
NUM_GPUS = paddle.device.cuda.device_count()
ON_LOOPBACK = {
    "POD_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
}
# NCCL lets ranks share a card only if they claim different hosts.
OWN_HOST = "import os\nos.environ['NCCL_HOSTID'] = os.environ['PADDLE_TRAINER_ID']\n"


def cards_for(ranks):
    """The launcher's arguments that deal the visible GPUs out to these ranks."""
    labels = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(NUM_GPUS)))).split(",")
    return ["--devices", ",".join(labels[rank % NUM_GPUS] for rank in ranks)] if NUM_GPUS else []


@contextlib.contextmanager
def launched(folder, script, *arguments, nodes=1, ranks=4):
    """Yield each node's launcher. Whatever is left of them afterwards is ended."""
    (folder / "script.py").write_text(OWN_HOST * (0 < NUM_GPUS < ranks) + script)
    master, launchers = f"127.0.0.1:{free_port()}", []
    try:
        for node in range(nodes):
            command = [sys.executable, "-m", "paddle.distributed.launch", "--master", master]
            command += ["--nnodes", str(nodes), "--rank", str(node), "--log_dir", f"node{node}"]
            command += cards_for(range(node * ranks // nodes, (node + 1) * ranks // nodes))
            command += ["--nproc_per_node", str(ranks // nodes), "script.py", *arguments]
            how = {"cwd": folder, "env": os.environ | ON_LOOPBACK, "start_new_session": True}
            launchers.append(subprocess.Popen(command, **how))
        yield launchers
    finally:
        for launcher in launchers:
            launcher.terminate()  # It ends its ranks first.
            launcher.wait(60)


def running(module):
    announce = "import os, runpy\nprint('pid', os.getpid())"
    return f"{announce}\nrunpy.run_module({module!r}, None, '__main__')"


def log_of(folder, rank=0):
    path = folder / "node0" / f"workerlog.{rank}"
    return path.read_text(errors="replace") if path.exists() else ""


def held_out_losses(report):
    return [float(loss) for loss in re.findall(r"held-out (\d\.\d+)", report)]


def test_the_demo_trains_on_four_ranks_of_two_nodes(tmp_path):
    (tmp_path / "text.txt").write_text(DEMO_TEXT, "utf-8")
    arguments = ["demo", "--text", "text.txt", "--steps", "40"]
    with launched(tmp_path, running("paddle_moe"), *arguments, nodes=2) as launchers:
        assert [launcher.wait(TIMEOUT) for launcher in launchers] == [0, 0]
    assert re.search("on each of 4 rank.*Held-out loss .* beats", log_of(tmp_path), re.S)
    assert not held_out_losses(log_of(tmp_path, 1))


def test_killing_a_rank_ends_the_job_with_an_error(tmp_path):
    with launched(tmp_path, running("paddle_moe"), "demo", "--steps", "100000") as (launcher,):
        deadline = time.monotonic() + TIMEOUT
        while "Loss in nats" not in log_of(tmp_path):
            assert time.monotonic() < deadline
            assert launcher.poll() is None
            time.sleep(0.2)
        time.sleep(2)
        os.kill(int(re.search(r"pid (\d+)", log_of(tmp_path, 2))[1]), signal.SIGKILL)
        assert launcher.wait(60) != 0


def test_info(tmp_path):
    with launched(tmp_path, running("paddle_moe"), "info", ranks=2) as (launcher,):
        assert launcher.wait(TIMEOUT) == 0
    assert "spread over 2 ranks" in log_of(tmp_path)


def test_the_benchmark_counts_half_the_bytes_for_top_eight_on_four_ranks(tmp_path):
    with launched(tmp_path, running("benchmarks"), "--shapes", "qwen3") as (launcher,):
        assert launcher.wait(TIMEOUT) == 0
    assert float(re.search(r"\| qwen3 \| 8 \|.* (\S+) \|", log_of(tmp_path))[1]) >= 2


@pytest.mark.parametrize("index", [0, 1], ids=["fleet", "without fleet"])
def test_the_documented_scripts(tmp_path, index):
    page = (ROOT / "docs/distributed.md").read_text("utf-8")
    script = re.findall(r"```python\n(.*?)```", page, re.S)[index]
    with launched(tmp_path, script, ranks=2) as (launcher,):
        assert launcher.wait(TIMEOUT) == 0


def test_the_fleet_example(tmp_path):
    script = (ROOT / "examples/with_fleet.py").read_text("utf-8")
    with launched(tmp_path, script, ranks=2) as (launcher,):
        assert launcher.wait(TIMEOUT) == 0
    first, *_, last = map(float, re.findall(r"step \d+: loss (\S+)", log_of(tmp_path)))
    assert last < first / 4
    assert (tmp_path / "checkpoint/checkpoint.json").exists()
