"""The part of `info` for several ranks: a spread layer against one that has all its experts."""

from __future__ import annotations

import numpy as np
import paddle

from .. import MoE, SharedExpertOptions
from .._paddle import arrays
from .._paddle.arrays import Array
from .._paddle.fleet import Group
from ..ops.ranks import Ranks

_TOKENS, _WIDTH, _TOP_K = 200, 64, 4

Results = dict[str, Array | None]


def errors(ranks: Ranks) -> dict[str, float]:
    """Return this rank's relative error of the output and of each gradient, in the default type.

    Neither the experts nor the tokens divide evenly, so that a mix-up of ranks cannot cancel out.
    """
    rng = np.random.default_rng(0)  # Every rank draws every rank's values.
    whole, spread = _layer(ranks, None), _layer(ranks, ranks.group)
    own_experts = list(spread.experts.local_experts)
    for (name, full), own in zip(whole.named_parameters(), spread.parameters(), strict=True):
        arrays.write(full, values := rng.normal(0, 0.2, full.shape))
        arrays.write(own, values[own_experts] if _is_spread(name) else values)
    batches = [rng.normal(0, 1, (2, _TOKENS + rank % 7, _WIDTH)) for rank in range(ranks.size)]

    # An expert's gradient sums over all ranks' tokens, and the others over this rank's.
    of_all = _results(whole, *np.concatenate(batches, axis=1))
    expected = _results(whole, *batches[ranks.rank])
    expected |= {
        name: grad[own_experts]
        for name, grad in of_all.items()
        if _is_spread(name) and grad is not None
    }
    actual = _results(spread, *batches[ranks.rank])
    return {name: _error(actual[name], wanted) for name, wanted in expected.items()}


def _layer(ranks: Ranks, ep_group: Group | None) -> MoE:
    sizes = _WIDTH, _WIDTH, 3 * ranks.size + 1, _TOP_K
    with paddle.LazyGuard():
        return MoE(*sizes, bias=True, ep_group=ep_group, shared=SharedExpertOptions(_WIDTH))


def _is_spread(name: str) -> bool:
    return name.startswith("experts.")


def _results(moe: MoE, x_values: Array, y_grad_values: Array) -> Results:
    x, y_grad = (paddle.empty(x_values.shape, paddle.get_default_dtype()) for _ in range(2))
    arrays.write(x, x_values)
    arrays.write(y_grad, y_grad_values)
    x.stop_gradient = False
    paddle.autograd.backward([y := moe(x)], [y_grad])
    tensors = {"output": y, "x.grad": x.grad}
    tensors |= {f"{name}.grad": parameter.grad for name, parameter in moe.named_parameters()}
    results: Results = {
        name: None if tensor is None else arrays.read(tensor).astype("float64")
        for name, tensor in tensors.items()
    }
    for parameter in moe.parameters():
        parameter.clear_gradient(False)
    return results


def _error(actual: Array | None, wanted: Array | None) -> float:
    if actual is None or wanted is None or actual.shape != wanted.shape:
        return np.inf
    return float(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))
