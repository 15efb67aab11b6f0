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
