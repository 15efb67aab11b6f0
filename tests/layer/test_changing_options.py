"""Options that are changed are checked and take effect, and parts that do not fit are refused."""

import dataclasses

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from support import to_float64, to_tensor

from paddle_moe import Experts, MoE, Router, RouterOptions, update_selection_bias
from paddle_moe._paddle.tensors import dtype_name

CHANGES = {
    "scoring": {"scoring": "sigmoid"},
    "renormalize": {"renormalize": False},
    "scale": {"scale": 2.5},
    "jitter": {"jitter": 0.5},
    "num_groups": {"num_groups": 4, "top_groups": 1},
    "top_groups": {"num_groups": 2, "top_groups": 1},
    "selection_bias": {"selection_bias": True},
    "bias_update_rate": {"selection_bias": True, "bias_update_rate": 0.1},
    "balance_loss": {"balance_loss": 1.0},
    "balance_over": {"balance_loss": 1.0, "balance_over": "sequence"},
    "z_loss": {"z_loss": 1.0},
    "capacity_factor": {"capacity_factor": 0.5},
}


def behaviour(moe):
    x = to_tensor(np.random.default_rng(0).normal(size=(3, 9, 8)), "float32")
    paddle.seed(1)
    moe.clear_gradients()
    moe(x)
    update_selection_bias(moe)
    (y := moe(x)).square().sum().backward()
    return [list(moe.state_dict()), y.tolist(), moe.router.weight.grad.tolist()]


def layer(top_k=2, **options):
    paddle.seed(0)
    return MoE(8, 4, 8, top_k, router=RouterOptions(**options))


def test_every_option_is_tried():
    names = {field.name for field in dataclasses.fields(RouterOptions)}
    assert names == {*CHANGES, "bias", "keep_float32", "return_logits"}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_option_acts_as_if_given_at_first(device, change):
    moe, plain = layer(), behaviour(layer())
    moe.router.options = dataclasses.replace(moe.router.options, **change)
    assert behaviour(moe) == behaviour(layer(**change)) != plain
    moe.router.options = RouterOptions()
    assert behaviour(moe) == plain


def test_top_k_can_be_changed(device):
    moe = layer()
    moe.router.top_k = 3
    assert behaviour(moe) == behaviour(layer(top_k=3))


def test_a_refused_change_changes_nothing():
    moe = layer(4, num_groups=4, top_groups=2)
    before = behaviour(moe)
    for name, value, message in [
        ("options", RouterOptions(num_groups=4, top_groups=1), "top_k must be at most the 2"),
        ("options", RouterOptions(num_groups=3, top_groups=2), "num_groups must divide"),
        ("options", RouterOptions(bias=True), "bias cannot be changed"),
        ("options", {"scale": 2}, "must be a RouterOptions"),
        ("top_k", 5, "top_k must be at most the 4"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            setattr(moe.router, name, value)
    assert behaviour(moe) == before


def test_keep_float32_is_refused_once_the_weight_is_rounded():
    moe = layer()
    moe.to(dtype="bfloat16")
    with pytest.raises(ValueError, match="already bfloat16"):
        moe.router.options = RouterOptions(keep_float32=True)


@pytest.mark.parametrize(("name", "value"), [("top_k", 3), ("options", RouterOptions(scale=2.0))])
def test_a_change_that_a_whole_trace_cannot_follow_warns(name, value):
    moe = layer()
    paddle.jit.to_static(moe.forward, full_graph=True)(paddle.ones([1, 8]))
    with pytest.warns(UserWarning, match="keeps the old values") as caught:
        setattr(moe.router, name, value)
    assert caught[-1].filename == __file__


def test_parts_that_do_not_fit():
    with pytest.raises(ValueError, match="among 8 experts, but there are only 4"):
        MoE(8, 4, 4, 2, router=Router(8, 8, 2))
    with pytest.raises(ValueError, match="top_k is 2, but the router chooses 3"):
        MoE(8, 4, 4, 2, router=Router(8, 4, 3))
    moe = layer()
    with pytest.raises(TypeError, match="pass a mask as mask="):
        moe(paddle.ones([1, 8]), paddle.to_tensor([False]))
    moe.experts = Experts(8, 4, 4)
    with pytest.raises(ValueError, match="among 8 experts, but there are only 4"):
        moe(paddle.ones([1, 8]))


@pytest.mark.parametrize("cast", ["decorate", "to", "default"])
def test_a_router_kept_in_float32_chooses_as_before(device, cast):
    if (device, cast) == ("cpu", "decorate"):
        pytest.skip("it casts nothing on a CPU")
    expected = layer(keep_float32=True)
    paddle.set_default_dtype("bfloat16" if cast == "default" else "float32")
    moe = layer(keep_float32=True)
    paddle.set_default_dtype("float32")
    if cast == "decorate":
        paddle.amp.decorate(moe, level="O2", dtype="bfloat16")
    elif cast == "to":
        moe.to(dtype="bfloat16")
    assert dtype_name(moe.router.weight) == "float32"
    assert dtype_name(moe.experts.up_weight) == "bfloat16"

    x = to_tensor(np.random.default_rng(0).normal(size=(2000, 8)), "bfloat16")
    with paddle.amp.auto_cast(device == "gpu", level="O2", dtype="bfloat16"):
        routing = moe.router(x)
    wide = expected.router(to_tensor(to_float64(x), "float32"))
    assert_array_equal(routing.ids.numpy(), wide.ids.numpy())
    assert_array_equal(routing.scores.numpy(), wide.scores.numpy())
