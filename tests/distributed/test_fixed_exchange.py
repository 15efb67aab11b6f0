"""`parallel.limit_tokens`: an exchange that never waits for the device."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import Backend, assert_close, captured_step, to_float64, to_tensor
from support.ranks import on_ranks
from support.spread import check_step, spread_case

import reference
from paddle_moe import MoE, fmoe, parallel
from paddle_moe.ops.library import native

LIMIT = 24


def any_batch_within_the_limit(backend, group):
    for tokens in ([LIMIT] * 3, [5, 0, LIMIT], [0, 1, 0]):
        own, *rest = spread_case(backend, tokens, group, bias=True)
        parallel.limit_tokens(own.moe, LIMIT)
        check_step(own, *rest)


def one_expert_gets_every_slot(backend, group):
    own, whole, rows, experts = spread_case(backend, [LIMIT] * 3, group)
    parallel.limit_tokens(own.moe, LIMIT)
    ids, scores = np.full((3 * LIMIT, 3), 7), np.random.default_rng(0).random((3 * LIMIT, 3))
    x, y_grad = whole.rows(whole.x), whole.rows(whole.y_grad)
    expected = reference.experts(x, ids, scores, whole.weights(), y_grad, "swiglu")
    y = own.moe.experts(own.x, to_tensor(ids[rows]), to_tensor(scores[rows], "float32"))
    own.backward(y)
    assert_close(y, expected["y"][rows], backend.tolerance)
    assert_close(own.moe.experts.up_weight.grad, expected["up_weight"][experts], backend.tolerance)


def fastmoes_fused_layer(backend, group):
    paddle.set_default_dtype(backend.dtype)
    layer = fmoe.FMoETransformerMLP(2, 8, 8, world_size=group.nranks)
    paddle.set_default_dtype("float32")
    x = to_tensor(np.random.default_rng(group.rank).normal(size=(LIMIT, 8)), backend.dtype)
    expected = to_float64(layer(x))
    parallel.limit_tokens(layer, LIMIT)
    assert_close(layer(x), expected, backend.tolerance)
    with pytest.raises(ValueError, match=f"max_tokens = {LIMIT}"):
        layer(x.tile([2, 1]))


def too_many_tokens(backend, group):
    own, *rest = spread_case(backend, [LIMIT + 1] * 3, group)
    parallel.limit_tokens(own.moe, LIMIT)
    before = native.bytes_sent()
    with pytest.raises(ValueError, match=f"x holds {LIMIT + 1} tokens, .* max_tokens = {LIMIT}"):
        own.moe(own.x)
    assert native.bytes_sent() == before
    with pytest.raises(RuntimeError, match="only in dygraph"):
        paddle.jit.to_static(own.moe.forward, full_graph=True)(own.x)
    parallel.limit_tokens(own.moe, None)
    check_step(own, *rest)


def refusals(_backend, group):
    moe = MoE(8, 8, 6, 2, ep_group=group)
    with pytest.raises(ValueError, match="differ in max_tokens: its rank 0 has 4, and its rank 2"):
        parallel.limit_tokens(moe, 4 + group.rank // 2)
    with pytest.raises(ValueError, match="differ in top_k"):
        parallel.limit_tokens(MoE(8, 8, 6, 1 + group.rank, ep_group=group), 4)
    with pytest.raises(ValueError, match="differ in experts"):
        parallel.limit_tokens(MoE(8 + group.rank, 8, 6, 2, ep_group=group), 4)
    with pytest.raises(ValueError, match="max_tokens must be between 1 and"):
        parallel.limit_tokens(moe, 0)
    own = MoE(8, 8, 6, 2, ep_group=group, experts=lambda _: nn.Linear(8, 8))
    for layer in (own, fmoe.FMoE(1, 8, 3, expert=lambda width: nn.Linear(width, width))):
        with pytest.raises(ValueError, match="runs your own experts"):
            parallel.limit_tokens(nn.Sequential(moe, layer), 4)
    assert moe(paddle.ones([5, 8])).shape == [5, 8]


def rows_of_another_form(_backend, group):
    experts = MoE(8, 8, 6, 2, ep_group=group).experts
    parallel.limit_tokens(experts, 4)

    def call(top_k):
        return experts(
            paddle.ones([3, 8]), paddle.ones([3, top_k], "int64"), paddle.ones([3, top_k])
        )

    with pytest.raises(ValueError, match=r"top_k = 1, but its rank 2 sends .* top_k = 2"):
        call(1 + group.rank // 2)
    y = call(1).numpy()
    with pytest.raises(ValueError, match="call limit_tokens again"):
        call(2)
    parallel.limit_tokens(experts, 4)
    assert_close(call(2), 2 * y, 1e-6)


def ranks_in_different_layers_get_nan(_backend, group):
    layers = nn.LayerList([MoE(8, 8, 6, 2, ep_group=group) for _ in range(2)])
    parallel.limit_tokens(layers, 4)
    assert np.isnan(layers[group.rank // 2](paddle.ones([3, 8])).numpy()).all()

    parallel.limit_tokens(layers, 4)
    inputs = [to_tensor(np.ones((3, 8)), "float32", trainable=True) for _ in range(2)]
    outputs = [layers[0](x) for x in inputs]
    assert np.isfinite([y.numpy() for y in outputs]).all()
    outputs[group.rank // 2].sum().backward()
    assert np.isnan(inputs[group.rank // 2].grad.numpy()).all()


def in_every_way(backend):
    group = dist.init_parallel_env()
    for check in (
        any_batch_within_the_limit,
        one_expert_gets_every_slot,
        fastmoes_fused_layer,
        too_many_tokens,
        refusals,
        rows_of_another_form,
        ranks_in_different_layers_get_nan,
    ):
        check(backend, group)


def test_on_three_ranks(plain_backend):
    on_ranks(3, in_every_way, plain_backend, device=plain_backend.device)


def replay():
    """A capture fails if anything waits for the device, so this also shows that nothing does."""
    group = dist.init_parallel_env()
    backend, tokens = Backend("gpu", "bfloat16"), [LIMIT, 7, 15, 1][: group.nranks]
    own, whole, rows, experts = spread_case(backend, tokens, group, bias=True)
    parallel.limit_tokens(own.moe, LIMIT)
    with captured_step(own) as (graph, results):
        del results["router"]
        for _ in range(3):
            whole.x = whole.random(whole.x.shape)
            with paddle.no_grad():
                own.x.copy_(to_tensor(whole.rows(whole.x)[rows], backend.dtype), True)
            graph.replay()
            expected = whole.expected()
            for name, actual in results.items():
                wanted = expected[name][rows if name in ("x", "y") else experts]
                assert_close(actual, wanted, backend.tolerance, name)


@pytest.mark.parametrize("size", [2, 4])
def test_a_step_replays_from_a_cuda_graph_with_new_routing(gpu, size):
    on_ranks(size, replay, device="gpu")
