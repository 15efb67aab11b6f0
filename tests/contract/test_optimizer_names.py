"""What we rely on in Paddle's optimizers and its loss scaler."""

import paddle
from paddle import nn
from support.contracts import contract
from support.training import new_scaler

from paddle_moe._paddle import optimizers


def weight_of(value, dtype="float32"):
    return paddle.create_parameter([1], dtype, default_initializer=nn.initializer.Constant(value))


@contract("_parameter_list", "_param_groups")
def test_an_optimizer_lists_its_parameters_and_groups():
    weights, clip = [weight_of(1), weight_of(2)], nn.ClipGradByValue(1)
    groups = [{"params": weights[:1]}, {"params": weights[1:], "grad_clip": clip}]
    for given in (weights, groups):
        optimizer = paddle.optimizer.SGD(parameters=given)
        assert [weight.item() for weight in optimizers.parameters_of(optimizer)] == [1, 2]
    assert optimizers.clips_of(optimizer) == [None, None, clip]


@contract("_grad_clip", "ClipGradBase")
def test_a_step_calls_the_clip():
    class Doubling(optimizers.ClipGradBase):
        def __call__(self, gradients):
            return [(parameter, 2 * grad) for parameter, grad in gradients]

    optimizer = paddle.optimizer.SGD(1.0, [weight := weight_of(5)])
    optimizers.replace_clips(optimizer, lambda _: Doubling())
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == 3


@contract("_apply_optimize")
def test_the_update_alone():
    optimizer = paddle.optimizer.SGD(1.0, [weight := weight_of(5)])
    with paddle.no_grad():
        optimizers.append_update(optimizer, None, None, [(weight, paddle.ones([1]))])
    assert weight.item() == 4


@contract("_learning_rate")
def test_an_optimizer_keeps_its_schedule():
    for rate, expected in [(0.1, None), 2 * [paddle.optimizer.lr.StepDecay(0.1, 2)]]:
        assert optimizers.schedule_of(paddle.optimizer.SGD(rate, [weight_of(1)])) is expected


@contract("_create_accumulators", "_accumulators", "_master_weights")
def test_slots_are_kept_under_the_master_weights_name():
    weight = nn.Linear(1, 1).to(dtype="bfloat16").weight
    optimizer = paddle.optimizer.Momentum(parameters=[weight], multi_precision=True)
    optimizers.create_slots(optimizer, [weight])
    slots, master = optimizers.slots_of(optimizer, weight)
    assert list(slots) == ["velocity"]
    assert master.dtype == slots["velocity"].dtype == paddle.float32


def take_step(optimizer, weight):
    weight.sum().backward()
    optimizer.step()
    optimizer.clear_grad()


@contract("_create_accumulators")
def test_slots_follow_the_settings_of_their_group():
    weights = [weight_of(1), weight_of(1)]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "beta1": 0.5}]
    optimizer = paddle.optimizer.Adam(beta1=0.75, parameters=groups)
    optimizers.create_slots(optimizer, weights)
    slots = [optimizers.slots_of(optimizer, weight)[0] for weight in weights]
    assert [own["beta1_pow_acc"].item() for own in slots] == [0.75, 0.5]


@contract("_accumulators")
def test_the_slots_of_one_element_are_named_as_powers():
    weight = nn.Linear(2, 3).weight
    for kind in (paddle.optimizer.Adam, paddle.optimizer.AdamW, paddle.optimizer.Adamax):
        take_step(optimizer := kind(parameters=[weight]), weight)
        slots = optimizers.slots_of(optimizer, weight)[0]
        assert {(name.endswith("_pow_acc"), *slot.shape) for name, slot in slots.items()} == {
            (True, 1),
            (False, 2, 3),
        }


@contract("_accumulators_holder", "_opti_name_list")
def test_a_state_dict_waits_for_the_first_step_under_names_that_end_in_zero():
    first, second = (paddle.optimizer.Momentum(parameters=[w]) for w in 2 * [weight_of(1)])
    (weight,) = optimizers.parameters_of(first)
    take_step(first, weight)
    assert first._opti_name_list == list(first.state_dict()) == [f"{weight.name}_velocity_0"]
    second.set_state_dict(first.state_dict())
    for with_pending_state, velocity in [(True, 1), (False, 0)]:
        draft = optimizers.draft_with_slots(second, [weight], with_pending_state=with_pending_state)
        assert optimizers.slots_of(draft, weight)[0]["velocity"].item() == velocity
    assert list(second._accumulators_holder) == first._opti_name_list
    assert second._opti_name_list == []


@contract("_already_create_accumulat")
def test_a_step_keeps_adopted_slots():
    optimizer = paddle.optimizer.Momentum(1.0, 0.5, [weight := weight_of(5)])
    draft = optimizers.draft_with_slots(optimizer, [weight], with_pending_state=False)
    optimizers.slots_of(draft, weight)[0]["velocity"].fill_(4)
    optimizers.adopt_slots(optimizer, draft)
    assert getattr(optimizer, optimizers._name_of_served(optimizer)) == {weight.name}
    take_step(optimizer, weight)
    assert weight.item() == 5 - (0.5 * 4 + 1)


@contract("_need_refuse", since=(3, 3))
def test_new_slots_ask_for_a_place_in_the_fused_storage():
    optimizer = paddle.optimizer.AdamW(parameters=[weight := weight_of(1)])
    optimizer.use_fusion_storage()
    optimizer.reset_need_refuse()
    draft = optimizers.draft_with_slots(optimizer, [weight], with_pending_state=False)
    assert not optimizer._need_refuse
    optimizers.adopt_slots(optimizer, draft)
    assert optimizer._need_refuse


@contract("_global_step_var")
def test_look_ahead_counts_its_steps():
    weight = weight_of(0)
    optimizer = paddle.incubate.LookAhead(paddle.optimizer.SGD(1.0, [weight]), 0.5, k=5)
    assert optimizers.look_ahead_steps(optimizer) == 0
    take_step(optimizer, weight)
    assert optimizers.look_ahead_steps(optimizer) == 1
    optimizers.set_look_ahead_steps(optimizer, 4)
    take_step(optimizer, weight)
    assert weight.item() == -1.5  # The fifth step goes halfway back to where the first ended.


@contract("_scale", "_update", "_set_auxiliary_var")
def test_the_scaler_reports_an_overflow_and_replaces_its_scale():
    scaler, scales, told = new_scaler(), [], {}
    optimizers.follow_scale(scaler, lambda scale: scales.append(scale.item()))
    optimizer = paddle.optimizer.SGD(1.0, [weight := weight_of(5)])
    tell = optimizer._set_auxiliary_var
    optimizer._set_auxiliary_var = lambda key, value: tell(key, told.setdefault(key, value))
    scaler.scale(weight.sum() * float("inf")).backward()
    scaler.step(optimizer)
    scaler.update()
    assert told["found_inf"]
    assert (scales, weight.item()) == ([256, 128], 5)


@contract("_unscale", "_optimizer_states")
def test_a_scaler_can_unscale_other_gradients():
    scaler, grad = new_scaler(), paddle.full([1], 512.0)
    optimizer = paddle.optimizer.SGD(1.0, [weight := weight_of(5)])
    optimizers.unscale_these(scaler, optimizer, lambda: [(weight, grad)], also_in_step=True)
    weight.sum().backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (grad.item(), weight.item()) == (2, 4)
