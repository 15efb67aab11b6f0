"""A layer that is spread over ranks, paired with the whole one's float64 reference."""

import paddle.distributed as dist

from . import Case, assert_close, to_tensor

SIZES = (32, 48, 8, 3)


def spread_case(backend, tokens, group, sizes=SIZES, **kwargs):
    """This rank's part of a case, the whole case, and this rank's rows and experts in it."""
    whole = Case(backend, sum(tokens), sizes, **kwargs)
    own = Case(backend, 1, sizes, ep_group=group, **kwargs)
    first = sum(tokens[: group.rank])
    rows, experts = slice(first, first + tokens[group.rank]), own.moe.experts.local_experts
    for name, values in whole.weights().items():
        part = values if name == "router" else values[experts]
        own.parameters[name].copy_(to_tensor(part, backend.dtype), True)
    own.x = to_tensor(whole.rows(whole.x)[rows], backend.dtype, trainable=True)
    own.y_grad = to_tensor(whole.rows(whole.y_grad)[rows], backend.dtype)
    return own, whole, rows, experts


def check_step(own, whole, rows, experts, layer=None):
    expected, results = whole.expected(), own.step(layer)
    dist.all_reduce(router_grad := results.pop("router").astype("float32"))
    assert_close(router_grad, expected["router"], max(own.backend.tolerance, 1e-6), "router")
    if rows.start == rows.stop:
        del results["x"]  # Paddle keeps no gradient without elements.
    for name, actual in results.items():
        wanted = expected[name][rows if name in ("x", "y") else experts]
        assert_close(actual, wanted, own.backend.tolerance, name)
