"""A router with random weights, and what the float64 reference expects of it."""

import contextlib

import numpy as np
import paddle
from paddle.distributed.fleet.utils import recompute

import reference
from paddle_moe import MoE, Router, RouterOptions, set_aux_loss_scale
from support import to_float64, to_tensor

WIDTH, EXPERTS, TOP_K = 12, 8, 3
LOSSES = {"balance_loss": 4.0, "z_loss": 0.25}
OPTIONS = {
    "softmax after": {"scale": 2.5, "bias": True, **LOSSES},
    "softmax before": {"renormalize": False, "balance_over": "sequence", **LOSSES},
    "sigmoid": {"scoring": "sigmoid", "renormalize": False, **LOSSES},
    "groups": {"scoring": "sigmoid", "num_groups": 2, "top_groups": 1, "balance_loss": 2.0},
    "logits": {"scoring": "logits", "scale": 2.0, "z_loss": 0.5},
}
MASK = np.arange(7) < np.array([[7], [0], [3]])


def normal(seed, shape):
    """Numbers that every float type holds exactly."""
    return np.round(np.random.default_rng(seed).normal(0, 16, shape)) / 32


def randomised(model):
    for seed, parameter in enumerate(model.parameters()):
        values = paddle.to_tensor(normal(100 + seed, parameter.shape)).astype(parameter.dtype)
        parameter.copy_(values, True)
    set_aux_loss_scale(model, 1.0)
    return model


def new_router(dtype="float64", **options):
    paddle.set_default_dtype(dtype)
    router = Router(WIDTH, EXPERTS, TOP_K, options=RouterOptions(**options))
    paddle.set_default_dtype("float32")
    return randomised(router)


def new_layer(dtype="float64", shared=None, ep_group=None, **options):
    paddle.set_default_dtype(dtype)
    paddle.seed(0)  # An expert then starts the same under every layout.
    router = RouterOptions(**options)
    moe = MoE(WIDTH, 4, EXPERTS, TOP_K, ep_group=ep_group, router=router, shared=shared)
    paddle.set_default_dtype("float32")
    randomised(moe.router)
    return moe


def any_ids(seed, shape):
    return np.random.default_rng(seed).random([*shape, EXPERTS]).argsort()[..., :TOP_K]


def logits_for(router, x):
    return x @ to_float64(router.weight) + (0 if router.bias is None else to_float64(router.bias))


def expected_of(router, x, score_grads, mask=None, logit_grads=0, **overrides):
    """For the objective <scores, score_grads> + <logits, logit_grads> + aux_loss."""
    logits, real = logits_for(router, x), True if mask is None else mask[..., None]
    ids, outputs = reference.routing(logits, router.top_k, router.options, mask=mask, **overrides)
    scores, losses = outputs(logits)
    grads = (reference.logit_gradients(outputs, logits, score_grads, 1.0) + logit_grads) * real
    return {
        "ids": ids,
        "scores": scores,
        "aux_loss": losses.sum(),
        "logits": logits * real,
        "x": grads @ to_float64(router.weight).T,
        "weight": np.einsum("sti,ste->ie", x, grads),
        "bias": grads.sum((0, 1)),
    }


def inner(tensor, values):
    return (tensor * to_tensor(values).astype(tensor.dtype)).sum()


def may_fall_back():
    """Return a context in which `to_static` behaves as it does outside the tests."""
    if paddle.__version__.startswith(("2.", "3.0.")):
        return contextlib.nullcontext()
    from paddle.jit.sot.utils import strict_mode_guard

    return strict_mode_guard(False)


def recomputed(how, function, *args):
    """`how` is "reentrant", "hooks", or "" for a plain call."""
    if not how:
        return function(*args)
    return recompute(function, *args, use_reentrant=how == "reentrant", preserve_rng_state=False)
