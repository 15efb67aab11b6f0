"""The layer at its limits, under hostile values, over a long run, and as a Layer among others."""

import copy
import gc
import os
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import Case, assert_close, to_float64, to_tensor

from paddle_moe import (
    ExpertList,
    Experts,
    MoE,
    RouterOptions,
    RoutingMonitor,
    SharedExpertOptions,
    ops,
    update_selection_bias,
)

EVERYTHING = {
    "scoring": "sigmoid",
    "bias": True,
    "selection_bias": True,
    "bias_update_rate": 0.01,
    "balance_loss": 0.01,
    "z_loss": 0.001,
    "capacity_factor": 1.5,
}
HOSTILE = [0.0, -0.0, 1.0, -1.0, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]
HOSTILE_IDS = [0, 1, 2, -1, -2, 3, 2**31 - 1, 2**31, 2**32, -(2**63), 2**63 - 1]
shapes = st.lists(st.integers(0, 5), max_size=3)


@pytest.mark.parametrize(("num_experts", "top_k"), [(4096, 32), (65536, 40), (64, 64)])
def test_the_most_experts_and_choices(plain_backend, num_experts, top_k):
    case = Case(plain_backend, 3, (8, 2, num_experts, top_k), {"balance_loss": 1.0})
    case.check(case.step(), case.expected(aux_grad=1.0))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 8, 65537, 2), "num_experts must be between 1 and 65536"),
        ((2**20 + 1, 8, 2, 2), "d_model must be between"),
        ((8, 2**20, 65536, 2), "the widest layer must be below 2"),
        ((2**20, 8, 65536, 2), "d_model must be below 2"),
    ],
)
def test_sizes_past_the_limits_are_refused_before_any_large_allocation(sizes, message):
    """Each of the last two would need hundreds of GiB."""
    with pytest.raises(ValueError, match=message):
        MoE(*sizes)


def test_too_many_slots_are_refused_before_any_large_allocation():
    with pytest.raises(ValueError, match="2147483648 slots; the limit is 2147483647"):
        MoE(1, 1, 65536, 65536)(paddle.ones([32768, 1]))


@st.composite
def routers(draw):
    num_groups, size = draw(st.integers(1, 4)), draw(st.sampled_from([1, 3, 40]))
    top_groups = draw(st.integers(1, num_groups))
    options = RouterOptions(
        scoring=(scoring := draw(st.sampled_from(["softmax", "sigmoid", "logits"]))),
        renormalize=scoring != "logits" and draw(st.booleans()),
        num_groups=num_groups,
        top_groups=top_groups,
        bias=draw(st.booleans()),
        selection_bias=draw(st.booleans()),
        jitter=draw(st.sampled_from([0, 0.9])),
        balance_loss=draw(st.sampled_from([0, 1])),
        balance_over=draw(st.sampled_from(["batch", "sequence"])),
        z_loss=draw(st.sampled_from([0, 1])),
    )
    return num_groups * size, draw(st.integers(1, top_groups * size)), options


@given(routers(), shapes, st.integers(0, 99))
def test_hostile_values_get_valid_choices_and_spoil_no_other_token(device, router, shape, seed):
    num_experts, top_k, options = router
    rng, moe = np.random.default_rng(seed), MoE(3, 5, num_experts, top_k, router=options)
    monitor = RoutingMonitor(moe)
    hostile, real = rng.random(shape) < 0.4, np.asarray(rng.random(shape) < 0.8)
    values = np.where(
        hostile[..., None] if shape else hostile, rng.choice(HOSTILE, [*shape, 3]), 0.5
    )
    x, mask = to_tensor(values, "float32", trainable=True), to_tensor(real)

    ids = to_float64(moe.router(x, mask=mask).ids)
    assert monitor.read()["router"].tokens == real.sum()
    assert (ids[~real] == -1).all()
    assert ((ids[real] >= 0) & (ids[real] < num_experts)).all()
    assert (np.diff(np.sort(ids[real])) > 0).all()
    y = moe(x, mask=mask)
    paddle.autograd.backward([y], [x.detach()])
    assert np.isfinite(to_float64(y)[~np.asarray(hostile)]).all()
    assert not to_float64(y)[~real].any()


@given(shapes, st.integers(1, 4), st.integers(0, 99), st.booleans())
def test_hostile_ids_count_as_dropped(device, shape, top_k, seed, fused):
    rng = np.random.default_rng(seed)
    ids = rng.choice(HOSTILE_IDS, [*shape, top_k])
    valid = (ids >= 0) & (ids < 3)
    scores = np.where(valid, rng.random(ids.shape), rng.choice(HOSTILE, ids.shape))
    experts = Experts(4, 3, 3) if fused else ExpertList(lambda _: paddle.nn.Linear(4, 4), 3)
    outcomes = []
    for its_ids, its_scores in (
        (ids, scores),
        (np.where(valid, ids, -1), np.where(valid, scores, 0)),
    ):
        x = to_tensor(np.ones([*shape, 4]), "float32", trainable=True)
        y = experts(x, to_tensor(its_ids), to_tensor(its_scores, "float32", trainable=True))
        paddle.autograd.backward([y], [x.detach()])
        outcomes.append([to_float64(y), to_float64(x.grad) if ids.size else None])
    np.testing.assert_equal(*outcomes)


counts = st.lists(st.sampled_from([0, 1, 2, -1, 2**31, 2**62, -(2**63)]), max_size=4)


@given(counts, counts, st.integers(0, 4), st.integers(0, 2))
def test_hostile_counts_are_refused_or_right(device, local_count, global_count, rows, width):
    x = np.arange(rows * width, dtype="float32").reshape(rows, width)
    for op in (ops.global_scatter, ops.global_gather):
        for pair in ((local_count, global_count), (local_count, local_count)):
            arguments = [to_tensor(x), *(to_tensor(count, "int64") for count in pair)]
            if pair[0] == pair[1] and min(pair[0], default=-1) >= 0 and sum(pair[0]) == rows:
                assert_array_equal(to_float64(op(*arguments)), x)
            else:
                with pytest.raises(ValueError, match="_count"):
                    op(*arguments)


def memory_in_use(device):
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return (
        resident,
        len(gc.get_objects()),
        paddle.device.cuda.memory_allocated() if device == "gpu" else 0,
    )


def test_two_thousand_steps_take_no_more_memory(device):
    moe = MoE(16, 16, 8, 2, router=RouterOptions(**EVERYTHING), shared=SharedExpertOptions(8))
    optimizer, x = paddle.optimizer.AdamW(parameters=moe.parameters()), paddle.randn([256, 16])
    RoutingMonitor(moe)

    def train(steps):
        for _ in range(steps):
            paddle.autograd.backward([moe(x)], [x])
            optimizer.step()
            optimizer.clear_grad()
            update_selection_bias(moe)
        return memory_in_use(device)

    resident, objects, on_gpu = np.subtract(*reversed([train(200), train(2000)]))
    assert resident < 2**21  # Keeping one routing from each step would take 12 MiB.
    assert objects < 100
    assert on_gpu == 0


def rich_layer():
    moe = MoE(
        16,
        8,
        4,
        2,
        bias=True,
        router=RouterOptions(**EVERYTHING),
        shared=SharedExpertOptions(8, True),
    )
    moe.router.selection_bias.set_value(np.float32([0.5, 0, 0, -0.5]))
    return moe


def test_a_deep_copy_is_equal_and_apart(device):
    moe, x = rich_layer(), paddle.randn([20, 16])
    twin, y = copy.deepcopy(moe), moe(x).tolist()
    assert twin(x).tolist() == y
    twin(x).sum().backward()
    paddle.optimizer.SGD(1.0, twin.parameters()).step()
    update_selection_bias(twin)
    assert twin(x).tolist() != y
    assert moe(x).tolist() == y
    assert all(parameter.grad is None for parameter in moe.parameters())


def test_a_state_dict_round_trip(device, tmp_path):
    moe, other, x = rich_layer(), rich_layer(), paddle.randn([20, 16])
    other.router.selection_bias.set_value(np.zeros(4, "float32"))
    paddle.save(paddle.nn.Sequential(moe).state_dict(), path := str(tmp_path / "moe.pdparams"))
    assert paddle.nn.Sequential(other).set_state_dict(paddle.load(path)) == ([], [])
    assert other(x).tolist() == moe(x).tolist()


def test_a_layer_cast_to_float64_and_a_saved_one_compute_the_same(tmp_path):
    moe, x = rich_layer(), paddle.randn([20, 16])
    y = to_float64(moe(x))
    moe.eval()
    paddle.jit.save(moe, path := str(tmp_path / "moe"), [paddle.static.InputSpec([None, 16])])
    assert_close(paddle.jit.load(path)(x), y, 1e-6)
    moe.to(dtype="float64")
    assert_close(moe(x.astype("float64")), y, 1e-5)


def test_no_grad_records_nothing(device):
    x = to_tensor(np.ones((3, 16)), "float32", trainable=True)
    with paddle.no_grad():
        assert all(result.stop_gradient for result in rich_layer()(x, return_aux=True))


def test_two_layers_in_two_threads(plain_backend):
    cases = [Case(plain_backend, tokens, options={"balance_loss": 1.0}) for tokens in (40, 90)]
    expected, agreed = [to_float64(case.step()["up_weight"]) for case in cases], []

    def work(case, wanted):
        agreed.extend((to_float64(case.step()["up_weight"]) == wanted).all() for _ in range(100))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(cases, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 200
