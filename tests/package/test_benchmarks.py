"""The timed step does the work that the checked one does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks import link, placement
from benchmarks.shapes import Shape
from benchmarks.workload import Workload
from paddle_moe.dispatch.placement import Placement
from paddle_moe.ops.ranks import Ranks


@pytest.mark.parametrize("gated", [True, False])
def test_every_timed_step_gives_every_gradient(gated, device):
    workload = Workload(Shape(20, 16, 24, 4, 2, gated), "float32")
    workload.check()
    expected = workload.results(workload.y_grad)
    seen = {}
    for name, leaf in {"x": workload.x, **workload.parameters}.items():
        leaf.register_hook(lambda grad, name=name: seen.update({name: grad.numpy()}))
    del expected["y"]
    for _ in range(2):
        workload.step()
        for name, values in expected.items():
            assert_array_equal(seen.pop(name), values, name)


@pytest.mark.parametrize("gemm", ["auto", "portable"])
@pytest.mark.parametrize("speed", [5, 1e6])
def test_the_pipeline_is_right_whether_the_link_or_the_products_lag(gpu, gemm, speed):
    simulated, shape = link.SimulatedLink(), Shape(5000, 512, 256, 64, 8)
    spread = Workload(shape, gemm=gemm, ep_group=simulated.group)
    with simulated.running_at(speed):
        link.check(spread, Workload(shape._replace(experts=8), gemm=gemm))
        first, *later = (spread.results(spread.y_grad) for _ in range(4))
    for results in later:
        for name, values in first.items():
            assert_array_equal(results[name], values, name)


def test_the_placement_section_judges_on_other_tokens_than_it_plans_on(tmp_path, capsys):
    ids = np.tile(np.arange(32).repeat(2), 40).reshape(1, -1, 1)
    ids[0, 1::2] %= 4  # Only the first rank's experts, which the plan has no reason to move.
    np.savez(tmp_path / "routing.npz", expert_ids=ids)
    placement.report(tmp_path / "routing.npz", with_times=False)
    assert "| 8 | 0 | 8.000 | 8.000 | 8.000 | 8.000 | 0.0 |" in capsys.readouterr().out


def test_a_mirrored_rank_gets_what_the_busiest_one_would():
    ids = np.random.default_rng(0).choice(8, (40, 1), p=[0.05] * 6 + [0.3, 0.4])
    sent = placement.mirrored_ids(Placement.in_order(8, Ranks(members=(0, 1, 2, 3))), ids, 40)
    assert_array_equal(np.bincount(sent[sent >= 0]), np.tile(np.bincount(ids.flat)[6:], 4))
