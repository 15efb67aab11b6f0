"""Users' own routers and experts, on one rank and on several."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import assert_close, brute_force, static_program, to_float64, to_tensor
from support.brute_force import Expert, assert_same_grads, leaf, on_cpu
from support.ranks import on_ranks

from paddle_moe import ExpertList, MoE, set_aux_loss_scale

WIDTH = 8


class FixedChoices(nn.Layer):
    """Takes its ids from a table, and learns the scores."""

    def __init__(self, ids, dtype="float32"):
        super().__init__()
        self.ids = ids
        start = nn.initializer.Assign(
            np.cos(np.arange(2 * WIDTH)).reshape(-1, 2).astype("float32").astype(dtype)
        )
        self.weight = self.create_parameter([WIDTH, 2], None, dtype, False, start)

    def forward(self, x, mask=None):
        scores = nn.functional.sigmoid(paddle.matmul(x, self.weight))
        return to_tensor(self.ids), scores, scores.square().mean()


def check_against_a_loop(used_experts, spread):
    group = dist.init_parallel_env() if spread else None
    size, rank = (group.nranks, group.rank) if spread else (1, 0)
    rng = np.random.default_rng(0)
    xs, y_grads = rng.standard_normal((2, size, 11, WIDTH)).astype("float32")
    ids = rng.choice([-1, *used_experts], (size, 11, 2))
    router = FixedChoices(ids[rank])
    moe = MoE(WIDTH, 1, 4, 2, ep_group=group, router=router, experts=lambda e: Expert(e, WIDTH))
    set_aux_loss_scale(moe, 3.0)
    y = moe(x := to_tensor(xs[rank], trainable=True))
    paddle.autograd.backward([y], [to_tensor(y_grads[rank])])

    with on_cpu():
        experts = [Expert(e, WIDTH, "float64") for e in range(4)]
        for other in range(size):
            its_x, its_router = leaf(xs[other]), FixedChoices(ids[other], "float64")
            _, scores, loss = its_router(its_x)
            its_y = brute_force.mix(experts, its_x, ids[other], scores)
            ((its_y * to_tensor(y_grads[other], "float64")).sum() + 3 * loss).backward()
            if other == rank:
                assert_close(y, to_float64(its_y), 1e-5)
                assert_same_grads([x, router.weight], [its_x, its_router.weight])
    for e in moe.experts.local_experts:
        assert_same_grads(moe.experts[e].parameters(), experts[e].parameters())


@pytest.mark.parametrize("used_experts", [[0, 1, 2, 3], [1], []], ids=str)
def test_on_one_rank(device, used_experts):
    check_against_a_loop(used_experts, spread=False)


def with_busy_and_idle_ranks():
    for used_experts in ([0, 1, 2, 3], [1], []):
        check_against_a_loop(used_experts, spread=True)
    moe = MoE(WIDTH, 1, 4, 2, ep_group=dist.get_group(0), experts=lambda e: Expert(e, WIDTH))
    x = to_tensor(np.ones((3 * dist.get_rank(), WIDTH)), "float32", trainable=True)
    paddle.autograd.backward([y := moe(x)], [x.detach()])
    assert y.shape == x.shape
    assert all(parameter.grad is not None for parameter in moe.experts.parameters())


@pytest.mark.parametrize("size", [2, 4])
def test_on_several_ranks(device, size):
    on_ranks(size, with_busy_and_idle_ranks, device=device)


def test_an_own_routers_loss_can_be_taken_and_its_padding_is_dropped(device):
    moe = MoE(WIDTH, 4, 4, 2, router=FixedChoices(np.ones((3, 2), int)))
    y, loss = moe(paddle.ones([3, WIDTH]), True, to_tensor([1, 0, 1]))
    assert y.numpy().any(-1).tolist() == [True, False, True]
    assert not loss.stop_gradient


class SquaredWeight(nn.Layer):
    """A router whose loss has the gradient 6."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([1], default_initializer=nn.initializer.Constant(3.0))

    def forward(self, x):
        return paddle.zeros([3, 2], "int64"), paddle.ones([3, 2]), self.weight.square().sum()


def test_an_own_routers_loss_is_added_in_each_backward_pass():
    moe = MoE(WIDTH, 4, 4, 2, router=SquaredWeight())
    total = moe(paddle.ones([3, WIDTH])).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert moe.router.weight.grad.item() == 12


@pytest.mark.parametrize("full_graph", [True, False])
def test_an_own_routers_loss_is_never_left_out_of_a_trace(device, full_graph):
    moe, x = MoE(WIDTH, 4, 4, 2, router=SquaredWeight()), paddle.ones([3, WIDTH])
    set_aux_loss_scale(moe, 0.5)
    paddle.jit.to_static(moe, full_graph=full_graph)(x).sum().backward()
    assert moe.router.weight.grad.item() == 3


def with_constant_experts_on_one_rank():
    group = dist.init_parallel_env()
    constant = Returns(lambda rows: paddle.ones(rows.shape))
    experts = ExpertList(lambda e: constant if e else nn.Identity(), 2, ep_group=group)
    x, scores = (to_tensor(np.full((2, width), 2), "float32", trainable=True) for width in (3, 1))
    paddle.autograd.backward([experts(x, to_tensor([[0], [1]]), scores)], [paddle.ones([2, 3])])
    return x.grad.tolist(), scores.grad.tolist()


def test_experts_that_ignore_their_input(device):
    expected = ([[2, 2, 2], [0, 0, 0]], [[6], [3]])
    assert on_ranks(2, with_constant_experts_on_one_rank, device=device) == [expected] * 2


class Returns(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ({"router": Returns(lambda x: x)}, TypeError, r"router must return \(ids, scores\)"),
        (
            {"experts": lambda _: Returns(lambda rows: rows[:1])},
            ValueError,
            "an expert must return",
        ),
        ({"experts": lambda _: None}, TypeError, "must return a paddle.nn.Layer"),
        ({"experts": nn.Identity()}, TypeError, "must be a function of an id"),
        ({"shared": 8}, TypeError, "shared must be a SharedExpertOptions"),
    ],
)
def test_bad_parts(parts, error, message):
    with pytest.raises(error, match=message):
        MoE(WIDTH, 4, 4, 2, **parts)(paddle.ones([3, WIDTH]))


def test_ids_and_scores_must_fit_the_tokens():
    experts, ids = ExpertList(lambda _: nn.Identity(), 2), to_tensor([[0], [1]])
    for x, scores in (([3, 4], [2, 1]), ([2, 4], [2, 2])):
        with pytest.raises(ValueError, match="must have shape"):
            experts(paddle.ones(x), ids, paddle.ones(scores))


def test_static_programs_are_refused():
    with static_program("cpu"), pytest.raises(RuntimeError, match="dygraph mode only"):
        MoE(WIDTH, 4, 4, 2, experts=lambda _: nn.Identity())(paddle.static.data("x", [3, WIDTH]))
