"""Every kind of state comes back exactly, or is refused."""

import copy
import json
import random

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optimizers
from paddle.optimizer import lr
from support import to_float64, to_tensor
from support.checkpoints import assert_refused, assert_same_state, new_layer, state_of

from paddle_moe._paddle import arrays
from paddle_moe.parallel import CheckpointError, load_checkpoint, save_checkpoint
from paddle_moe.parallel.checkpoint import manifest

IS_PADDLE_2 = paddle.__version__.startswith("2.")


def holding(**tensors):
    layer = nn.Layer()
    for name, tensor in tensors.items():
        layer.register_buffer(name, tensor)
    return layer


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_views_are_saved_by_value_and_loaded_in_place(tmp_path, device, dtype):
    def views_of(values):
        base = to_tensor(values, dtype)
        return base, holding(turned=base[0].T, strided=base[1, :, ::2], row=base[2, 1])

    values = np.arange(1, 37).reshape(3, 3, 4)
    save_checkpoint(tmp_path, views_of(values)[1])
    base, layer = views_of(-values)
    load_checkpoint(tmp_path, layer)
    parts = {"turned": values[0].T, "strided": values[1, :, ::2], "row": values[2, 1]}
    assert_same_state(state_of(layer), parts)
    np.testing.assert_array_equal(to_float64(base)[1, :, 1::2], -values[1, :, 1::2])


def test_every_type_and_size_keeps_its_bits(tmp_path):
    dtypes = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
    dtypes += ["complex64", *(() if IS_PADDLE_2 else ("float8_e4m3fn", "float8_e5m2"))]

    def layer(value):
        typed = {f"of_{t}": paddle.to_tensor([value, 0.0, 3 * value]).astype(t) for t in dtypes}
        odd = {"scalar": paddle.to_tensor(value), "empty": paddle.zeros([0, 3])}
        return holding(**typed, **odd, special=paddle.to_tensor([1.0, 0.0]) / (value - 1.5))

    save_checkpoint(tmp_path, saved := layer(1.5))
    load_checkpoint(tmp_path, loaded := layer(0.0))
    for name, tensor in loaded.state_dict().items():
        original = saved.state_dict()[name]
        assert (tensor.dtype, tensor.shape) == (original.dtype, original.shape)
        assert tensor.numpy().tobytes() == original.numpy().tobytes(), name


@pytest.mark.parametrize(
    ("value", "then", "now"),
    [(1e6, "float32", "float16"), (2**40, "int64", "int32"), (1.0, "float32", "int32")],
)
def test_a_type_that_cannot_hold_the_values_is_refused(tmp_path, value, then, now):
    save_checkpoint(tmp_path, holding(a=paddle.ones([1]), b=paddle.full([1], value, then)))
    layer = holding(a=paddle.zeros([1]), b=paddle.zeros([1], now))
    assert_refused(f"model/b was saved as {then}, and does not fit {now}", tmp_path, layer)


def test_a_tie_loads_only_what_was_alike(tmp_path):
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    save_checkpoint(tmp_path, tied)
    load_checkpoint(tmp_path, tied)
    save_checkpoint(tmp_path, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert_refused("0.weight and model/1.weight are one tensor here", tmp_path, tied)


def test_a_hook_that_copies_the_state_dict_does_not_hide_the_weights(tmp_path):
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    save_checkpoint(tmp_path, saved)
    loaded.register_state_dict_hook(lambda state: {k: v.clone() for k, v in state.items()})
    load_checkpoint(tmp_path, loaded)
    assert_same_state(state_of(loaded), state_of(saved))
    loaded.register_state_dict_hook(lambda state: state | {"sum": loaded.bias.sum()})
    with pytest.raises(CheckpointError, match="sum is no parameter or buffer"):
        save_checkpoint(tmp_path, loaded)


class SlowingSGD(optimizers.SGD):
    def __init__(self, parameters):
        super().__init__(0.1, parameters)
        self.decay, self.steps = 0.5, 0

    def step(self):
        self.steps += 1
        self.set_lr(0.1 * self.decay**self.steps)
        super().step()


class Halving(lr.LRScheduler):
    def get_lr(self):
        self.factor = getattr(self, "factor", 2.0) / 2
        return self.base_lr * self.factor


def plain(kind, **settings):
    def make(parameters):
        if not hasattr(optimizers, kind):
            pytest.skip(f"this Paddle has no {kind}")
        return getattr(optimizers, kind)(0.01, parameters=parameters, **settings)

    return make


def in_groups(kind, **settings):
    return lambda p: kind(0.01, parameters=[{"params": p[:1]}, {"params": p[1:], **settings}])


def scheduled(make_schedule):
    return lambda p: optimizers.SGD(make_schedule(), p)


def restarts():
    return lr.CosineAnnealingWarmRestarts(0.1, T_0=2, T_mult=2)


OPTIMIZERS = {
    **{k: plain(k) for k in ("Adadelta", "Adamax", "Lamb", "NAdam", "RAdam", "RMSProp", "Rprop")},
    "ASGD": plain("ASGD", batch_num=3),
    "fused Adam": plain("Adam", use_multi_tensor=True),
    "named": plain("Momentum", name="of/mine"),
    "betas by group": in_groups(optimizers.AdamW, beta1=0.5, beta2=0.9),
    "starts by group": in_groups(optimizers.Adagrad, initial_accumulator_value=2.0),
    "LookAhead": lambda p: paddle.incubate.LookAhead(optimizers.Momentum(restarts(), 0.9, p), k=2),
    "a subclass's count": SlowingSGD,
    "restarts": scheduled(restarts),
    "restarts after warm-up": scheduled(lambda: lr.LinearWarmup(restarts(), 1, 0.01, 0.1)),
    "plateau": scheduled(lambda: lr.ReduceOnPlateau(0.1, "max", patience=1)),
    "own schedule": scheduled(Halving),
}


def start(make_optimizer, seed=0):
    paddle.seed(seed)
    model = nn.Linear(3, 2)
    return model, make_optimizer(model.parameters())


def train(model, optimizer, steps):
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    for step in steps:
        model(
            to_tensor(np.sin(np.arange(6) + step).reshape(2, 3), "float32")
        ).tanh().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        if isinstance(rate, lr.LRScheduler):
            rate.step(*[np.array([-step])] * isinstance(rate, lr.ReduceOnPlateau))
    return state_of(model)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("at", [0, 3])
def test_saving_and_resuming_leave_training_as_it_was(tmp_path, name, at):
    make = OPTIMIZERS[name]
    expected = train(*start(make), range(7))
    train(*(first := start(make)), range(at))
    save_checkpoint(tmp_path, *first)
    assert_same_state(train(*first, range(at, 7)), expected)
    for job in (start(make, seed=1), first):  # Anew, and back in time.
        load_checkpoint(tmp_path, *job)
        assert_same_state(train(*job, range(at, 7)), expected)


def test_the_state_of_frozen_parameters(tmp_path):
    model, optimizer = start(plain("Adam"))
    model.bias.stop_gradient = True
    train(model, optimizer, range(2))
    model.weight.stop_gradient = True
    save_checkpoint(tmp_path, model, optimizer)

    def thaw_and_train(model, optimizer):
        model.weight.stop_gradient = model.bias.stop_gradient = False
        return train(model, optimizer, range(2, 4))

    expected, frozen = thaw_and_train(model, optimizer), start(plain("Adam"), seed=1)
    frozen[0].weight.stop_gradient = True
    for job in (frozen, (model, optimizer)):  # The weight's moments are kept; the bias's reset.
        load_checkpoint(tmp_path, *job)
        assert_same_state(thaw_and_train(*job), expected)


def test_state_that_awaits_the_first_step_is_saved_and_replaced(tmp_path):
    model, optimizer = start(plain("Adam"))
    train(model, optimizer, range(2))
    waiting = plain("Adam")(model.parameters())
    waiting.set_state_dict({k: v.clone() for k, v in optimizer.state_dict().items()})
    save_checkpoint(tmp_path, model, waiting)
    load_checkpoint(tmp_path, *(resumed := start(plain("Adam"), seed=1)))
    assert_same_state(train(*resumed, range(2, 4)), train(model, optimizer, range(2, 4)))
    assert all(name.endswith("_0") for name in resumed[1].state_dict())


def test_a_save_or_a_failed_load_makes_no_master_weights_to_go_stale(tmp_path):
    moe, optimizer = new_layer()
    moe.to(dtype="float16")
    save_checkpoint(tmp_path, moe, optimizer)
    assert optimizer.state_dict() == {}
    (shard,) = tmp_path.glob("*/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4] + b"torn")
    assert_refused("checksum", tmp_path, moe, optimizer)


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        ("named", "LookAhead", "the optimizer is LookAhead of Momentum, but .* of Momentum"),
        ("named", plain("Momentum"), r"keeps \['velocity'\] .*\['of/mine_velocity'\]"),
        ("plateau", "restarts", "the schedule is CosineAnnealingWarmRestarts, .* ReduceOnPlateau"),
        (plain("SGD"), "restarts", "the schedule is .* the state of none"),
    ],
)
def test_another_optimizer_or_schedule_is_refused(tmp_path, then, now, message):
    save_checkpoint(tmp_path, *start(OPTIMIZERS.get(then, then)))
    assert_refused(message, tmp_path, *start(OPTIMIZERS.get(now, now), seed=1))


def test_a_schedule_or_a_scale_that_is_not_carried_over_is_warned_of(tmp_path):
    save_checkpoint(tmp_path, *start(scheduled(restarts)))
    with pytest.warns(RuntimeWarning, match="the optimizer's rate is constant"):
        load_checkpoint(tmp_path, *start(plain("SGD")))
    with pytest.warns(RuntimeWarning, match="holds no loss scale"):
        load_checkpoint(tmp_path, nn.Linear(3, 2), scaler=enabled_scaler(2.0))


def enabled_scaler(scale):
    scaler = paddle.amp.GradScaler()
    scaler._enable = True  # Paddle switches it off on a CPU.
    settings = ("incr_ratio", "decr_ratio", "incr_every_n_steps", "decr_every_n_nan_or_inf")
    counts = {"incr_count": 1, "decr_count": 0, "use_dynamic_loss_scaling": True}
    scaler.load_state_dict(dict.fromkeys(settings, 2) | counts | {"scale": [scale]})
    return scaler


def test_a_scaler_that_fails_to_load_takes_the_schedule_back(tmp_path):
    train(*(job := start(scheduled(restarts))), range(3))
    save_checkpoint(tmp_path, *job, scaler=enabled_scaler(8.0))
    load_checkpoint(tmp_path, *job, scaler=(scaler := enabled_scaler(2.0)))
    assert scaler.state_dict()["scale"] == 8.0

    saved = manifest.read_manifest(tmp_path)
    del saved.state["scaler"]["decr_count"]
    (tmp_path / "checkpoint.json").write_text(saved.text())
    model, optimizer = start(scheduled(restarts), seed=1)
    assert_refused("decr_count", tmp_path, model, optimizer, scaler=(scaler := enabled_scaler(2.0)))
    assert (optimizer._learning_rate.T_i, scaler.state_dict()["scale"]) == (2, 2.0)


class Remembering(optimizers.SGD):
    def __init__(self, parameters, memory):
        super().__init__(0.1, parameters)
        self.memory = memory(parameters[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optimizers.LBFGS(parameters=p), "LBFGS keeps its state in a way"),
        (lambda p: Remembering(p, lambda w: [w.clone()]), "Remembering.memory holds state"),
        (lambda p: Remembering(p, lambda w: {w.name: 3}), "Remembering.memory holds state"),
        (lambda p: plain("SGD")(copy.deepcopy(p)), "which is not part of model"),
    ],
)
def test_state_that_would_be_lost_is_refused(tmp_path, make, message):
    with pytest.raises(CheckpointError, match=message):
        save_checkpoint(tmp_path, *start(make))
    assert not list(tmp_path.iterdir())


def round_trip(folder, extra):
    save_checkpoint(folder, nn.Layer(), extra=extra)
    return load_checkpoint(folder, nn.Layer())


def test_extra_comes_back_as_it_was(tmp_path):
    extra = {
        "shape": (1, [2, (3,)]),
        4: {"$": "tuple"},
        (5, None): [2**70, 0.1, float("inf"), True],
    }
    assert repr(round_trip(tmp_path, extra)) == repr(extra)
    tensor = to_tensor([[1.5, -3.0]], "bfloat16")
    numbers = [tensor, tensor.T, arrays.read(tensor), np.float32(0.25), paddle.to_tensor(7)]
    lists = [[[1.5, -3.0]], [[1.5], [-3.0]], [[1.5, -3.0]], 0.25, 7]
    assert json.dumps(round_trip(tmp_path, numbers)) == json.dumps(lists)


def test_extra_must_fit_json(tmp_path):
    with pytest.raises(CheckpointError, match="extra must fit JSON, but holds a set"):
        round_trip(tmp_path, {"seen": {1}})
    assert not list(tmp_path.iterdir())


def test_python_and_numpy_generators_go_on_where_they_were(tmp_path):
    own, old, new = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)

    def draw():
        return own.gauss(0, 1), old.normal(), new.normal()

    draw()
    states = round_trip(tmp_path, (own.getstate(), old.get_state(), new.bit_generator.state))
    expected = draw()
    own.setstate(states[0])
    old.set_state(states[1])
    new.bit_generator.state = states[2]
    assert draw() == expected


def test_paddles_generator_goes_on_where_it_was(tmp_path, device):
    paddle.rand([5])
    if IS_PADDLE_2 and device == "cpu":
        with pytest.raises(CheckpointError, match="cannot store or restore the state of its CPU"):
            round_trip(tmp_path, paddle.get_rng_state())
        return
    state = round_trip(tmp_path, paddle.get_rng_state())
    expected = paddle.rand([3]).tolist()
    paddle.set_rng_state(state)
    assert paddle.rand([3]).tolist() == expected
