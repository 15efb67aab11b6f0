"""A small layer to save, and ways to compare what comes back."""

import paddle
import pytest
from numpy.testing import assert_array_equal

from paddle_moe import MoE, RouterOptions
from paddle_moe.parallel import CheckpointError, load_checkpoint
from support import assert_close, to_float64


def new_layer(group=None, seed=0):
    paddle.seed(seed)
    moe = MoE(8, 4, 4, 2, bias=True, ep_group=group, router=RouterOptions(selection_bias=True))
    return moe, paddle.optimizer.Adam(parameters=moe.parameters(), multi_precision=True)


def state_of(model):
    return {name: to_float64(tensor) for name, tensor in model.state_dict().items()}


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert_array_equal(actual[name], values, name)


def assert_same_updates(start, actual, expected):
    for name, values in start.items():
        assert_close(actual[name] - values, expected[name] - values, 1e-4, f"the update of {name}")


def assert_refused(message, folder, model, optimizer=None, **kwargs):
    """The load raises, and leaves the model, and an optimizer that has not stepped, as they are."""
    before = state_of(model), optimizer and optimizer.state_dict()
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(folder, model, optimizer, **kwargs)
    assert_same_state(state_of(model), before[0])
    assert (optimizer and optimizer.state_dict()) == before[1]
