"""The timed step does the work that the checked one does."""

import pytest
from numpy.testing import assert_array_equal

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
