"""`prepare` trains what one process would, however the model was built or changed before it."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks
from support.training import Plan, mean_square, run, start_fleet, start_of

from paddle_moe import MoE, RouterOptions, parallel

WIDTH, STEPS, MAX_NORM = 8, 3, 0.02
LOSS_FACTOR = 64  # Every step is then clipped, whatever weights a device's generator draws.


def batch(step, rank):
    return to_tensor(np.random.default_rng([step, rank]).normal(size=(6, WIDTH)), "float32")


def adapted_later(group):
    moe = MoE(WIDTH, 4, 4, 2, ep_group=group, experts=lambda _: nn.Sequential(nn.Tanh()))
    for number in moe.experts.local_experts:
        start = nn.initializer.Assign(start_of(str(number), (WIDTH, WIDTH)))
        moe.experts[number].add_sublayer("adapter", nn.Linear(WIDTH, WIDTH, start))
    return moe


def experts_share_a_weight(group):
    common = nn.Linear(WIDTH, WIDTH)

    def expert(_):
        return nn.Sequential(common, nn.Tanh(), nn.Linear(WIDTH, WIDTH))

    return MoE(WIDTH, 4, 3, 2, ep_group=group, experts=expert)


def one_layer_twice(group):
    moe, dense = MoE(WIDTH, 4, 4, 2, ep_group=group), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(dense, moe, nn.Sequential(dense, moe))


def layers_share_their_experts(group):
    first, second = (MoE(WIDTH, 4, 4, 2, ep_group=group) for _ in range(2))
    second.experts.up_weight = first.experts.up_weight
    return nn.Sequential(first, second)


def with_an_unused_layer(group):
    model = MoE(WIDTH, 4, 4, 2, ep_group=group)
    model.unused = nn.Sequential(MoE(WIDTH, 4, 4, 2, ep_group=group), nn.Linear(WIDTH, WIDTH))
    return model


def changed_on_one_rank(group):
    options = RouterOptions(selection_bias=True, bias_update_rate=0.05)
    model = MoE(WIDTH, 4, 4, 2, ep_group=group, router=options)
    if group is None or group.rank == 0:
        model.router.selection_bias.set_value(np.float32([0.3, 0, -0.3, 0]))
        model.router.weight.set_value(start_of("router", (WIDTH, 4)))
    return model


MODELS = [
    adapted_later,
    experts_share_a_weight,
    one_layer_twice,
    layers_share_their_experts,
    with_an_unused_layer,
    changed_on_one_rank,
]


def train(make, group, clipping):
    """Return how far each tensor moved, and each step's norm if the script clips by itself."""
    paddle.seed(0)
    with paddle.utils.unique_name.guard():  # As in a fresh process.
        model, norms = make(group), []
    clip = nn.ClipGradByGlobalNorm(MAX_NORM) if clipping != "script" else None
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), 0.01, clip)
    if clipping == "inner optimizer":
        optimizer = paddle.incubate.LookAhead(optimizer, k=2)
    optimizer = parallel.prepare(model, optimizer) if group else optimizer
    start = {name: to_float64(tensor) for name, tensor in model.state_dict().items()}
    for step in range(STEPS):
        ranks = [group.rank] if group else [0, 1]
        for x in (batch(step, rank) for rank in ranks):
            (LOSS_FACTOR * mean_square(model(x), x) / len(ranks)).backward()
        if clipping == "script" and group:
            norms.append(parallel.clip_grad_norm_(optimizer, MAX_NORM).item())
        elif clipping == "script":
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.clear_grad()
        for router in () if group else model.sublayers():
            getattr(router, "move_selection_bias", lambda: None)()
    return {name: to_float64(t) - start[name] for name, t in model.state_dict().items()}, norms


CASES = [
    *itertools.product(MODELS, ["optimizer", "script"]),
    (one_layer_twice, "inner optimizer"),
]


def train_all():
    group = dist.init_parallel_env()
    return [train(make, group, clipping) for make, clipping in CASES]


def test_models_built_in_odd_ways(device):
    expected = [train(make, None, clipping) for make, clipping in CASES]
    for rank, outcomes in enumerate(on_ranks(2, train_all, device=device)):
        for (updates, norms), (whole, its_norms) in zip(outcomes, expected, strict=True):
            np.testing.assert_allclose(norms, its_norms, rtol=1e-5)
            assert all(norm > MAX_NORM for norm in norms)
            for name, update in updates.items():
                own = np.split(whole[name], 2)[rank] if update.ndim == 3 else whole[name]
                assert_close(update, own, 1e-4, name)


def buffers_after_wrapping():
    def expert(number):
        inner = MoE(WIDTH, 4, 2, 1, router=RouterOptions(selection_bias=True))
        inner.router.selection_bias.fill_(number)
        inner.register_buffer("number", paddle.full([1], number, "float32"))
        return inner

    group = dist.init_parallel_env()
    model = MoE(WIDTH, 4, 2, 1, ep_group=group, experts=expert)
    model.register_buffer("number", paddle.full([1], 5 + group.rank, "float32"))
    parallel.prepare(paddle.DataParallel(model), paddle.optimizer.SGD(1.0, model.parameters()))
    own = model.experts[group.rank]
    return model.number.item(), own.number.item(), own.router.selection_bias.tolist()


def test_each_expert_keeps_its_own_buffers():
    assert on_ranks(2, buffers_after_wrapping) == [(5, 0, [0, 0]), (5, 1, [1, 1])]


def lazily(spread):
    group = dist.init_parallel_env() if spread else None
    paddle.seed(0)
    with paddle.LazyGuard():
        model = nn.Sequential(
            MoE(WIDTH, 4, 2, 1, ep_group=group),
            MoE(WIDTH, 4, 2, 1, ep_group=group, experts=lambda _: nn.Linear(WIDTH, WIDTH)),
        )
    if spread:
        with pytest.raises(ValueError, match="made under LazyGuard: call its initialize"):
            parallel.prepare(model, paddle.optimizer.SGD(1.0, model.parameters()))
    for parameter in model.parameters():
        parameter.initialize()
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def test_lazy_experts_start_as_in_one_process(device):
    alone = lazily(spread=False)
    assert (alone["1.experts.0.weight"] != alone["1.experts.1.weight"]).all()
    for rank, state in enumerate(on_ranks(2, lazily, True, device=device)):
        for name, values in state.items():
            assert_array_equal(values, alone[name][[rank]] if values.ndim == 3 else alone[name])


def misuse():
    group = dist.init_parallel_env()
    moe = MoE(WIDTH, 4, 4, 2, ep_group=group)
    optimizer = parallel.prepare(moe, paddle.optimizer.SGD(1.0, moe.parameters()))
    start = moe.router.weight.numpy()

    def backward():
        optimizer.clear_grad()
        moe(batch(0, group.rank)).square().sum().backward()

    backward()
    nn.utils.clip_grad_norm_(moe.parameters(), 0.01)
    with pytest.raises(RuntimeError, match=r"call paddle_moe\.parallel\.clip_grad_norm_"):
        optimizer.step()

    moe.router.weight.stop_gradient = group.rank == 1
    backward()
    with pytest.raises(ValueError, match=r"router\.weight is trained on only some of the ranks"):
        optimizer.step()
    assert_array_equal(moe.router.weight.numpy(), start)

    moe.router.weight.stop_gradient = False
    backward()
    assert parallel.grad_norm(optimizer).item() == parallel.grad_norm(optimizer).item()
    with pytest.raises((SystemError, RuntimeError, OSError)) as raised:  # Paddle wraps it.
        moe.router.weight.sum().backward()
    assert "no backward pass can add to them" in str(raised.value.__cause__ or raised.value)
    with pytest.raises(TypeError, match=r"optimizer must be what .*prepare returned"):
        parallel.grad_norm(paddle.optimizer.SGD(1.0, moe.parameters()))

    for _ in range(group.rank):
        nn.Linear(1, 1)  # From here on, the ranks number their weights differently.
    common = nn.Linear(WIDTH, WIDTH)

    def prepare_sharing(count):
        def expert(_):
            return nn.Sequential(common, nn.Linear(WIDTH, WIDTH))

        moe = MoE(WIDTH, 4, count, 2, ep_group=group, experts=expert)
        parallel.prepare(moe, paddle.optimizer.SGD(1.0, moe.parameters()))

    with pytest.raises(ValueError, match="make it an attribute of the model as well"):
        prepare_sharing(4)
    with pytest.warns(RuntimeWarning, match="make it an attribute of the model as well"):
        prepare_sharing(2)


def test_what_would_split_the_copies_is_refused(device):
    on_ranks(2, misuse, device=device)


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        start = nn.initializer.Assign(start_of("tied", (WIDTH, WIDTH)))
        self.weight = self.create_parameter([WIDTH, WIDTH], default_initializer=start)

    def forward(self, x):
        return x @ self.weight


def seeded_moe(group):
    paddle.seed(0)
    return MoE(WIDTH, 4, 4, 2, ep_group=group)


def one_clipped_step(tied, model, take_step):
    clip = nn.ClipGradByGlobalNorm(0.01)
    take_step(paddle.optimizer.SGD(100.0, model.parameters(), None, clip))
    return to_float64(tied.weight) - start_of("tied", (WIDTH, WIDTH))


def tied_across_stages(plan):
    hybrid = start_fleet(plan)
    tied, moe = meta_parallel.SharedLayerDesc("tied", Tied), seeded_moe(parallel.expert_group())
    model = meta_parallel.PipelineLayer(
        [tied, moe, nn.Tanh(), tied], topology=hybrid.topology(), loss_fn=mean_square
    )

    def take_step(optimizer):
        pipeline = fleet.distributed_model(model)
        optimizer = parallel.prepare(pipeline, fleet.distributed_optimizer(optimizer))
        pipeline.train_batch([batch(0, 0), batch(0, 0)], optimizer)

    return one_clipped_step(model.shared_layers["tied"], model, take_step)


def test_a_weight_tied_across_stages_counts_once_in_the_norm(device):
    model = nn.Sequential(tied := Tied(), seeded_moe(None), nn.Tanh(), nn.Sequential(tied))

    def take_step(optimizer):
        mean_square(model(batch(0, 0)), batch(0, 0)).backward()
        optimizer.step()

    expected = one_clipped_step(tied, model, take_step)
    for update in run(tied_across_stages, Plan(pp=2, micro_batches=2, device=device)):
        assert_close(update, expected, 1e-4)
