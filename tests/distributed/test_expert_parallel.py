"""The layer with its experts spread over ranks, against the float64 reference."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import (
    Backend,
    Case,
    assert_close,
    in_the_scope,
    parameters_of,
    static_program,
    to_tensor,
)
from support.ranks import on_ranks
from support.spread import SIZES, check_step, spread_case

import reference
from paddle_moe import Experts, MoE, RouterOptions, parallel
from paddle_moe._paddle.modes import IS_PADDLE_3
from paddle_moe.ops.library import native


def uneven_batches(backend):
    group = dist.init_parallel_env()
    for tokens in ([70, 9, 1, 33], [0, 40, 0, 5], [1, 0, 0, 0]):
        for bias in (False, True):
            check_step(*spread_case(backend, tokens[: group.nranks], group, bias=bias))


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_with_any_number_of_tokens(backend, size):
    on_ranks(size, uneven_batches, backend, device=backend.device)


def only_the_first_experts(backend):
    group = dist.init_parallel_env()
    own, whole, rows, experts = spread_case(
        backend, [20, 13, 0, 7][: group.nranks], group, bias=True
    )
    ids = np.resize([0, 0, 1, -1, 1, 99, 0], (whole.x.shape[0], 3))
    scores = np.random.default_rng(0).random(ids.shape, "float32")
    x, y_grad, weights = whole.rows(whole.x), whole.rows(whole.y_grad), whole.weights()
    expected = reference.experts(x, ids, scores.astype(float), weights, y_grad, "swiglu")

    own_scores = to_tensor(scores[rows], trainable=True)
    own.backward(y := own.moe.experts(own.x, to_tensor(ids[rows]), own_scores))
    for name, parameter in own.moe.experts.named_parameters():
        assert_close(parameter.grad, expected[name][experts], backend.tolerance, name)
    assert (group.rank > 0) == (not expected["up_weight"][experts].any())
    if rows.start < rows.stop:
        for name, actual in {"y": y, "x": own.x.grad, "scores": own_scores.grad}.items():
            assert_close(actual, expected[name][rows], backend.tolerance, name)


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_whose_experts_get_nothing_has_zero_gradients(plain_backend, size):
    on_ranks(size, only_the_first_experts, plain_backend, device=plain_backend.device)


def traced(backend):
    group = dist.init_parallel_env()
    for full_graph in (True, False):
        own, *rest = spread_case(backend, [12, 30], group, bias=full_graph)
        check_step(own, *rest, paddle.jit.to_static(own.moe, full_graph=full_graph))


def test_to_static(plain_backend):
    on_ranks(2, traced, plain_backend, device=plain_backend.device)


def bytes_of_a_step():
    group = dist.init_parallel_env()
    experts = Experts(1024, 8, 4, ep_group=group)
    x = paddle.ones([10, 1024])
    x.stop_gradient = False
    ids = to_tensor(np.tile([0, 2, 3, 1, 2, 0], (10, 1)))
    before = native.bytes_sent()
    y = experts(x, ids, paddle.ones([10, 6]))
    forward = native.bytes_sent() - before
    paddle.autograd.backward([y], [paddle.ones_like(y)])
    return forward, native.bytes_sent() - before - forward


def test_a_token_travels_once_to_a_rank(device):
    row, choices, header = 4 * 1024, 4 * 6, 260
    expected = (10 * (2 * row + 2 * choices) + header, 10 * (2 * row + choices) + header)
    assert on_ranks(2, bytes_of_a_step, device=device) == [expected] * 2


def start_of_model(spread=True):
    group = dist.init_parallel_env() if spread else None
    paddle.seed(7)
    model = paddle.nn.Sequential(
        MoE(8, 4, 4, 2, ep_group=group),
        MoE(8, 4, 4, 2, ep_group=group, experts=lambda _: paddle.nn.Linear(8, 8)),
        paddle.nn.Linear(8, 8),
    )
    return {name: tensor.numpy() for name, tensor in copy.deepcopy(model).state_dict().items()}


@pytest.mark.parametrize("size", [2, 4])
def test_an_expert_starts_alike_under_every_layout_and_unlike_the_others(device, size):
    alone = start_of_model(spread=False)
    for rank, state in enumerate(on_ranks(size, start_of_model, device=device)):
        for name, values in state.items():
            own = np.split(alone[name], size)[rank] if values.ndim == 3 else alone[name]
            assert_array_equal(values, own, name)
    listed = [alone[f"1.experts.{expert}.weight"] for expert in range(4)]
    for experts in (alone["0.experts.up_weight"], alone["0.experts.down_weight"], listed):
        assert len({expert.tobytes() for expert in experts}) == 4


def capacity_of_two():
    group = dist.init_parallel_env()
    moe = MoE(4, 4, 4, 1, ep_group=group, router=RouterOptions(capacity_factor=1.5))
    moe.router.weight.set_value(np.eye(4, dtype="float32"))
    preferred = [[0, 0, 1, 3], [0, 0, 0, 1]][group.rank]
    return moe.router(to_tensor(np.eye(4)[preferred], "float32")).ids.flatten().tolist()


def test_ranks_share_a_capacity_and_the_lowest_comes_first(device):
    assert on_ranks(2, capacity_of_two, device=device) == [[0, 0, 1, 3], [0, -1, -1, 1]]


RATE, LIMIT = 0.25, 2.0


def feed_of(step, rank):
    rng = np.random.default_rng([step, rank])
    return {name: rng.standard_normal((5 + 9 * rank, 16), "float32") for name in ("x", "y_grad")}


def minimize_on_rank(device, ep_size):
    dist.init_parallel_env()
    group = parallel.expert_group(ep_size)
    paddle.seed(dist.get_rank())  # The copies must be made to agree.
    with static_program(device) as run:
        x, y_grad = (paddle.static.data(name, [None, 16]) for name in ("x", "y_grad"))
        moe = MoE(16, 24, 4, 2, "swiglu", True, group, router=RouterOptions(balance_loss=8.0))
        optimizer = paddle.optimizer.SGD(RATE, grad_clip=paddle.nn.ClipGradByGlobalNorm(LIMIT))
        parallel.prepare(moe, optimizer).minimize((moe(x) * y_grad).sum())
        steps = []
        for step in range(4):
            run(feed_of(step, dist.get_rank()), [])
            steps.append(in_the_scope(parameters_of(moe)))
    return steps


@pytest.mark.parametrize(("size", "ep_size"), [(2, 2), (4, 2)])
def test_minimize_averages_dense_gradients_and_keeps_experts_apart(device, size, ep_size):
    ranks = on_ranks(size, minimize_on_rank, device, ep_size, device=device, shim=size > ep_size)

    def whole(step, first_rank=0):
        parts = [rank[step] for rank in ranks[first_rank : first_rank + ep_size]]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return {
            name: v.astype(float) for name, v in (joined | {"router": parts[-1]["router"]}).items()
        }

    for step in range(1, 4):
        before, outs = whole(step - 1), []
        for feed in (feed_of(step, rank) for rank in range(size)):
            x, y_grad = feed["x"].astype(float), feed["y_grad"].astype(float)
            outs.append(reference.layer(x, before, y_grad, 1, "swiglu", 2, True, 8.0))
        grads = {name: np.mean([out[name] for out in outs], 0) for name in before}
        norm = np.sqrt(sum(np.sum(grad**2) for grad in grads.values()))
        assert norm > LIMIT
        for name, after in whole(step, size - ep_size).items():
            assert_close(before[name] - after, RATE * LIMIT / norm * grads[name], 1e-5, name)


def into_main_grad(backend, frozen):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    case = Case(backend, 300, (136, 72, 5, 2), bias=True)
    if frozen:
        case.parameters[frozen].stop_gradient = True
    trained = {name: p for name, p in case.parameters.items() if not p.stop_gradient}
    MixPrecisionLayer(paddle.nn.ParameterList(trained.values()), "bfloat16")
    return case, trained


@pytest.mark.parametrize("frozen", [None, "up_weight"])
def test_weight_gradients_go_straight_into_main_grad(backend, frozen):
    if backend.dtype == "float64":
        pytest.skip("main_grad is float32")
    if backend[:2] == ("cpu", "bfloat16") and not IS_PADDLE_3:
        pytest.skip("fleet's hook needs a sum of bfloat16, which its CPU lacks")
    case, trained = into_main_grad(backend, frozen)
    weight = case.parameters["down_weight"]
    case.backward(case.moe(case.x))
    y = case.moe(case.x)
    # It is replaced between the passes, by values next to which 16 bits would lose a gradient.
    weight.main_grad = paddle.full(weight.shape, 64, "float32")
    passed_on = []
    weight.register_hook(lambda grad: passed_on.append(grad is not None and grad._is_initialized()))
    case.backward(y)

    expected = case.expected()
    assert not any(passed_on)
    assert_close(case.x.grad, 2 * expected["x"], backend.tolerance)
    for name, parameter in trained.items():
        actual = parameter.main_grad.numpy().astype(float)
        one_pass = actual - 64 if parameter is weight else actual / 2
        assert_close(one_pass, expected[name], backend.tolerance, name)


def test_groups_that_do_not_fit():
    on_ranks(2, with_bad_groups, shim=True)


def with_bad_groups():
    group = dist.init_parallel_env()
    with pytest.raises(ValueError, match=r"num_experts = 1 leaves some of ep_group.s 2 ranks"):
        MoE(8, 8, 1, 1, ep_group=group)
    others = [dist.new_group([rank]) for rank in (1, 0)][group.rank]
    with pytest.raises(ValueError, match="ep_group holds ranks"):
        MoE(8, 8, 4, 2, ep_group=others)
    with pytest.raises(ValueError, match="size must be between 1 and 2"):
        parallel.expert_group(3)
    case = Case(Backend("cpu", "float32"), sizes=SIZES, ep_group=group)
    with pytest.raises(ValueError, match="d_model"):
        case.moe.experts(paddle.ones([2, 5]), to_tensor([[0], [7]]), paddle.ones([2, 1]))
