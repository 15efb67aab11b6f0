"""Ranks that each hold a part of a batch route it as one process does.

All cases share one start of four ranks: two along each sequence, and two across the sequences.
"""

import contextlib
import dataclasses

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle.distributed import fleet
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks
from support.routers import (
    EXPERTS,
    LOSSES,
    OPTIONS,
    TOP_K,
    WIDTH,
    any_ids,
    new_layer,
    normal,
    randomised,
    recomputed,
)
from support.training import Plan, start_fleet

from paddle_moe import (
    MoE,
    RoutingMonitor,
    parallel,
    record_routing,
    replay_routing,
    update_selection_bias,
)
from paddle_moe.ops.library import native

SHAPE = (4, 7)  # Sequences, and their length.
X, Y_GRAD = normal(0, [2, *SHAPE, WIDTH])
MASK = np.arange(7) < np.array([[7], [2], [0], [5]])
BIASED = {"scoring": "sigmoid", "selection_bias": True, "bias_update_rate": 0.125}
CASES = []


def case(function):
    CASES.append(function)
    return function


class Job:
    """This rank's part of the batch. The first context rank has `cut` tokens of each sequence."""

    def __init__(self, device, cut=4):
        self.device, self.hybrid = device, fleet.get_hybrid_communicate_group()
        self.dtype, self.tolerance = ("float64", 1e-12) if device == "cpu" else ("float32", 1e-5)
        self.tensor_rank = self.hybrid.get_model_parallel_rank()
        self.along = (slice(cut), slice(cut, None))[self.hybrid.get_sep_parallel_rank()]

    def own(self, values):
        return np.ascontiguousarray(np.split(values, 2)[self.tensor_rank][:, self.along])

    def layers(self, make=None, **options):
        """Return one that is alone, with what its plan needs, and this rank's."""
        make = make or (lambda group: new_layer(self.dtype, ep_group=group, **options))
        alone, moe = make(None), make(dist.get_group(0))
        alone.router.sum_over_batches = lambda values: values
        if options.get("balance_over") == "global":
            alone.router.global_load.sum_over(())
        optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.0, moe.parameters()))
        parallel.prepare(fleet.distributed_model(moe), optimizer, sequence_parallel=True)
        return alone, moe

    def step(self, moe, part, mask, returns_aux, how=""):
        def call(x):
            return moe(x, returns_aux, None if mask is None else to_tensor(part(mask)))

        x = to_tensor(part(X), self.dtype, trainable=True)
        results = recomputed(how, call, x)
        y, *loss = results if returns_aux else [results]
        sum(loss, (y * to_tensor(part(Y_GRAD), self.dtype)).sum()).backward()
        return y, x.grad, loss

    def compare(self, alone, moe, mask=None, returns_aux=True, how="", within=(None, None)):
        with within[0] or contextlib.nullcontext():
            y, x_grad, loss = self.step(alone, lambda values: values, mask, returns_aux)
        with within[1] or contextlib.nullcontext():
            own_y, own_x_grad, own_loss = self.step(moe, self.own, mask, returns_aux, how)
        assert_close(own_y, self.own(to_float64(y)), self.tolerance, "y")
        if self.own(X).size:
            assert_close(own_x_grad, self.own(to_float64(x_grad)), self.tolerance, "x's gradient")
        for own, whole in zip(own_loss, loss, strict=True):
            assert_close(own, to_float64(whole), self.tolerance, "the loss")
        for own, whole in zip(moe.router.parameters(), alone.router.parameters(), strict=True):
            grad = paddle.zeros_like(own) if own.grad is None else own.grad.clone()
            dist.all_reduce(grad, group=self.hybrid.get_sep_parallel_group())
            assert_close(grad, to_float64(whole.grad), self.tolerance, "the router's gradient")


@case
def every_scoring_with_its_losses(job):
    for options in OPTIONS.values():
        layers = job.layers(**options)
        job.compare(*layers)
        job.compare(*layers, MASK, returns_aux=False)


@case
def under_recompute(job):
    layers = job.layers(**OPTIONS["softmax before"])
    for how in ("reentrant", "hooks"):
        job.compare(*layers, MASK, returns_aux=False, how=how)


@case
def a_rank_without_tokens(job):
    if not paddle.__version__.startswith("2."):  # Its operators fail on those.
        for balance_over in ("batch", "sequence"):
            Job(job.device, cut=0).compare(*job.layers(balance_over=balance_over, **LOSSES))


@case
def no_token_is_sent_for_the_router(job):
    def bytes_sent(**options):
        moe = job.layers(lambda _: new_layer(job.dtype, **LOSSES, **options))[1]
        before = native.bytes_sent()
        job.step(moe, job.own, MASK, True)
        return native.bytes_sent() - before

    assert bytes_sent() == 0 < bytes_sent(return_logits=True)


@case
def a_hook_on_one_rank_sees_the_whole_loss(job):
    alone, moe = job.layers(**LOSSES)
    seen = []
    if dist.get_rank() == 0:
        moe.router.register_forward_post_hook(lambda _, __, routing: seen.append(routing.aux_loss))
    job.compare(alone, moe, returns_aux=False)
    for loss in seen:
        assert_close(loss, to_float64(alone(to_tensor(X, job.dtype), True)[1]), job.tolerance)


@case
def the_monitor_and_the_selection_bias_count_each_token_once(job):
    layers = job.layers(**BIASED)
    monitors = [RoutingMonitor(layer) for layer in layers]
    for gathers in (False, True):
        for layer in layers:
            layer.router.options = dataclasses.replace(layer.router.options, return_logits=gathers)
        job.compare(*layers, MASK)
        expected, stats = (monitor.read()["router"] for monitor in monitors)
        assert (stats.tokens, stats.expert_load) == (expected.tokens, expected.expert_load)
        assert stats.entropy == pytest.approx(expected.entropy, job.tolerance)
        for layer in layers:
            update_selection_bias(layer)
        assert_array_equal(*(to_float64(layer.router.selection_bias) for layer in layers))
        assert to_float64(layers[0].router.selection_bias).any()


@case
def the_global_balance_loss(job):
    layers = job.layers(balance_over="global", **LOSSES)
    job.compare(*layers)
    job.compare(*layers, MASK, returns_aux=False)


@case
def recording_and_replaying(job):
    alone, moe = job.layers(**OPTIONS["softmax before"])
    with record_routing(alone) as expected, record_routing(moe) as choices:
        job.compare(alone, moe, MASK)
    assert_array_equal(choices["router"][0].numpy(), expected["router"][0].numpy()[:, job.along])
    ids = any_ids(0, SHAPE)
    whole, own = {"router": [ids]}, {"router": [ids[:, job.along]]}
    job.compare(alone, moe, MASK, within=(replay_routing(alone, whole), replay_routing(moe, own)))


@case
def traced(job):
    if job.device == "cpu" and not paddle.__version__.startswith("2."):
        alone, moe = job.layers(**OPTIONS["softmax before"])
        job.compare(alone, paddle.jit.to_static(moe, full_graph=True, backend=None))


class OwnRouter(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(WIDTH, EXPERTS)

    def forward(self, x):
        logits = self.linear(x)
        scores, ids = logits.topk(TOP_K)
        return ids, scores, logits.square().mean()


@case
def your_own_routers_loss_is_averaged_along_the_sequences(job):
    def make(group):
        paddle.set_default_dtype(job.dtype)
        paddle.seed(0)
        moe = MoE(WIDTH, 4, EXPERTS, TOP_K, ep_group=group, router=randomised(OwnRouter()))
        paddle.set_default_dtype("float32")
        return moe

    layers, x = job.layers(make), X[:, :6]
    expected = layers[0](to_tensor(x, job.dtype), True)[1]
    loss = layers[1](to_tensor(Job(job.device, cut=3).own(x), job.dtype), True)[1]
    assert_close(loss, to_float64(expected), job.tolerance)
    (loss + expected).backward()
    grad = layers[1].router.linear.weight.grad
    dist.all_reduce(grad, group=job.hybrid.get_sep_parallel_group())
    assert_close(grad, to_float64(layers[0].router.linear.weight.grad), job.tolerance)


def run_cases(device):
    start_fleet(Plan(mp=2, sep=2))
    for function in CASES:
        print(function.__name__, flush=True)
        function(Job(device))


def test_every_case(device):
    on_ranks(4, run_cases, device, device=device, shim=True)
