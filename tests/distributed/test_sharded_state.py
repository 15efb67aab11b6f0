"""Paddle's own distributed checkpoint keeps every expert, and shares them out anew."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support.ranks import on_ranks

from paddle_moe import ExpertList, Experts, MoE, RouterOptions, fmoe
from paddle_moe.adapters.experts import LocalExperts
from paddle_moe.ops.ranks import ranks_of

HAS_SHARDED_STATE = hasattr(nn.Layer, "sharded_state_dict")
EXPERTS = 6


def new_job(group):
    """Return the state to save, and the experts' weights and moments with the ids they hold."""
    ranks = ranks_of("group", group)
    options = RouterOptions(selection_bias=True)
    fused = MoE(2, 3, EXPERTS, 2, bias=True, router=options, ep_group=group)
    listed = ExpertList(lambda _: nn.Linear(1, 2, bias_attr=False), EXPERTS, ep_group=group)
    from_zero = LocalExperts(
        [nn.Linear(1, 2, bias_attr=False) for _ in range(4 // ranks.size)], ranks
    )
    model = nn.Sequential(fused, listed, from_zero)
    ids = {p.name: list(fused.experts.local_experts) for p in fused.experts.parameters()}
    for bank in (listed, from_zero):
        own = zip(bank.local_experts, bank.layers(), strict=True)
        ids |= {layer.weight.name: [expert] for expert, layer in own}

    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    state = model.sharded_state_dict()
    assert "0.router.selection_bias" in state
    state |= optimizer.sharded_state_dict(state)
    tensors = {key: w.local_tensor for key, w in state.items() if "_pow" not in key}
    numbered = [
        (tensor, ids[name])
        for tensor in tensors.values()
        if (name := tensor.name.partition("_moment")[0]) in ids
    ]
    assert len(numbered) == 3 * len(ids)
    return state, numbered


def values_for(tensor, ids):
    """Each expert's id, plus 10 for a first moment and 20 for a second."""
    offset = 10 * ("moment1" in tensor.name) + 20 * ("moment2" in tensor.name)
    by_expert = np.float32(ids).reshape(-1, *[1] * (tensor.ndim - 1))
    return by_expert + np.full(tensor.shape, offset, "float32")


def save(folder):
    group = dist.init_parallel_env()
    state, numbered = new_job(group)
    for tensor, ids in numbered:
        tensor.set_value(values_for(tensor, ids))
    dist.save_state_dict(state, str(folder))
    dist.barrier()

    experts = Experts(2, 2, 4, ep_group=group)
    experts.register_buffer("tally", paddle.zeros([3]))
    with pytest.raises(ValueError, match="tally belongs to spread experts"):
        experts.sharded_state_dict()
    layer = fmoe.FMoE(2, 2, world_size=2, moe_group=group)
    layer.experts = fmoe.FMoELinear(2, 2, 2)
    with pytest.raises(ValueError, match="not known how a FMoELinear of experts is split"):
        layer.sharded_state_dict()


def load(folder, spread=True):
    state, numbered = new_job(dist.init_parallel_env() if spread else None)
    # Paddle's loader stages tensors on a GPU.
    with (
        mock.patch.object(paddle.Tensor, "cuda", lambda tensor, *_: tensor.clone()),
        mock.patch.object(paddle.Tensor, "pin_memory", lambda tensor, *_: tensor),
    ):
        dist.load_state_dict(state, str(folder))
    for tensor, ids in numbered:
        np.testing.assert_array_equal(tensor.numpy(), values_for(tensor, ids))


@pytest.mark.skipif(not HAS_SHARDED_STATE, reason="needs sharded state dicts")
def test_two_ranks_save_and_one_or_four_uneven_ones_load(tmp_path):
    on_ranks(2, save, tmp_path)
    load(tmp_path, spread=False)
    on_ranks(4, load, tmp_path)


@pytest.mark.skipif(HAS_SHARDED_STATE, reason="needs an older Paddle")
def test_an_older_paddle_is_told_what_to_use():
    with pytest.raises(NotImplementedError, match="save_checkpoint"):
        Experts(2, 2, 2).sharded_state_dict()
