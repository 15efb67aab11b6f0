"""The pipelined exchange, however the ranks differ, against the float64 reference."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import Backend, assert_close, to_float64
from support.ranks import on_ranks
from support.spread import check_step, spread_case

from paddle_moe import MoE, SharedExpertOptions, add_lora
from paddle_moe.dispatch import pipeline
from paddle_moe.ops.library import native

TOKENS = [150, 0, 37]


def phased_on(ranks):
    return mock.patch.object(pipeline, "PHASED_BYTES", 0 if dist.get_rank() in ranks else 2**60)


def whichever_ranks_send_in_phases(backend, group):
    """The ranks hold 1, 4 or 5, and 16 or 17 experts. A width of 20 is not aligned in 16 bits."""
    for sizes in ((32, 16, 3, 2), (20, 16, 13, 5), (32, 16, 50, 7)):
        case = spread_case(backend, TOKENS, group, sizes, bias=True)
        outputs = []
        for ranks in ((), (0,), (1, 2), (0, 1, 2)):
            with phased_on(ranks):
                check_step(*case)
                outputs.append(to_float64(case[0].moe(case[0].x)))
        for y in outputs:
            assert_close(y, outputs[0], backend.tolerance)


def results_repeat(backend, group):
    own, *_ = spread_case(backend, [900, 700, 1100], group, (64, 32, 48, 6))
    first, *later = ({n: to_float64(t) for n, t in own.step().items()} for _ in range(3))
    for results in later:
        for name, values in first.items():
            assert_array_equal(results[name], values, name)


def without_the_pre_activation(backend, group):
    case = spread_case(backend, TOKENS, group, (32, 16, 50, 7))
    case[0].moe.eval()
    check_step(*case)


def beside_a_traced_peer(backend, group):
    case = spread_case(backend, [40, 9, 37], group, (32, 16, 13, 5))
    if group.rank == 1:
        paddle.jit.to_static(case[0].moe, full_graph=True)
    check_step(*case)


def input_gradients_travel_only_if_wanted(backend, group):
    own, whole, rows, experts = spread_case(backend, [40, 9, 37], group, (32, 16, 13, 5))
    expected, sent = whole.expected(), []
    homes = np.array(own.moe.experts.placement.expert_ranks)[whole.moe.router(whole.x).ids.numpy()]
    guests = np.delete((homes == group.rank).any(axis=1), rows).sum()
    for wanting in ((), (2,)):
        own.x.stop_gradient = group.rank not in wanting
        before = native.bytes_sent()
        results = own.step()
        sent.append(native.bytes_sent() - before)
        assert_close(results["up_weight"], expected["up_weight"][experts], backend.tolerance)
        if group.rank in wanting:
            assert_close(results["x"], expected["x"][rows], backend.tolerance)
    assert sent[1] - sent[0] == guests * 32 * own.x.element_size()


def lora_in_phases(backend, group):
    own, *_ = spread_case(backend, [40, 9, 37], group, (32, 16, 50, 7))
    add_lora(own.moe, rank=8)
    for adapter in (own.moe.experts.up_lora, own.moe.experts.down_lora):
        adapter.b.copy_(own.random(adapter.b.shape, 0.2).astype(adapter.b.dtype), True)
    own.parameters = dict(own.moe.experts.named_parameters())
    pipelined = {name: to_float64(result) for name, result in own.step().items()}
    with mock.patch.object(pipeline, "is_traced", return_value=True):
        for name, in_series in own.step().items():
            assert_close(in_series, pipelined[name], backend.tolerance, name)
    assert len(pipelined) == 6


def whichever_ranks_train_their_weights(backend, group):
    """That decides how the backward pass groups its phases."""
    case = spread_case(backend, TOKENS, group, (32, 16, 50, 7))
    for training in ((), (2,)):
        for weight in case[0].moe.experts.parameters():
            weight.stop_gradient = group.rank not in training
        check_step(*case)


def an_error_while_tokens_travel(backend, group):
    moe = MoE(32, 16, 12, 4, ep_group=group, shared=SharedExpertOptions(8))
    x = paddle.to_tensor(np.random.default_rng(0).standard_normal((500, 32), "float32"))
    y = moe(x).numpy()
    with mock.patch.object(moe.shared, "forward", side_effect=KeyError), pytest.raises(KeyError):
        moe(x)
    assert_array_equal(moe(x).numpy(), y)


def in_every_way(backends):
    group = dist.init_parallel_env()
    for backend in backends:
        for check in (
            whichever_ranks_send_in_phases,
            results_repeat,
            without_the_pre_activation,
            input_gradients_travel_only_if_wanted,
            lora_in_phases,
            whichever_ranks_train_their_weights,
        ):
            check(backend, group)
    beside_a_traced_peer(backends[0], group)
    an_error_while_tokens_travel(backends[0], group)


def test_on_three_ranks(device):
    other = "float64" if device == "cpu" else "bfloat16"
    on_ranks(3, in_every_way, [Backend(device, "float32"), Backend(device, other)], device=device)


def beside_other_transfers(backend):
    """As under `overlap_p2p_comm`: a stage steps while its next input and a sum are under way."""
    dist.init_parallel_env()
    stage, place = divmod(dist.get_rank(), 2)
    group, summing = ([dist.new_group(r) for r in ([0, 1], [2, 3])][stage] for _ in range(2))
    pipe = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][place]
    own, whole, rows, experts = spread_case(backend, [300, 200], group, (32, 16, 32, 4))
    expected = whole.expected()
    for step, sum_group in enumerate((summing, group) * 2):
        message, total = (paddle.full([2**18], value) for value in (float(step * (1 - stage)), 1.0))
        tasks = [dist.irecv(message, place, pipe)] if stage == 1 else []
        y = own.moe(own.x)
        tasks.append(dist.all_reduce(total, group=sum_group, sync_op=False))
        own.backward(y)
        if stage == 0:
            tasks.append(dist.isend(message, place + 2, pipe))
        for task in tasks:
            task.wait()
        assert (message.numpy() == step).all()
        assert (total.numpy() == 2).all()
        results = own.results(y)
        assert_close(results["x"], (step + 1) * expected["x"][rows], backend.tolerance)
        wanted = (step + 1) * expected["up_weight"][experts]
        assert_close(results["up_weight"], wanted, backend.tolerance)


def test_beside_a_pending_receive_and_a_reduction(device):
    on_ranks(4, beside_other_transfers, Backend(device, "float32"), device=device, shim=True)
