"""Runs a function on several ranks, as real processes on loopback: gloo on CPU, NCCL on GPU."""

import faulthandler
import importlib
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

TIMEOUT = 240


def preload(*modules):
    """Forking after one import saves seconds for each rank, but CUDA does not survive it."""
    multiprocessing.set_forkserver_preload(["numpy.random", "paddle", "paddle_moe", *modules])


preload()


def free_port():
    """One below the range that the system hands out, so that it stays free."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def on_ranks(size, function, *args, device="cpu", shim=False, phased=True):
    """Return each rank's `function(*args)`. If one fails, stop the rest and fail with its log.

    With `phased`, even the smallest batch is exchanged in phases, as a large one is.
    """
    import paddle

    num_gpus = paddle.device.cuda.device_count()
    context = multiprocessing.get_context("spawn" if num_gpus else "forkserver")
    inboxes = [context.SimpleQueue() for _ in range(size)] if shim and device == "cpu" else None
    job = pickle.dumps((function, args, phased))  # Opened once the rank has its environment.
    port = free_port()
    one_thread = mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, one_thread:
        stems = [Path(folder, str(rank)) for rank in range(size)]
        processes = []
        try:
            for rank, stem in enumerate(stems):
                environment = _environment(rank, size, port, device, num_gpus)
                processes.append(
                    context.Process(target=_be_rank, args=(environment, job, inboxes, stem))
                )
                processes[-1].start()
            _await(processes, stems)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [pickle.loads(stem.with_suffix(".result").read_bytes()) for stem in stems]


def _environment(rank, size, port, device, num_gpus):
    endpoints = [f"127.0.0.1:{port + other}" for other in range(size)]  # Only the first is bound.
    environment = {
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": size,
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "POD_IP": "127.0.0.1",
    }
    if device == "cpu":
        return environment | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"FLAGS_selected_gpus": rank % num_gpus, "NCCL_SOCKET_IFNAME": "lo"}
    if size > num_gpus:  # NCCL lets ranks share a card only if they claim different hosts.
        environment |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": 1}
    return environment


def _await(processes, stems):
    deadline = time.monotonic() + TIMEOUT
    while not all(stem.with_suffix(".result").exists() for stem in stems):
        ended = [rank for rank, process in enumerate(processes) if process.exitcode is not None]
        if ended or time.monotonic() > deadline:
            logs = [
                stems[r].with_suffix(".log").read_text(errors="replace") for r in ended or (0, -1)
            ]
            verdict = f"exit codes {[p.exitcode for p in processes]}" if ended else "timed out"
            raise AssertionError("\n".join([verdict, *(log[-3000:] for log in logs[:2])]))
        time.sleep(0.02)


def _be_rank(environment, job, inboxes, stem):
    os.environ.update({name: str(value) for name, value in environment.items()})
    with stem.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(TIMEOUT - 10)
    try:
        import paddle

        if "PADDLE_DISTRI_BACKEND" in environment:
            paddle.set_device("cpu")
        if inboxes:
            importlib.import_module("support.gloo_shim").install(inboxes)
        function, args, phased = pickle.loads(job)
        if phased:
            importlib.import_module("paddle_moe.dispatch.pipeline").PHASED_BYTES = 0
        stem.write_bytes(pickle.dumps(function(*args)))
        stem.rename(stem.with_suffix(".result"))
        time.sleep(TIMEOUT)  # Peers may still need this rank's store. The parent ends it.
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(1)
