"""The weight map runs both ways, for any share of the experts."""

import numpy as np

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


def stored_by(weight_map):
    """Return `STATE` as it would be exported, with zeros for the experts that are not held."""
    tensors = {}
    for stored, key, row, slot in weight_map.pieces(HELD):
        values = stored.from_parameter(STATE[stored.parameter][slot])
        shape = (7, *values.shape) if stored.is_stacked else values.shape
        tensors.setdefault(key, np.zeros(shape, values.dtype))[row] = values
    return tensors


def test_every_map_is_its_own_inverse():
    for weight_map in MAPS:
        tensors = stored_by(weight_map)
        for name in weight_map.parameters:
            back = weight_map.to_parameter(name, tensors, HELD)
            np.testing.assert_array_equal(back, STATE[name], name)


def test_paddles_layouts_name_the_experts_that_are_held():
    up, down = STATE["experts.up_weight"], STATE["experts.down_weight"]
    joined = stored_by(layouts.two_linears(ROUTED, EACH_EXPERT))
    apart = stored_by(layouts.three_linears(ROUTED, EACH_EXPERT, out_in=False))
    assert (len(joined), len(apart)) == (6, 9)
    for slot, expert in enumerate(HELD):
        assert (joined[f"experts.{expert}.up_gate_proj.weight"] == up[slot]).all()
        assert (joined[f"experts.{expert}.down_proj.weight"] == down[slot]).all()
        assert (apart[f"experts.{expert}.gate_proj.weight"] == up[slot, :, :3]).all()
        assert (apart[f"experts.{expert}.up_proj.weight"] == up[slot, :, 3:]).all()


def test_a_share_is_taken_from_a_stack_of_all():
    whole = np.arange(7 * 3 * 4).reshape(7, 3, 4)
    share = layouts.stacked(out_in=False).to_parameter(
        "experts.down_weight", {"experts.down_proj": whole}, HELD
    )
    np.testing.assert_array_equal(share, whole[HELD])
