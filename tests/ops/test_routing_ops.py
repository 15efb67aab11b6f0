import functools

import numpy as np
import paddle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import static_program, to_float64, to_tensor

import reference
from paddle_moe import ops

integer_types = pytest.mark.parametrize("dtype", ["int32", "int64"])


def in_dygraph(device, function, *arrays, **sizes):
    tensors = [paddle.to_tensor(array) for array in arrays]
    result = function(*tensors, **sizes).numpy()
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_array_equal(tensor.numpy(), array, "an input was changed")
    return result


def in_static(device, function, *arrays, **sizes):
    feed = {f"input{i}": array for i, array in enumerate(arrays)}
    with static_program(device) as run:
        inputs = [
            paddle.static.data(k, [None, *a.shape[1:]], a.dtype.name) for k, a in feed.items()
        ]
        return run(feed, [function(*inputs, **sizes)])[0]


def in_to_static(device, function, *arrays, **sizes):
    return in_dygraph(device, paddle.jit.to_static(function, full_graph=True), *arrays, **sizes)


@pytest.fixture(params=[in_dygraph, in_static, in_to_static])
def run(request, device):
    return functools.partial(request.param, device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_same(actual, expected, dtype):
    assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


@integer_types
def test_number_count_ignores_ids_out_of_range(run, rng, dtype):
    def count(numbers):
        return ops.number_count(numbers, 16)

    ids = rng.integers(-2, 18, (100, 2), dtype)
    assert_same(run(count, ids), reference.number_count(ids, 16), dtype)


@integer_types
def test_assign_pos_is_a_stable_sort(run, rng, dtype):
    ids = rng.integers(-1, 17, (100, 2), dtype)
    cum_count = np.cumsum(reference.number_count(ids, 16), dtype=dtype)
    assert_same(run(ops.assign_pos, ids, cum_count), reference.assign_pos(ids, 16), dtype)


@integer_types
def test_limit_by_capacity_serves_the_lowest_worker_first(run, dtype):
    def limit(counts, capacity):
        return ops.limit_by_capacity(counts, capacity, 3)

    counts = np.array([3, -1, 2, 4, 5, 2, 1, 5, 2], dtype)
    granted = run(limit, counts, np.array([5, 7, -3], dtype))
    assert_same(granted, [3, 0, 0, 2, 5, 0, 0, 2, 0], dtype)


@integer_types
def test_prune_keeps_the_earliest(run, dtype):
    def prune(ids, counts):
        return ops.prune_gate_by_capacity(ids, counts, 3, 1)

    ids = np.array([1, 0, -1, 1, 2, 1, 0, 7], dtype)
    assert_same(run(prune, ids, np.array([1, 2, 0], dtype)), [1, 0, -1, 1, -1, -1, -1, -1], dtype)


@integer_types
@pytest.mark.parametrize("capacities", [(10, 200), (0, 5)], ids=["loose", "tight"])
@pytest.mark.parametrize(("n_expert", "n_worker"), [(24, 2), (12, 1)])
def test_count_then_limit_then_prune(run, rng, dtype, capacities, n_expert, n_worker):
    def enforce(ids, capacity, n_expert, n_worker):
        counts = ops.number_count(ids, n_expert * n_worker)
        granted = ops.limit_by_capacity(counts, capacity, n_worker)
        return ops.prune_gate_by_capacity(ids, granted, n_expert, n_worker)

    ids = rng.integers(0, n_expert * n_worker, 200, dtype)
    capacity = rng.integers(*capacities, n_expert, dtype, endpoint=True)
    counts = reference.number_count(ids, n_expert * n_worker)
    expected = reference.prune_gate_by_capacity(ids, reference.limit_by_capacity(counts, capacity))
    assert capacities[0] >= 10 or np.sum(expected == -1) > 100
    assert_same(run(enforce, ids, capacity, n_expert=n_expert, n_worker=n_worker), expected, dtype)


@integer_types
@pytest.mark.parametrize("real", ["float16", "float32", "float64"])
def test_random_routing(run, rng, dtype, real):
    ids = rng.integers(0, 16, (200, 2), dtype)
    scores, draws = (rng.random((200, 2)) / 2).astype(real), rng.random(200).astype(real)
    draws[0] = 2 * scores[0, 1]  # A tie survives.
    kept = run(ops.random_routing, ids, scores, draws)
    assert_same(kept, reference.random_routing(ids, scores, draws), dtype)


def test_random_routing_takes_bfloat16(device):
    scores = to_tensor([[0.75, 0.25], [0.875, 0.125]], "bfloat16")
    kept = ops.random_routing(to_tensor([[0, 1], [2, 3]]), scores, to_tensor([0.5, 0.5]))
    assert kept.tolist() == [[0, 1], [2, -1]]


def test_one_program_serves_any_batch_size(device, rng):
    with static_program(device) as run:
        ids = paddle.static.data("ids", [None, 2], "int64")
        counts = ops.number_count(ids, 5)
        positions = ops.assign_pos(ids, paddle.cumsum(counts))
        assert (list(counts.shape), list(positions.shape)) == ([5], [-1])
        for tokens in (7, 1, 300):
            values = rng.integers(0, 5, (tokens, 2))
            assert_array_equal(
                run({"ids": values}, [positions])[0], reference.assign_pos(values, 5)
            )


@given(
    size=st.sampled_from([0, 1, 31, 512, 513, 4097, 70_000]),
    num_experts=st.sampled_from([1, 2, 33, 256, 1024, 1025, 4096]),
    spread=st.sampled_from([1, 3, 5000]),
    dtype=st.sampled_from(["int32", "int64"]),
)
@example(size=65536, num_experts=1024, spread=5000, dtype="int64")  # The most in short chunks.
@example(size=262144, num_experts=200, spread=5000, dtype="int64")
@example(size=262145, num_experts=33, spread=3, dtype="int32")
def test_any_size_and_skew(device, size, num_experts, spread, dtype):
    rng = np.random.default_rng(size)
    ids = (num_experts - 1 - rng.integers(0, min(spread, num_experts + 2), size)).astype(dtype)
    counts = reference.number_count(ids, num_experts)
    quotas = rng.integers(0, counts + 2)
    assert_array_equal(ops.number_count(to_tensor(ids), num_experts).numpy(), counts)
    positions = ops.assign_pos(to_tensor(ids), to_tensor(np.cumsum(counts)))
    assert_array_equal(to_float64(positions), reference.assign_pos(ids, num_experts))
    pruned = ops.prune_gate_by_capacity(to_tensor(ids), to_tensor(quotas), num_experts, 1)
    assert_array_equal(to_float64(pruned), reference.prune_gate_by_capacity(ids, quotas))


def test_wide_ids_do_not_wrap_into_range(device):
    ids = to_tensor([2**32, 2**32 + 1, -(2**32), 1])
    assert ops.number_count(ids, 2).tolist() == [0, 1]
    assert ops.assign_pos(ids, to_tensor([0, 1])).tolist() == [3]


def test_assign_pos_with_everything_dropped(device):
    assert ops.assign_pos(to_tensor([-1, -1]), to_tensor([0, 0, 0])).shape == [0]


def test_non_contiguous_ids(device, rng):
    ids = rng.integers(0, 4, (3, 50))
    positions = ops.assign_pos(to_tensor(ids).T, to_tensor(np.cumsum(np.bincount(ids.flat))))
    assert_array_equal(positions.numpy(), reference.assign_pos(ids.T, 4))


IDS, PAIRS, REALS = np.array([0, 1, 1]), np.array([[0, 1]]), np.ones((1, 2), "float32")


@pytest.mark.parametrize("mode", [in_dygraph, in_static])
@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (lambda a: ops.number_count(a, 2), [REALS], "numbers must be int32 or int64, got float32"),
        (lambda a: ops.number_count(a, 0), [IDS], "upper_range must be between 1 and"),
        (lambda a: ops.number_count(a, 2**40), [IDS], "upper_range must be between 1 and"),
        (lambda a: ops.number_count(a, 2.0), [IDS], "upper_range must be an integer"),
        (lambda a: ops.number_count([1], 2), [IDS], "numbers must be a Paddle tensor, got list"),
        (ops.assign_pos, [IDS, PAIRS], "cum_count must have 1 dimension"),
        (ops.assign_pos, [IDS, np.array([1, 9])], r"cum_count\[1\] is 9 but x holds 3"),
        (lambda a, b: ops.limit_by_capacity(a, b, 2), [IDS, IDS], "expert_count must hold"),
        (lambda a, b: ops.prune_gate_by_capacity(a, b, 2, 2), [IDS, IDS], "expert_count must hold"),
        (ops.random_routing, [IDS, REALS, REALS[0]], "topk_idx must have shape"),
        (ops.random_routing, [PAIRS, REALS, REALS[0]], r"prob must have shape \[1\]"),
        (ops.random_routing, [PAIRS, PAIRS, REALS[:, 0]], "topk_value must be float"),
        (lambda *a: ops.random_routing(*a, topk=3), [PAIRS, REALS, REALS[:, 0]], "topk must be 2"),
    ],
)
def test_bad_arguments_are_named(device, mode, function, arrays, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mode(device, function, *arrays)
