"""Fills the gaps that keep fleet's tensor and pipeline code from running on CPU ranks.

It stands in for transport and for kernels that only GPUs have. Every schedule, wrapper and
optimizer is fleet's own, and the package's operators still talk through gloo.
"""

import collections
import contextlib
import ctypes
import functools
import math
import os
import socket

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
)
from paddle.distributed.fleet.utils import tensor_fusion_helper

from paddle_moe._paddle import group_sharded
from support.ranks import free_port

Gloo = core.ProcessGroupGloo


class Finished:
    def wait(self, *_):
        return True


def install(inboxes):
    _give_each_group_a_store()
    _add_point_to_point(inboxes)
    _add_collectives()
    _keep_fused_buffers_on_the_host()
    _let_sharding_stages_see_a_gpu()
    for ops in (paddle._C_ops, paddle._legacy_C_ops):
        ops.c_identity = lambda x, *_: x.clone()
    dist.ParallelEnv._device_id = 0  # PipelineLayer reads it.
    tensor_parallel.broadcast_input_data = _broadcast_inputs


def _keep_fused_buffers_on_the_host():
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"  # It chooses an alignment.
    group_sharded_storage.device_guard = lambda *_: contextlib.nullcontext()
    storage = group_sharded_storage.ParamStorage
    storage.add_rank_params = functools.partialmethod(storage.add_rank_params, convert_gpu=False)


class _Except:
    """A module, but for some of its names."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _let_sharding_stages_see_a_gpu():
    """They insist on one, but only take its number and its alignment."""
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = _Except(module.core, is_compiled_with_cuda=lambda: True)
    group_sharded_optimizer_stage2.paddle = _Except(paddle, get_device=lambda: "gpu:0")
    group_sharded._device = lambda: "gpu"


def _give_each_group_a_store():
    """Otherwise all groups meet under the same keys, and read each other's addresses."""
    create, stores = Gloo.create, []

    def create_apart(store, rank, size, group_id=0):
        _send_without_delay()
        if group_id:
            key = f"port of {group_id}"
            port = free_port() if rank == 0 else int(store.get(key))
            stores.append(core.TCPStore("127.0.0.1", port, rank == 0, 0))  # Waits for nobody.
            _send_without_delay()
            if rank == 0:
                store.set(key, str(port))
        return create(stores[-1] if group_id else store, rank, size, group_id)

    Gloo.create = staticmethod(create_apart)


def _send_without_delay():
    """Else each of a store's answers takes 88 ms, and a group takes seconds to meet."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            own = socket.socket(fileno=descriptor)
            try:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            finally:
                own.detach()


def _memory(tensor, parts=1, part=0):
    size = math.prod(tensor.shape) * tensor.element_size() // parts
    return (ctypes.c_char * size).from_address(tensor.data_ptr() + part * size)


def _add_point_to_point(inboxes):
    """Gloo's own blocks, and its tags match only in groups of two."""
    me, arrived = int(os.environ["PADDLE_TRAINER_ID"]), collections.defaultdict(collections.deque)

    def group_of(backend):
        return next(g for g in dist.collective._group_map.values() if g.process_group is backend)

    def send(backend, tensor, peer, parts=1, part=0, sync_op=True):
        group, tensor = group_of(backend), tensor.contiguous()
        inboxes[group.ranks[peer]].put(((group.id, me), _memory(tensor, parts, part).raw))
        return Finished()

    def receive(backend, tensor, peer, parts=1, part=0, sync_op=True):
        group = group_of(backend)
        while not (waiting := arrived[group.id, group.ranks[peer]]):
            sender, content = inboxes[me].get()
            arrived[sender].append(content)
        memory = _memory(tensor, parts, part)
        assert len(memory) == len(waiting[0])
        memory.raw = waiting.popleft()
        return Finished()

    Gloo.send_partial, Gloo.recv_partial = send, receive
    Gloo.send = lambda backend, tensor, peer, sync_op=True: send(backend, tensor, peer)
    Gloo.recv = lambda backend, tensor, peer, sync_op=True: receive(backend, tensor, peer)
    Gloo._start_coalescing = Gloo._end_coalescing = lambda *_: None
    # NCCL runs a batch all at once. Here receives block, so they must come last.
    run_batch = p2p_communication.batch_send_recv_on_calc_stream
    p2p_communication.batch_send_recv_on_calc_stream = lambda batch: run_batch(
        sorted(batch, key=lambda call: "recv" in call.op.__name__)
    )


def _add_collectives():
    def all_gather_partial(backend, whole, tensor, parts, part, sync_op=True):
        return backend.all_gather_into_tensor(
            whole, tensor.reshape([parts, -1])[part].clone(), True
        )

    def reduce_scatter_tensor(backend, share, tensor, op, sync_op=True):
        total = tensor.detach().clone()
        backend.all_reduce(total, op, True)
        _memory(share).raw = _memory(total, backend.size(), backend.rank()).raw
        return Finished()

    def blocking(name):
        return lambda backend, *args, **kwargs: getattr(backend, name)(
            *args, **kwargs, sync_op=True
        )

    Gloo.all_gather_partial, Gloo.reduce_scatter_tensor = all_gather_partial, reduce_scatter_tensor
    for name in dir(Gloo):
        if name.endswith("_on_calc_stream"):
            setattr(Gloo, name, blocking(name.removesuffix("_on_calc_stream")))


@paddle.no_grad()
def _broadcast_inputs(hybrid, *inputs):
    """Fleet's own refuses CPU tensors before it does just this."""
    for tensor in inputs:
        group = hybrid.get_model_parallel_group()
        dist.broadcast(tensor, group.ranks[0], group)
