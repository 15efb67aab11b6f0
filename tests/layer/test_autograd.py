"""The layer differentiates as one made of Paddle's own operators would."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from support import Case, assert_close, brute_force, to_float64, to_tensor
from support.brute_force import Expert, assert_same_grads, leaf, on_cpu

from paddle_moe import ExpertList, MoE, RouterOptions, SharedExpertOptions

WIDTH, EXPERTS = 8, 4


class TopK(nn.Layer):
    """Returns the ids as `paddle.topk` gives them, with `stop_gradient` unset."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, mask=None):
        scores, ids = paddle.topk(nn.functional.softmax(x @ self.weight), 2)
        return ids, scores


def fused_expert(up, down):
    return lambda rows: nn.functional.relu(rows @ up) @ down


@pytest.mark.parametrize("experts", ["fused", "own"])
@pytest.mark.parametrize("call", ["layer", "experts"])
def test_ids_straight_from_topk_leave_every_earlier_layer_its_gradient(device, call, experts):
    rng = np.random.default_rng(0)
    shapes = [(9, WIDTH), (WIDTH, WIDTH), (WIDTH, EXPERTS)]
    x, below, gate = leaves = [to_tensor(rng.normal(size=s), "float32", True) for s in shapes]
    make = (lambda e: Expert(e, WIDTH)) if experts == "own" else None
    moe = MoE(WIDTH, 6, EXPERTS, 2, "relu", router=TopK(gate), experts=make)
    hidden = x @ below
    y = moe(hidden) if call == "layer" else moe.experts(hidden, *moe.router(hidden))
    (hidden + y).square().sum().backward()

    with on_cpu():
        x, below, gate = expected = [leaf(tensor) for tensor in leaves]
        functions = [Expert(e, WIDTH, "float64") for e in range(EXPERTS)]
        if experts == "fused":
            functions = list(map(fused_expert, *map(leaf, moe.experts.parameters())))
        hidden = x @ below
        ids, scores = brute_force.top_k(nn.functional.softmax(hidden @ gate), 2)
        (hidden + brute_force.mix(functions, hidden, ids, scores)).square().sum().backward()
    assert_same_grads(leaves, expected)


WAYS = {"one operator": lambda moe: moe, "router, experts": lambda moe: lambda x: moe(x, True)[0]}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@each_way
@pytest.mark.parametrize("main_grad", [False, True])
def test_a_second_backward_pass_needs_a_retained_graph(plain_backend, way, main_grad):
    case = Case(plain_backend, bias=True)
    weight = case.parameters["up_weight"]
    if main_grad:
        weight.main_grad = None
    y = way(case.moe)(case.x)
    paddle.autograd.backward([y], [case.y_grad], retain_graph=True)
    case.backward(y)
    twice = {"up_weight": weight.main_grad if main_grad else weight.grad, "x": case.x.grad}
    case.check({name: grad / 2 for name, grad in twice.items()})
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        case.backward(y)


@each_way
def test_a_second_derivative_raises(plain_backend, way):
    case = Case(plain_backend)
    (slope,) = paddle.grad(way(case.moe)(case.x).square().sum(), case.x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        slope.square().sum().backward()


def test_paddle_grad_leaves_main_grad_alone(plain_backend):
    case = Case(plain_backend)
    weight = case.parameters["down_weight"]
    weight.main_grad = paddle.zeros_like(weight)
    grads = paddle.grad(case.moe(case.x), [case.x, weight], case.y_grad)
    case.check(dict(zip(["x", "down_weight"], grads, strict=True)))
    assert not weight.main_grad.numpy().any()


def test_a_hook_beside_fleets_changes_what_reaches_main_grad(plain_backend):
    case = Case(plain_backend)
    up, down = case.parameters["up_weight"], case.parameters["down_weight"]
    up.register_hook(lambda grad: 2 * grad)
    paddle.autograd.backward([MixPrecisionLayer(case.moe)(case.x)], [case.y_grad])
    case.check({"up_weight": up.main_grad / 2, "down_weight": down.main_grad})


@pytest.mark.parametrize("layout", ["misaligned", "transposed"])
def test_main_grad_may_be_any_view(backend, layout):
    case = Case(backend, 300, (64, 64, 4, 2), activation="gelu")
    weight, dtype = case.parameters["up_weight"], max(backend.dtype, "float32")
    if layout == "misaligned":  # As in a buffer that several parameters share.
        whole = paddle.ones([1 + weight.size], dtype)
        weight.main_grad = whole._slice(1, 1 + weight.size).reshape_(weight.shape)
    else:
        weight.main_grad = paddle.ones(weight.shape, dtype).transpose([0, 2, 1])
    case.backward(case.moe(case.x))
    case.check({"up_weight": to_float64(weight.main_grad) - 1})


def test_a_main_grad_of_the_wrong_type_is_refused(plain_backend):
    case = Case(plain_backend)
    weight = case.parameters["up_weight"]
    weight.main_grad = paddle.zeros_like(weight, "float64")
    with pytest.raises(Exception, match="main_grad must be float32 of shape"):
        case.backward(case.moe(case.x))


PADDED = {
    "fused": lambda: {"bias": True, "router": RouterOptions(balance_loss=1.0, z_loss=1.0)},
    "capacity": lambda: {"router": RouterOptions(capacity_factor=1.0, bias=True)},
    "shared expert": lambda: {"shared": SharedExpertOptions(4, gate=True)},
    "own experts": lambda: {"experts": lambda e: Expert(e, WIDTH)},
    "own router": lambda: {"router": TopK(paddle.create_parameter([WIDTH, EXPERTS], "float32"))},
}


@pytest.mark.parametrize("filling", [np.nan, np.inf])
@pytest.mark.parametrize("arguments", PADDED.values(), ids=PADDED)
def test_padding_reaches_no_gradient(device, arguments, filling):
    moe = MoE(WIDTH, 6, EXPERTS, 2, **arguments())
    rows, y_grad = np.random.default_rng(0).normal(size=(2, 11, WIDTH))
    real = np.arange(11) % 3 != 1

    def gradients(rows, y_grad, mask):
        moe.clear_gradients()
        y = moe(x := to_tensor(rows, "float32", True), mask=mask)
        paddle.autograd.backward([y], [to_tensor(y_grad, "float32")])
        return [to_float64(t) for t in (y, x.grad, *(p.grad for p in moe.parameters()))]

    padded = (np.where(real[:, None], values, filling) for values in (rows, y_grad))
    y, x_grad, *actual = gradients(*padded, to_tensor(real))
    assert not y[~real].any()
    assert not x_grad[~real].any()
    expected = gradients(rows[real], y_grad[real], None)
    for ours, unpadded in zip([y[real], x_grad[real], *actual], expected, strict=True):
        assert_close(ours, unpadded, 1e-5)


class Normalizing(nn.Layer):
    """Gives NaN for a row of zeros, and counts the rows that it trains on."""

    def __init__(self, _):
        super().__init__()
        self.linear, self.rows_seen = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, rows):
        self.rows_seen += len(rows) * self.training
        return self.linear(rows / rows.square().sum(-1, keepdim=True).sqrt())


@pytest.mark.parametrize("chosen", [1, -1])
def test_an_idle_expert_sees_no_row_and_gets_zeros(device, chosen):
    experts = ExpertList(Normalizing, 3)
    x = to_tensor(np.ones((2, WIDTH)), "float32", True)
    experts(x, paddle.full([2, 1], chosen, "int64"), paddle.ones([2, 1])).sum().backward()
    for number in range(3):
        assert experts[number].rows_seen == 2 * (number == chosen)
        assert experts[number].linear.bias.grad.tolist() == [2 * (number == chosen)] * WIDTH
        assert np.isfinite(experts[number].linear.weight.grad.numpy()).all()
