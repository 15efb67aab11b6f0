"""Planning a placement, and sharing an expert's tokens among its copies."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_moe.dispatch.placement import Placement
from paddle_moe.dispatch.planner import replanned
from paddle_moe.ops.copies import choose_copies
from paddle_moe.ops.ranks import Ranks


def in_order(num_experts, size, spares=0):
    ranks = Ranks(members=tuple(range(size)))
    room = Placement.in_order(num_experts, ranks).room
    return Placement.in_order(num_experts, ranks, [rows + spares for rows in room])


@settings(max_examples=100)
@given(st.data())
def test_any_load_gives_a_placement_that_fits_and_is_no_worse(data):
    size = data.draw(st.integers(2, 6))
    count = data.draw(st.integers(size, 14))
    old = in_order(count, size, data.draw(st.integers(0, count + count // -size)))
    counts = st.lists(st.sampled_from([0, 60, 120, 420, 6000]), min_size=count, max_size=count)
    for load in (data.draw(counts), data.draw(counts)):
        new = replanned(old, load, 0.01)
        assert new.num_experts == count
        for experts, room in zip(new.experts_by_rank, old.room, strict=True):
            assert 0 < len(set(experts)) == len(experts) <= room
        assert new == old or new.imbalance(load) < old.imbalance(load)
        old = new


def test_one_swap_is_not_made_into_many():
    old, load = in_order(16, 4), [10] * 16
    load[0] = load[1] = 15
    load[14] = load[15] = 5
    new = replanned(old, load, 0.01)
    assert (new.imbalance(load), new.arrivals(old)) == (1, 2)
    assert new.experts_by_rank[1:3] == old.experts_by_rank[1:3]
    assert replanned(old, load, 0.3) == old
    assert replanned(new, load, 0) == new


def test_runs_of_other_lengths_are_not_taken_for_a_new_layers():
    new = in_order(4, 2, spares=1)
    assert new.is_in_order
    assert not new.with_experts([[0, 1, 2], [3]]).is_in_order


def test_only_copies_can_relieve_one_busy_expert():
    load = [900, *[100] * 7]
    assert replanned(in_order(8, 4), load, 0.01).imbalance(load) == 2.5
    assert replanned(in_order(8, 4, spares=1), load, 0.01).imbalance(load) < 1.07


@pytest.mark.parametrize("stride", [1, 2, 3, 6])
def test_copies_get_even_shares_of_tokens_at_any_stride(device, stride):
    placement = Placement(Ranks(members=(0, 1, 2)), [[1, 0], [0], [0]], room=[2, 2, 1])
    ids = np.tile([[7, 1]], (600 * stride, 1))
    ids[::stride, 0] = 0
    load = paddle.to_tensor([5, 0], "int64")
    table = paddle.to_tensor(placement.table_of_copies())
    rows, counts = np.unique(
        choose_copies(paddle.to_tensor(ids), table, load, 1), return_counts=True
    )
    counts = dict(zip(rows.tolist(), counts.tolist(), strict=True))
    assert (counts.pop(-1, 0), counts.pop(0)) == (600 * (stride - 1), 600 * stride)
    assert counts == pytest.approx({1: 200, 2: 200, 4: 200}, abs=5)
    assert load.tolist() == [605, 600 * stride]
