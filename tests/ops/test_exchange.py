"""global_scatter and global_gather, on one rank and on several."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import static_program, to_float64, to_tensor
from support.ranks import on_ranks

from paddle_moe.ops import global_gather, global_scatter

DTYPES = ["float16", "bfloat16", "float32", "float64", "int32", "int64"]


class Traffic:
    """Random counts among `size` ranks, of which `idle` neither sends nor receives."""

    def __init__(self, size, rank, seed, experts=2, idle=None):
        rng = np.random.default_rng(seed)
        counts = rng.integers(0, 4, (size, size, experts))  # By sender, receiver and expert.
        if idle is not None:
            counts[idle] = counts[:, idle] = 0
        blocks = {at: rng.integers(-99, 99, (count, 3)) for at, count in np.ndenumerate(counts)}
        self.home = np.concatenate(
            [blocks[rank, w, e] for w in range(size) for e in range(experts)]
        )
        self.away = np.concatenate(
            [blocks[w, rank, e] for e in range(experts) for w in range(size)]
        )
        self.counts = counts[rank].flatten(), counts[:, rank].flatten()

    def check(self, dtype, group=None, **kwargs):
        counts = [to_tensor(count) for count in self.counts]
        for op, start, end in (
            (global_scatter, self.home, self.away),
            (global_gather, self.away, self.home),
        ):
            x = to_tensor(start, dtype, trainable="float" in dtype)
            moved = op(x, *counts, group, **kwargs)
            assert moved.dtype == x.dtype
            assert_array_equal(to_float64(moved), end)
            if "float" in dtype:
                paddle.autograd.backward([moved], [to_tensor(-end, dtype)])
                assert x.grad is not None or not len(start)
                assert not len(start) or (to_float64(x.grad) == -start).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_rank_without_a_group(device, dtype):
    Traffic(1, 0, 0, experts=5).check(dtype)
    Traffic(1, 0, 0, idle=0).check(dtype)


def every_type_and_an_idle_rank():
    dist.init_parallel_env()
    size, rank = dist.get_world_size(), dist.get_rank()
    for seed, dtype in enumerate(DTYPES):
        Traffic(size, rank, seed).check(dtype)
        Traffic(size, rank, seed, idle=seed % size).check(dtype, use_calc_stream=False)


@pytest.mark.parametrize("size", [2, 4])
def test_rows_and_gradients_arrive_in_order(device, size):
    on_ranks(size, every_type_and_an_idle_rank, device=device)


def the_documented_example():
    dist.init_parallel_env()
    rank = dist.get_rank()
    x = to_tensor([[0, 1, 2, 3], [10, 11, 12, 13, 14]][rank], "float32").reshape([-1, 1])
    local_count = to_tensor([[1, 2, 0, 1], [2, 1, 2, 0]][rank])
    global_count = to_tensor([[1, 2, 2, 1], [0, 1, 2, 0]][rank])
    rows = global_scatter(x, local_count, global_count)
    return rows.flatten().tolist(), local_count.tolist()


def test_rows_are_sorted_by_expert_and_then_by_sender(device):
    assert on_ranks(2, the_documented_example, device=device) == [
        ([0, 10, 11, 1, 2, 12], [1, 2, 0, 1]),
        ([13, 14, 3], [2, 1, 2, 0]),
    ]


def beside_paddles_own():
    from paddle.distributed.utils import moe_utils

    dist.init_parallel_env()
    traffic = Traffic(dist.get_world_size(), dist.get_rank(), 0, experts=3)
    x, counts = to_tensor(traffic.home, "float32"), [to_tensor(c) for c in traffic.counts]
    ours = global_scatter(x, *counts)
    assert_array_equal(ours.numpy(), moe_utils.global_scatter(x, *counts).numpy())
    theirs = moe_utils.global_gather(ours, *counts)
    assert_array_equal(global_gather(ours, *counts).numpy(), theirs.numpy())


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("size", [2, 4])
def test_paddles_own_operators_agree(size):
    on_ranks(size, beside_paddles_own, device="gpu")


def in_subgroups():
    dist.init_parallel_env()
    rank, trio, solo = dist.get_rank(), dist.new_group([0, 2, 3]), dist.new_group([1])
    own, other = (solo, trio) if rank == 1 else (trio, solo)
    Traffic(len(own.ranks), own.ranks.index(rank), 0).check("float32", own)
    assert global_scatter(paddle.ones([1, 1]), to_tensor([1]), to_tensor([1]), other) is None


def test_any_group(device):
    on_ranks(4, in_subgroups, device=device, shim=True)


def with_one_rank_wrong():
    dist.init_parallel_env()
    good = {"x": np.ones((2, 3), "float32"), "local_count": [1, 1], "global_count": [1, 1]}
    faults = [
        ({"local_count": [3, -1]}, r"local_count\[1\] on rank 1 must be between 0"),
        ({"global_count": [-1, 3]}, r"global_count\[0\] on rank 1 must be between 0"),
        ({"x": np.ones((3, 3), "float32")}, "on rank 1 sums to 2, but x there has 3 rows"),
        ({"local_count": [2, 0]}, r"on rank 1 is 2, but global_count\[1\] on rank 0 is 1"),
        ({"local_count": [1, 0, 1, 0]}, "one length on all ranks"),
        ({"x": np.ones((2, 4), "float32")}, "rows of 3 float32 on rank 0, but of 4"),
        ({"x": np.ones((2, 3), "int32")}, "but of 3 int32 on rank 1"),
    ]
    for op in (global_scatter, global_gather):
        for fault, message in faults:
            arguments = good | fault if dist.get_rank() == 1 else good
            with pytest.raises(ValueError, match=message):
                op(**{name: to_tensor(value) for name, value in arguments.items()})
    Traffic(2, dist.get_rank(), 0).check("float32")  # No stray row is left in flight.


def test_wrong_counts_raise_on_every_rank(device):
    on_ranks(2, with_one_rank_wrong, device=device)


def independent_exchanges(tensors):
    """Each waits for a chore, forward and backward, whose length depends on the rank."""
    results = []
    for first in range(0, len(tensors), 4):
        x, local_count, global_count, chore = tensors[first : first + 4]
        moved = global_scatter(delayed(x, chore), local_count, global_count)
        results.append(delayed(moved, chore))
    return results


def delayed(x, zeros):
    return x + paddle.matmul(zeros + 0 * x.sum(), zeros).sum()


def in_a_program(mode, device):
    dist.init_parallel_env()
    traffics = [Traffic(dist.get_world_size(), dist.get_rank(), seed) for seed in range(4)]
    arrays = []
    for index, traffic in enumerate(traffics):
        chore = np.zeros([1 + 100 * ((index + dist.get_rank()) % 4)] * 2, "float32")
        arrays += [traffic.home.astype("float32"), *traffic.counts, chore]

    def half_square(results):
        return sum(paddle.sum(paddle.square(rows)) for rows in results) / 2

    if mode == "static":
        with static_program(device) as run:
            inputs = [
                paddle.static.data(f"input{i}", [None, *array.shape[1:]], array.dtype)
                for i, array in enumerate(arrays)
            ]
            for x in inputs[::4]:
                x.stop_gradient = False
            results = independent_exchanges(inputs)
            grads = paddle.static.gradients(half_square(results), inputs[::4])
            fetched = run({f"input{i}": array for i, array in enumerate(arrays)}, results + grads)
    else:
        inputs = [to_tensor(array, trainable=i % 4 == 0) for i, array in enumerate(arrays)]
        traced = paddle.jit.to_static(independent_exchanges, full_graph=mode == "full graph")
        results = traced(inputs)
        half_square(results).backward()
        fetched = [tensor.numpy() for tensor in (*results, *(x.grad for x in inputs[::4]))]
    expected = [traffic.away for traffic in traffics] + [traffic.home for traffic in traffics]
    for actual, wanted in zip(fetched, expected, strict=True):
        assert_array_equal(actual, wanted)


@pytest.mark.parametrize("mode", ["static", "full graph", "SOT"])
def test_independent_exchanges_keep_their_order_in_programs(device, mode):
    on_ranks(3, in_a_program, mode, device, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(2, "float32")}, ValueError, "x must have 2 dimension"),
        ({"x": np.ones((2, 1), "bool")}, ValueError, "x must be of a float type"),
        ({"local_count": [1.0, 1.0]}, ValueError, "local_count must be int32 or int64"),
        ({"group": 0}, TypeError, "group must be a paddle.distributed group"),
        ({"use_calc_stream": "yes"}, TypeError, "use_calc_stream"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": np.ones((2, 1), "float32"), "local_count": [1, 1], "global_count": [1, 1]}
    tensors = {name: to_tensor(changes.get(name, value)) for name, value in arguments.items()}
    with pytest.raises(error, match=message):
        global_scatter(**changes | tensors)
