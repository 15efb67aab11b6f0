"""What only several ranks can get wrong. One launch makes all the checks."""

import os
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import assert_close, to_tensor
from support.checkpoints import assert_refused, assert_same_state, new_layer, state_of
from support.ranks import on_ranks

from paddle_moe import Experts, MoE
from paddle_moe.adapters.experts import LocalExperts
from paddle_moe.dispatch.placement import Placement
from paddle_moe.ops.ranks import ranks_of
from paddle_moe.parallel import CheckpointError, load_checkpoint, prepare, save_checkpoint
from paddle_moe.parallel.checkpoint import files


def slots_of_other_shapes_resume_in_any_layout(folder, group, rank):
    def start(name, settings, group):
        paddle.seed(0)
        moe = MoE(4, 2, 4, 2, ep_group=group)
        return moe, prepare(moe, getattr(paddle.optimizer, name)(0.05, **settings(moe)))

    def train(moe, optimizer, steps):
        for step in steps:
            x = to_tensor(np.sin(np.arange(32) * (step + 2) + rank).reshape(8, 4), "float32")
            moe(x).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return moe.experts.up_weight.numpy()

    for name, more in {"ASGD": {"batch_num": 2}, "NAdam": {}, "Adamax": {}}.items():
        if hasattr(paddle.optimizer, name):
            kind = name, lambda moe, more=more: more | {"parameters": moe.parameters()}
            saved = train(*(job := start(*kind, group)), range(3))
            save_checkpoint(folder, *job)
            expected = train(*job, range(3, 6))
            load_checkpoint(folder, *(spread := start(*kind, group)))
            np.testing.assert_array_equal(train(*spread, range(3, 6)), expected, name)
            load_checkpoint(folder, *(whole := start(*kind, None)))
            own = train(*whole, range(3, 6))[job[0].experts.local_experts]
            assert_close(own - saved, expected - saved, 1e-4, name)


def add_buffer(experts, name, values):
    experts.register_buffer(name, to_tensor(values, "float32"))


def numbered(group, runs):
    """Experts that are placed in these runs, with a buffer, and whose values are their ids."""
    placement = Placement(ranks_of("group", group), runs)
    with mock.patch("paddle_moe.experts.fused.place_experts", return_value=placement):
        experts = Experts(2, 2, 5)
    ids = np.float32(placement.local_experts)
    experts.up_weight.set_value(np.ones(experts.up_weight.shape, "float32") * ids[:, None, None])
    add_buffer(experts, "scales", ids)
    return experts


def uneven_shares_and_buffers_keep_their_experts(folder, group, rank):
    save_checkpoint(folder, numbered(group, [range(4), range(4, 5)]))
    for experts in (numbered(group, [range(2), range(2, 5)]), numbered(None, [range(5)])):
        experts.scales.detach().zero_()
        experts.up_weight.detach().zero_()
        load_checkpoint(folder, experts)
        assert experts.scales.tolist() == experts.up_weight[:, 1, 1].tolist()
        assert experts.scales.tolist() == list(experts.local_experts)


def a_list_that_is_held_twice_keeps_its_experts(folder, group, rank):
    def twice(values, group):
        layers = [nn.Linear(1, 1, nn.initializer.Constant(value)) for value in values]
        bank = LocalExperts(layers, ranks_of("group", group))
        return nn.Sequential(nn.Sequential(bank), nn.Sequential(bank))

    save_checkpoint(folder, twice([rank + 1.0], group))
    load_checkpoint(folder, whole := twice([0.0, 0.0], None))
    assert [expert.weight.item() for expert in whole[1][0]] == [1, 2]


def parts_that_make_no_whole_are_refused(folder, group, rank):
    moe, optimizer = new_layer(group)
    moe.experts.up_weight.stop_gradient = rank == 1
    with pytest.raises(CheckpointError, match=r"up_weight/moment1 .*no piece holds 2 to 4"):
        save_checkpoint(folder, moe, optimizer)
    add_buffer(moe.experts, "tally", [rank] * 3)
    with pytest.raises(CheckpointError, match=r"experts\.tally differs between ranks"):
        save_checkpoint(folder, moe)
    with pytest.raises(CheckpointError, match=r"weight .* the shapes \[\[2, 1\], \[2, 2\]\]"):
        save_checkpoint(folder, nn.Linear(2, rank + 1))
    assert not folder.exists()


def one_ranks_bad_call_is_raised_on_all(folder, group, rank):
    moe, optimizer = new_layer(group)
    with pytest.raises([CheckpointError, TypeError][rank], match="folder must be a path"):
        save_checkpoint([folder, None][rank], moe)
    with pytest.raises(CheckpointError, match="Adam on rank 0, but a save with no optimizer on"):
        save_checkpoint(folder, moe, [optimizer, None][rank])
    with pytest.raises(CheckpointError, match="but a load with no optimizer on rank 1"):
        [save_checkpoint, load_checkpoint][rank](folder, moe)
    with pytest.raises(CheckpointError, match="all ranks must save to one shared folder"):
        save_checkpoint(folder / str(rank), moe)
    for each in "01":
        save_checkpoint(folder / each, moe)
    assert_refused("the ranks' checkpoints differ", folder / str(rank), new_layer(group, 1)[0])


def one_ranks_failure_to_write_keeps_the_old_checkpoint(folder, group, rank):
    save_checkpoint(folder, old := new_layer(group)[0])
    write = mock.Mock(side_effect=[files.save_file, OSError("no space")][rank])
    with (
        mock.patch.object(files, "save_file", write),
        pytest.raises(CheckpointError, match="space"),
    ):
        save_checkpoint(folder, new_layer(group, seed=1)[0])
    load_checkpoint(folder, moe := new_layer(group, seed=2)[0])
    assert_same_state(state_of(moe), state_of(old))
    assert len(list(folder.glob("shards-*"))) == 1


def damage_that_one_rank_reads_changes_none(folder, group, rank):
    save_checkpoint(folder, saved := new_layer(group)[0])
    if rank == 1:
        (shard,) = folder.glob("*/rank-1.safetensors")
        with shard.open("r+b") as file:
            at = file.read().index(saved.experts.up_weight.numpy().tobytes())
            os.pwrite(file.fileno(), bytes(4), at)
    message = ["on rank 1: ", "^"][rank] + r"the shard .* checksum of model/experts\.up_weight"
    assert_refused(message, folder, new_layer(group, seed=1)[0])


CHECKS = [
    slots_of_other_shapes_resume_in_any_layout,
    uneven_shares_and_buffers_keep_their_experts,
    a_list_that_is_held_twice_keeps_its_experts,
    parts_that_make_no_whole_are_refused,
    one_ranks_bad_call_is_raised_on_all,
    one_ranks_failure_to_write_keeps_the_old_checkpoint,
    damage_that_one_rank_reads_changes_none,
]


def check_all(folder):
    group = dist.init_parallel_env()
    for check in CHECKS:
        check(folder / check.__name__, group, dist.get_rank())


def test_two_ranks(tmp_path):
    on_ranks(2, check_all, tmp_path)
