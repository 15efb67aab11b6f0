"""The reference's hand-derived gradients, against finite differences."""

import numpy as np
import pytest

import reference


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    "activation", ["swiglu", "geglu", "gelu", "relu", "silu", "gelu_tanh", "relu2"]
)
def test_gradients_match_finite_differences(activation, renormalize):
    rng = np.random.default_rng(0)
    d_up = 10 if "glu" in activation else 5
    shapes = {"x": (9, 4), "router": (4, 3), "up_weight": (3, 4, d_up), "down_weight": (3, 5, 4)}
    shapes |= {"up_bias": (3, d_up), "down_bias": (3, 4)}
    values = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    y_grad = rng.standard_normal((9, 4))

    def run(x, **weights):
        out = reference.layer(x, weights, y_grad, 3.0, activation, 2, renormalize, 0.5)
        return np.sum(out["y"] * y_grad) + 3.0 * out["aux"], out

    grads = run(**values)[1]
    for name, value in values.items():
        step = 1e-6 * rng.standard_normal(value.shape)
        rise = run(**values | {name: value + step})[0] - run(**values | {name: value - step})[0]
        assert rise / 2 == pytest.approx(np.sum(grads[name] * step), rel=1e-6), name
