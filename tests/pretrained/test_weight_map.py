"""The weight map runs both ways, on arrays and Paddle's tensors, for any share of the experts."""

import numpy as np
import paddle
import pytest

from paddle_moe.pretrained import layouts
from paddle_moe.pretrained.families import FAMILIES
from paddle_moe.pretrained.layouts import EACH_EXPERT, ROUTED

MAPS = list(dict.fromkeys(each for family in FAMILIES.values() for each in family.maps))
HELD = [5, 0, 3]
SHAPES = {
    "router.weight": (4, 7),
    "router.bias": (7,),
    "router.selection_bias": (7,),
    "experts.up_weight": (3, 4, 6),
    "experts.up_bias": (3, 6),
    "experts.down_weight": (3, 3, 4),
    "experts.down_bias": (3, 4),
    "shared.expert.up_weight": (1, 4, 10),
    "shared.expert.down_weight": (1, 5, 4),
    "shared.gate.weight": (4, 1),
}
STATE = {
    name: np.random.default_rng(seed).normal(size=shape).astype("float32")
    for seed, (name, shape) in enumerate(SHAPES.items())
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_map_is_its_own_inverse_on_tensors_as_on_arrays(dtype, device):
    tensors = {name: paddle.to_tensor(values).astype(dtype) for name, values in STATE.items()}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    for weight_map in MAPS:
        as_arrays, as_tensors = (weight_map.to_stored(state, HELD) for state in (arrays, tensors))
        assert as_tensors.keys() == as_arrays.keys()
        for key, values in as_arrays.items():
            np.testing.assert_array_equal(as_tensors[key].numpy(), values, key)
        for name in weight_map.parameters:
            back = weight_map.to_parameter(name, as_tensors, HELD, stacked=HELD)
            assert back.dtype == tensors[name].dtype
            np.testing.assert_array_equal(back.numpy(), arrays[name], name)


def test_paddles_layouts_name_the_experts_that_are_held():
    up, down = STATE["experts.up_weight"], STATE["experts.down_weight"]
    joined = layouts.two_linears(ROUTED, EACH_EXPERT).to_stored(STATE, HELD)
    apart = layouts.three_linears(ROUTED, EACH_EXPERT, out_in=False).to_stored(STATE, HELD)
    assert (len(joined), len(apart)) == (6, 9)
    for slot, expert in enumerate(HELD):
        assert (joined[f"experts.{expert}.up_gate_proj.weight"] == up[slot]).all()
        assert (joined[f"experts.{expert}.down_proj.weight"] == down[slot]).all()
        assert (apart[f"experts.{expert}.gate_proj.weight"] == up[slot, :, :3]).all()
        assert (apart[f"experts.{expert}.up_proj.weight"] == up[slot, :, 3:]).all()


def test_a_share_is_taken_from_a_stack_of_all():
    whole = np.arange(7 * 3 * 4).reshape(7, 3, 4)
    share = layouts.stacked(out_in=False).to_parameter(
        "experts.down_weight", {"experts.down_proj": paddle.to_tensor(whole)}, HELD
    )
    np.testing.assert_array_equal(share.numpy(), whole[HELD])
