"""Experts that move keep their values and their state, in every form that is saved or traced."""

import copy
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks
from support.training import pretend_busy

from paddle_moe import MoE, RoutingMonitor, add_lora, fmoe, merge_lora, parallel
from paddle_moe._paddle.optimizers import create_slots, slots_of, unwrapped
from paddle_moe.ops.collectives import gather_objects
from paddle_moe.ops.copies import Partners, Pulls, pull_rows
from paddle_moe.ops.ranks import ranks_of

WIDTH, EXPERTS = 8, 7


def new_model(group, spares=1, seed=0, **options):
    """Every token of `batch` wants expert 0."""
    paddle.seed(seed)
    model = nn.Sequential(MoE(WIDTH, 8, EXPERTS, 2, bias=True, ep_group=group, **options))
    weight = np.random.default_rng(seed).normal(0, 0.5, (WIDTH, EXPERTS))
    weight[0, 0] = 9
    model[0].router.weight.set_value(weight.astype("float32"))
    return parallel.add_spares(model, spares) if spares and group else model


def new_optimizer(model, kind="Momentum", **options):
    clip = nn.ClipGradByGlobalNorm(0.1)
    return getattr(paddle.optimizer, kind)(
        0.5, parameters=model.parameters(), grad_clip=clip, **options
    )


def new_job(group, kind="Momentum", **options):
    model = new_model(group, **options)
    return model, parallel.prepare(model, new_optimizer(model, kind))


def batch(step, rank=None):
    x = np.random.default_rng([step, dist.get_rank() if rank is None else rank]).normal(
        0, 1, (32, WIDTH)
    )
    x[:, 0] = 1
    return to_tensor(x, "float32")


def backward(model, step, rank=None, scale=1.0):
    x = batch(step, rank).astype(model.parameters()[-1].dtype)
    ((model(x) - x).astype("float32").square().mean() * scale).backward()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
        optimizer.clear_grad()


def moved_job(group, *kind, **options):
    model, optimizer = new_job(group, *kind, **options)
    train(model, optimizer, range(2))
    assert parallel.rebalance(model, optimizer)["0.experts"].moved > 0
    return model, optimizer


def by_expert(model, optimizer=None):
    """Each row of the experts' tensors and of their slots, from all ranks."""
    experts, own = model[0].experts, {}
    for key, parameter in experts.named_parameters():
        slots, master = slots_of(unwrapped(optimizer), parameter) if optimizer else ({}, None)
        for name, tensor in ({"": parameter, "master": master} | slots).items():
            if tensor is not None and tensor.ndim >= parameter.ndim:
                rows = np.moveaxis(to_float64(tensor), tensor.ndim - parameter.ndim, 0)
                own |= {(key, name, e): rows[i] for i, e in enumerate(experts.local_experts)}
    if not experts.placement.is_spread:
        return own
    of_ranks = gather_objects(own, experts.placement.ranks)
    whole = {key: row for of_rank in of_ranks for key, row in of_rank.items()}
    assert_same({key: whole[key] for key in own}, own)  # Of the copies.
    return whole


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, row in found.items():
        assert_array_equal(row, expected[key], str(key))


def training_matches_one_process(group):
    (model, optimizer), alone = new_job(group), new_model(None)
    plain, start, monitor = new_optimizer(alone), by_expert(alone), RoutingMonitor(model)
    for step in range(3):
        backward(model, step, scale=0.5)
        if step == 1:  # Gradients follow, as do the parts that copies hold.
            pretend_busy(model, 5)
            assert parallel.rebalance(model, optimizer)["0.experts"].moved > 0
        backward(model, step, scale=0.5)
        for rank in range(group.nranks):
            backward(alone, step, rank, 1 / group.nranks)
        for each in (optimizer, plain):
            each.step()
            each.clear_grad()
        if step == 0:
            loads = monitor.read()["0.router"].rank_load
            outcome = parallel.rebalance(model, optimizer)["0.experts"]
            assert outcome.before == max(loads) / np.mean(loads) > 2
            assert outcome.after < 1.1
            assert len(model[0].experts.placement.copies[0]) > 1
            model(batch(9))
            assert max(loads := monitor.read()["0.router"].rank_load) < 1.3 * np.mean(loads)
    found, expected = by_expert(model), by_expert(alone)
    for name, _ in alone[0].experts.named_parameters():
        keys = [key for key in start if key[0] == name]
        updates = (np.array([rows[key] - start[key] for key in keys]) for rows in (found, expected))
        assert_close(*updates, 1e-5, name)


def rows_of_any_type_are_summed_and_cleared(group):
    ranks, rank = ranks_of("group", group), group.rank
    everyone = [(peer, 0) for peer in range(ranks.size)]
    pulls = Pulls(
        [*everyone, ((rank + 1) % ranks.size, 2)], [*everyone, ((rank - 1) % ranks.size, 1)], [2]
    )
    for dtype in ("float32", "bfloat16", "float16"):
        rows = to_tensor(np.full((3, 1001), rank + 1) * [[1], [2], [3]], dtype)
        pull_rows(rows, pulls, Partners(ranks, tuple(range(ranks.size))))
        expected = [[10], [3 * ((rank - 1) % ranks.size + 1)], [0]]
        assert_array_equal(to_float64(rows), np.broadcast_to(expected, rows.shape))

    base = to_tensor(np.full((5, 3), rank + 1) * [1, 2, 3], "float32")
    view = base.transpose([1, 0])
    pull_rows(view, pulls, Partners(ranks, tuple(range(ranks.size))))
    shares = not view.is_contiguous()  # With FLAGS_use_stride_kernel off, it is a copy.
    pulled = to_float64(base).T if shares else to_float64(view)
    assert_array_equal(pulled, np.broadcast_to(expected, view.shape))


def on_four_ranks():
    group = dist.init_parallel_env()
    rows_of_any_type_are_summed_and_cleared(group)
    training_matches_one_process(group)


def test_rebalancing_with_spares(device):
    on_ranks(4, on_four_ranks, device=device)


def all_optimizer_state_follows(group, _):
    jobs = [new_job(group, kind) for kind in ("AdamW", "ASGD") if hasattr(paddle.optimizer, kind)]
    model = new_model(group)
    inner = new_optimizer(model, "Adam")
    jobs.append((model, parallel.prepare(model, paddle.incubate.LookAhead(inner, k=2))))
    for model, optimizer in jobs:
        train(model, optimizer, range(2))
        rules = [optimizer, inner] if optimizer is jobs[-1][1] else [optimizer]
        before = [by_expert(model, rule) for rule in rules]
        assert parallel.rebalance(model, optimizer)["0.experts"].moved > 0
        for rule, rows in zip(rules, before, strict=True):
            assert_same(by_expert(model, rule), rows)


def master_weights_follow(group, _):
    model = new_model(group).to(dtype="bfloat16")
    optimizer = parallel.prepare(model, new_optimizer(model, "AdamW", multi_precision=True))
    create_slots(unwrapped(optimizer), model.parameters())
    model(batch(0).astype("bfloat16"))
    before = by_expert(model, optimizer)
    assert ("up_weight", "master", 0) in before
    assert parallel.rebalance(model, optimizer)["0.experts"].moved > 0
    assert_same(by_expert(model, optimizer), before)


def a_small_gain_moves_nothing(group, _):
    model, optimizer = moved_job(group)
    model(batch(5))
    assert parallel.rebalance(model, optimizer, min_gain=0.1)["0.experts"].moved == 0


def checkpoints_load_anywhere_and_resume_exactly(group, folder):
    model, optimizer = moved_job(group, "AdamW")
    train(model, optimizer, [2])
    saved = by_expert(model, optimizer)
    parallel.save_checkpoint(folder / "moved", model, optimizer)

    elsewhere = moved_job(group, "AdamW", spares=2, seed=1)
    whole = new_model(None, seed=1)
    twin, plain = new_job(group, "AdamW", seed=1), new_job(group, "AdamW", spares=0, seed=1)
    for job in (elsewhere, (whole, new_optimizer(whole, "AdamW")), twin, plain):
        parallel.load_checkpoint(folder / "moved", *job)
        assert_same(by_expert(*job), saved)
    for job in ((model, optimizer), twin):
        train(*job, [3])
        outcome = parallel.rebalance(*job, min_gain=0)
        train(*job, [4])
        job[0].outcome = outcome
    assert twin[0].outcome == model.outcome
    assert_same(by_expert(*twin), by_expert(model, optimizer))


def a_plain_state_dict_brings_its_placement(group, folder):
    with paddle.utils.unique_name.guard():
        model, optimizer = new_job(group)
    in_order, first_output = copy.deepcopy(model.state_dict()), model(batch(0)).numpy()
    train(model, optimizer, range(2))
    parallel.rebalance(model, optimizer)
    path = str(folder / f"rank-{group.rank}")
    paddle.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    state = paddle.load(path)

    with paddle.utils.unique_name.guard():
        fresh = new_job(group, seed=1)
    assert fresh[0].set_state_dict(state["model"]) == ([], [])
    fresh[1].set_state_dict(state["optimizer"])  # Paddle holds it back until the first step.
    pretend_busy(fresh[0], 4)
    assert parallel.rebalance(*fresh)["0.experts"].moved > 0
    assert_same(by_expert(*fresh), by_expert(model, optimizer))

    before = by_expert(model)
    with pytest.raises(ValueError, match="lacks the experts' up_bias"):
        model.set_state_dict({k: v for k, v in in_order.items() if "up_bias" not in k})
    assert_same(by_expert(model), before)
    with pytest.raises(ValueError, match="does not fit 7 experts"):
        new_model(group, spares=0).set_state_dict(state["model"])
    with pytest.raises(ValueError, match="one rank's experts after a rebalance"):
        new_model(None).set_state_dict(state["model"])
    model.set_state_dict(in_order)
    assert_array_equal(model(batch(0)).numpy(), first_output)


def a_sharded_state_dict_holds_them_by_id(group, folder):
    def state_of(model, optimizer):
        state = model.sharded_state_dict()
        return state | optimizer.sharded_state_dict(state)

    if not hasattr(nn.Layer, "sharded_state_dict"):
        return
    job = moved_job(group, "AdamW")
    saved = by_expert(*job)
    dist.save_state_dict(state_of(*job), str(folder / "sharded"))
    dist.barrier()
    assert parallel.rebalance(*job)["0.experts"].moved > 0  # The load is still known.
    for other in (moved_job(group, "AdamW", seed=1, spares=spares) for spares in (0, 2)):
        with (  # Paddle's loader stages tensors on a GPU.
            mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_: tensor.clone()),
            mock.patch.object(paddle.Tensor, "pin_memory", lambda tensor, *_: tensor),
        ):
            dist.load_state_dict(state_of(*other), str(folder / "sharded"))
        assert_same(by_expert(*other), saved)


def traces_follow_and_count(group, folder):
    for full_graph in (True, False):
        model = new_model(group)
        model.eval()
        traced = paddle.jit.to_static(model.forward, full_graph=full_graph)
        expected = to_float64(traced(batch(0)))
        assert parallel.rebalance(model, None)["0.experts"].moved > 0
        assert_close(traced(batch(0)), expected, 1e-6)
    path = str(folder / f"export-{group.rank}")
    paddle.jit.save(model, path, [paddle.static.InputSpec([None, WIDTH])])
    assert_close(paddle.jit.load(path)(batch(0)), expected, 1e-6)


def the_fixed_size_exchange_follows(group, _):
    parallel.limit_tokens(model := new_model(group, spares=0), 32)
    parallel.add_spares(model).eval()
    expected = to_float64(model(batch(0)))
    assert parallel.rebalance(model, None)["0.experts"].moved > 0
    assert_close(model(batch(0)), expected, 1e-6)
    with pytest.raises(ValueError, match="32"):
        model(paddle.ones([33, WIDTH]))


def adapters_start_and_merge_by_id(group, _):
    model, alone = new_model(group), new_model(None)
    model.eval()
    model(batch(0))
    parallel.rebalance(model, None)
    for each in (model, alone):
        paddle.seed(3)
        for lora in add_lora(each, 2)[0].experts.children():
            lora.b.set_value(np.ones(lora.b.shape, "float32"))
    assert_same(by_expert(model), by_expert(alone))
    assert_same(by_expert(merge_lora(model)), by_expert(merge_lora(alone)))


def what_cannot_move_is_refused_on_all_ranks(group, _):
    def refused(message, *job, error=ValueError, **options):
        with pytest.raises(error, match=message):
            parallel.rebalance(*job, **options)

    model, optimizer = new_job(group)
    train(model, optimizer, [0])
    refused("min_gain must be finite", model, optimizer, min_gain=-group.rank)
    refused("min_gain.* differ", model, optimizer, min_gain=group.rank)
    refused("optimizer must be one of", model, "AdamW", error=TypeError)
    refused("optimizer is None", model, None if group.rank else optimizer)
    refused("must be what parallel.prepare returned", model, new_optimizer(model))
    backward(model, 0)
    parallel.grad_norm(optimizer)
    refused("has begun a step", model, optimizer)
    optimizer.clear_grad()
    model[0].experts.register_buffer("scalar", paddle.ones([]))
    refused(r"experts.scalar has shape \[\]", model, optimizer)
    assert model[0].experts.placement.is_in_order

    refused("no paddle_moe.Experts that are spread", *new_job(None))
    refused("your own experts", *new_job(group, spares=0, experts=lambda _: nn.Linear(8, 8)))
    tied = nn.Sequential(new_model(group), new_model(group))
    tied[1][0].experts.up_weight = tied[0][0].experts.up_weight
    refused("up_weight is tied", tied, None)
    refused("is tied", tied[0], parallel.prepare(tied, new_optimizer(tied)))

    model, optimizer = new_job(group)
    loss = model(batch(0)).sum()
    parallel.rebalance(model, optimizer)
    with pytest.raises((RuntimeError, OSError), match="inplace"):
        loss.backward()
    with pytest.raises(RuntimeError, match="gradients nothing would add up"):
        copy.deepcopy(model)(batch(0))
    model[0].experts.up_bias.stop_gradient = group.rank == 1
    with pytest.raises(ValueError, match="train the same parameters"):
        train(model, optimizer, [0])


def any_failure_on_one_rank_reaches_all(group, _):
    model, optimizer = new_job(group)
    train(model, optimizer, [0])
    for name in ("parallel.rebalancing.movable_experts", "parallel.rebalancing.replanned"):
        fault = mock.patch(f"paddle_moe.{name}", side_effect=MemoryError("none left"))
        if group.rank == 0:
            with fault, pytest.raises(MemoryError):
                parallel.rebalance(model, optimizer)
        else:
            with pytest.raises(RuntimeError, match="on rank 0: MemoryError: none left"):
                parallel.rebalance(model, optimizer)
    assert parallel.rebalance(model, optimizer)["0.experts"].moved > 0


def spares_come_first_and_once(group, _):
    for message, model, count in [
        ("has spares already", new_model(group), 1),
        ("count must be at most 4", new_model(group, spares=0), 5),
        ("no paddle_moe.Experts that are spread", new_model(None), 1),
        ("in training already", (job := new_job(group, spares=0))[0], 1),
    ]:
        with pytest.raises(ValueError, match=message):
            parallel.add_spares(model, count)
    assert not job[0][0].experts.placement.has_spares
    migrated = parallel.add_spares(fmoe.FMoETransformerMLP(2, WIDTH, 8, world_size=group.nranks))
    gate = {"gate.gate.weight": np.zeros((6, WIDTH)), "gate.gate.bias": np.zeros(6)}
    with pytest.raises(ValueError, match="experts have spares or have moved"):
        fmoe.load_fastmoe_state_dict(migrated, gate)


def on_three_ranks(folder):
    group = dist.init_parallel_env()
    for case in (
        all_optimizer_state_follows,
        master_weights_follow,
        a_small_gain_moves_nothing,
        checkpoints_load_anywhere_and_resume_exactly,
        a_plain_state_dict_brings_its_placement,
        a_sharded_state_dict_holds_them_by_id,
        traces_follow_and_count,
        the_fixed_size_exchange_follows,
        adapters_start_and_merge_by_id,
        spares_come_first_and_once,
        any_failure_on_one_rank_reaches_all,
        what_cannot_move_is_refused_on_all_ranks,
    ):
        case(group, folder)


def test_moved_experts_in_use(tmp_path):
    on_ranks(3, on_three_ranks, tmp_path)


def test_one_process_has_nothing_to_move():
    model = parallel.add_spares(new_model(None))
    assert parallel.rebalance(model, new_optimizer(model)) == {}
