"""The timed step does the work that the checked one does."""

import pytest
from numpy.testing import assert_array_equal

from benchmarks import link
from benchmarks.shapes import Shape
from benchmarks.workload import Workload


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
