"""The router's choices, and both routes of the balance loss."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle.distributed.fleet.utils import recompute
from support import Backend, Case, assert_close, to_tensor

from paddle_moe import MoE, Router, RouterOptions, set_aux_loss_scale

BALANCED = {"balance_loss": 64.0}  # Heavy, so that its gradient is a large part of the total.


def router_whose_logits_are_its_input(num_experts, top_k, **options):
    router = Router(num_experts, num_experts, top_k, options=RouterOptions(**options))
    router.weight.set_value(np.eye(num_experts, dtype="float32"))
    return router


def test_choices_come_best_first_and_ties_go_to_the_lower_expert(device):
    almost = np.nextafter(np.float32(1), np.float32(2))
    logits = [[1, 3, 3, 2], [5, 5, 5, 5], [1, 1, almost, -1], [-3, -1, -2, -1]]
    ids = router_whose_logits_are_its_input(4, 3)(to_tensor(logits, "float32")).ids
    assert ids.tolist() == [[1, 2, 3], [0, 1, 2], [2, 0, 1], [1, 3, 2]]


@pytest.mark.parametrize("num_experts", [3, 32, 33, 128, 200, 257, 700])
def test_choices_among_many_ties(device, num_experts):
    logits = np.random.default_rng(0).integers(-4, 4, (50, num_experts))
    top_k = min(num_experts, 35)
    ids = router_whose_logits_are_its_input(num_experts, top_k)(to_tensor(logits, "float32")).ids
    assert_array_equal(ids.numpy(), np.argsort(-logits, axis=1, kind="stable")[:, :top_k])


def test_scores_without_renormalizing(backend):
    case = Case(backend, options={"renormalize": False})
    case.check(case.step())


def test_a_single_renormalized_score_is_one(device):
    router = router_whose_logits_are_its_input(2, 1, renormalize=True)
    assert router(to_tensor([[0.0, 1.0]], "float32")).scores.tolist() == [[1.0]]


def test_logits_are_not_rounded_to_16_bits(gpu):
    case = Case(Backend("gpu", "bfloat16"), 500, (64, 8, 16, 4))
    routing, expected = case.moe.router(case.x), case.expected()
    assert routing.scores.dtype == paddle.float32
    assert_array_equal(routing.ids.numpy(), expected["ids"])


def test_an_even_load_has_a_balance_loss_of_one(device):
    router = router_whose_logits_are_its_input(4, 2, balance_loss=1.0)
    logits = [np.roll([3.0, 2, 0, 0], shift) for shift in range(4)]
    assert router(to_tensor(logits, "float32")).aux_loss.item() == pytest.approx(1)


def test_the_balance_loss_counts_every_choice(device):
    router = router_whose_logits_are_its_input(4, 2, balance_loss=1.0)
    logits = np.log([[0.4, 0.3, 0.2, 0.1]] * 2)
    assert router(to_tensor(logits, "float32")).aux_loss.item() == pytest.approx(1.4)


@pytest.mark.parametrize(("tokens", "options"), [(50, {}), (0, BALANCED)])
def test_no_weight_or_no_tokens_give_a_loss_of_zero(plain_backend, tokens, options):
    case = Case(plain_backend, tokens, options=options)
    assert case.moe(case.x, return_aux=True)[1].item() == 0


@pytest.mark.parametrize("renormalize", [True, False])
def test_returned_loss_is_differentiable_and_not_added_twice(backend, renormalize):
    case = Case(backend, 300, (32, 48, 8, 2), BALANCED | {"renormalize": renormalize})
    y, aux = case.moe(case.x, return_aux=True)
    (case.objective(y, aux.dtype) + 3 * aux).backward()
    case.check(case.results(y) | {"aux": aux}, case.expected(aux_grad=3.0))


def test_returned_loss_that_is_ignored_adds_nothing(plain_backend):
    case = Case(plain_backend, options=BALANCED)
    case.check(case.step(lambda x: case.moe(x, return_aux=True)[0]))


def test_backward_from_the_loss_alone(plain_backend):
    case = Case(plain_backend, options=BALANCED)
    case.moe(case.x, return_aux=True)[1].backward()
    case.y_grad = paddle.zeros_like(case.y_grad)
    case.check({"router": case.moe.router.weight.grad, "x": case.x.grad}, case.expected(1.0))


def test_plain_call_adds_the_gradient_in_training_only(plain_backend):
    case = Case(plain_backend, options=BALANCED)
    case.check(case.step(), case.expected(aux_grad=1.0))
    case.moe.eval()
    case.check(case.step(), case.expected(aux_grad=0.0))


@pytest.mark.parametrize("wrap", [float, paddle.to_tensor], ids=["number", "tensor"])
def test_the_added_gradient_follows_the_scale(backend, wrap):
    case = Case(backend, options=BALANCED)
    for scale in (4.0, 0.0, 0.25):
        set_aux_loss_scale(paddle.nn.Sequential(case.moe), wrap(scale))
        case.check(case.step(), case.expected(aux_grad=scale))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_adds_the_gradient_once(plain_backend, reentrant):
    case = Case(plain_backend, options=BALANCED)
    results = case.step(
        lambda x: recompute(case.moe, x, use_reentrant=reentrant, preserve_rng_state=False)
    )
    case.check(results, case.expected(aux_grad=1.0))


def test_a_hook_sees_the_loss_detached(plain_backend):
    case, seen = Case(plain_backend, options=BALANCED), []
    case.moe.router.register_forward_post_hook(lambda _, __, routing: seen.append(routing))
    case.moe(case.x)
    assert seen[0].aux_loss.stop_gradient
    assert_close(seen[0].aux_loss, case.expected()["aux"], plain_backend.tolerance)


@pytest.mark.parametrize("cast", ["to", "astype", "decorate"])
def test_the_scale_and_the_selection_bias_stay_float32_when_the_model_is_cast(cast, device):
    moe = MoE(8, 8, 4, 2, router=RouterOptions(selection_bias=True, **BALANCED))
    set_aux_loss_scale(moe, 65537.0)
    moe.router.selection_bias.set_value(np.full(4, 1.001, "float32"))
    model = paddle.nn.Sequential(moe)
    if cast == "decorate":
        paddle.amp.decorate(model, level="O2", dtype="float16")
    else:
        getattr(model, cast)(dtype="float16")
    if cast != "to" and moe.router.weight.dtype != paddle.float16:
        pytest.skip("this Paddle does not cast that way on this device")
    assert moe.router.weight.dtype == paddle.float16
    assert moe.router._fixed["_loss_scale"].item() == 65537
    assert model.state_dict()["0.router.selection_bias"].tolist() == [np.float32(1.001)] * 4


def test_float16_training_needs_the_scale(device):
    moe = MoE(8, 8, 4, 2, router=RouterOptions(**BALANCED))
    moe.to(dtype="float16")
    with pytest.raises(RuntimeError, match="set_aux_loss_scale"):
        moe(to_tensor(np.ones((3, 8)), "float16"))
