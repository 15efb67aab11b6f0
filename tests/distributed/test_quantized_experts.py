"""Quantised experts that are spread over ranks."""

import paddle
import paddle.distributed as dist
from numpy.testing import assert_array_equal
from paddle import nn
from support import Backend, assert_close
from support.quantized import matrices_of
from support.ranks import on_ranks
from support.spread import check_step, spread_case
from support.training import pretend_busy

from paddle_moe import MoE, add_lora, parallel, quantize

TOKENS, SIZES = [70, 0, 37], (128, 64, 25, 3)


def quantized_case(backend, group, format):
    own, whole, *rest = spread_case(backend, TOKENS, group, SIZES, bias=True)
    for case in (own, whole):
        quantize(case.moe, format)
        del case.parameters["up_weight"], case.parameters["down_weight"]
    weights = whole.weights() | matrices_of(whole.moe.experts)
    whole.weights = weights.copy
    return own, whole, *rest


def with_every_exchange(backend, group):
    case = quantized_case(backend, group, "int4")
    check_step(*case)
    parallel.limit_tokens(case[0].moe, 80)
    check_step(*case)
    parallel.limit_tokens(case[0].moe, None)
    check_step(*case, layer=paddle.jit.to_static(case[0].moe, full_graph=True))


def moved_and_saved(backend, group, folder):
    own, whole, rows, _ = quantized_case(backend, group, "fp8")
    model, expected = nn.Sequential(own.moe), whole.expected()["y"][rows]
    parallel.add_spares(model).eval()
    pretend_busy(model, 5)
    assert parallel.rebalance(model, None)["0.experts"].moved > 0
    assert len(own.moe.experts.placement.copies[5]) > 1
    assert_close(model(own.x), expected, backend.tolerance)
    parallel.save_checkpoint(folder, model)

    paddle.set_default_dtype(backend.dtype)
    for ep_group in (group, None):
        fresh = quantize(nn.Sequential(MoE(*SIZES, bias=True, ep_group=ep_group)), "fp8")
        parallel.load_checkpoint(folder, fresh)
        assert_close(fresh(own.x), expected, backend.tolerance)
    paddle.set_default_dtype("float32")


def adapters_train_as_in_one_process(group):
    inputs, updates = paddle.randn([group.nranks, 20, 64]), []
    dist.broadcast(inputs, 0)
    for ep_group in (group, None):
        paddle.seed(0)
        model = add_lora(quantize(MoE(64, 64, 6, 2, ep_group=ep_group), "mxfp4"), 8)
        model.router.weight.trainable = True  # DataParallel needs a parameter that all ranks share.
        tiles = model.experts.matrices()[0].numpy()
        optimizer = paddle.optimizer.SGD(1.0, [p for p in model.parameters() if p.trainable])
        x, wrapped = inputs, model
        if ep_group:
            x, wrapped = inputs[group.rank].clone(), paddle.DataParallel(model)
            optimizer = parallel.prepare(wrapped, optimizer)
        (wrapped(x) - x).square().mean().backward()
        optimizer.step()
        assert_array_equal(model.experts.matrices()[0].numpy(), tiles)
        updates.append(model.experts.up_lora.b.numpy())
    assert updates[0].any()
    assert_close(updates[0], updates[1][2 * group.rank :][:2], 1e-5)


def in_every_way(backend, folder):
    group = dist.init_parallel_env()
    with_every_exchange(backend, group)
    moved_and_saved(backend, group, folder)
    adapters_train_as_in_one_process(group)


def test_on_three_ranks(device, tmp_path):
    backend = Backend(device, "bfloat16" if device == "gpu" else "float32")
    on_ranks(3, in_every_way, backend, tmp_path, device=device)
