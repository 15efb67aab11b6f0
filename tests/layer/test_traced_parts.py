"""Under default `to_static`, a model may call any of our layers on its own, on every Paddle."""

import paddle
import pytest
from paddle import nn
from support import assert_close, to_float64
from support.routers import may_fall_back

from paddle_moe import (
    ExpertList,
    Experts,
    MoE,
    Router,
    SharedExpertOptions,
    add_lora,
    fmoe,
    incubate,
    quantize,
)

WIDTH = 64


def on_tokens(part, x):
    return part(x)


def on_batch(part, x):
    return part(x.unsqueeze(0))


def on_choices(part, x):
    scores, ids = paddle.topk(x[:, :4], 2)
    return part(x, ids, scores)


def on_counts(part, x):
    return part(x, [2, 3])


def in_turn(part, x):
    routing = part.router(x)
    return part.experts(x, routing.ids, routing.scores)


def for_scores(part, x):
    return next(result for result in part(x) if result.dtype == x.dtype)


def with_loss(gate, x):
    scores = for_scores(gate, x)
    return scores + gate.get_loss() if gate.has_loss else scores


def changed(change, *args):
    experts = Experts(WIDTH, WIDTH, 4)
    change(experts, *args)
    return experts


def linear(*_):
    return nn.Linear(WIDTH, WIDTH)


PARTS = {
    "MoE": (lambda: MoE(WIDTH, 8, 4, 2, shared=SharedExpertOptions(8, gate=True)), on_tokens),
    "its parts": (lambda: MoE(WIDTH, 8, 4, 2), in_turn),
    "Router": (lambda: Router(WIDTH, 4, 2), for_scores),
    "Experts": (lambda: Experts(WIDTH, 8, 4), on_choices),
    "quantised": (lambda: changed(quantize, "int8"), on_choices),
    "LoRA": (lambda: changed(add_lora), on_choices),
    "ExpertList": (lambda: ExpertList(linear, 4), on_choices),
    "FMoETransformerMLP": (lambda: fmoe.FMoETransformerMLP(4, WIDTH, 8), on_tokens),
    "FMoELinear": (lambda: fmoe.FMoELinear(2, WIDTH, 8), on_counts),
    "MoELayer": (
        lambda: incubate.MoELayer(WIDTH, nn.LayerList(map(linear, range(4))), {"type": "naive"}),
        on_batch,
    ),
    **{
        f"{package.__name__}.{name}": (lambda gate=gate: gate(WIDTH, 4, 1), with_loss)
        for package in (fmoe.gates, incubate.gate)
        for name, gate in vars(package).items()
        if name.endswith("Gate") and gate.__module__ == package.__name__
    },
}


class Model(nn.Layer):
    def __init__(self, build, call):
        super().__init__()
        self.mix, self.part, self.call = linear(), build(), call

    def forward(self, x):
        x = self.mix(x)
        return self.call(self.part, x).sum(-1) * x.sum(-1)


def results(model, function):
    paddle.seed(1)
    model.clear_gradients()
    y = function(paddle.arange(5.0 * WIDTH).sin().reshape([5, WIDTH]))
    y.square().sum().backward()
    return [to_float64(t) for t in (y, *(p.grad for p in model.parameters() if p.grad is not None))]


@pytest.mark.parametrize(("build", "call"), PARTS.values(), ids=PARTS)
def test_it_gives_dygraphs_results(no_earlier_traces, build, call):
    model = Model(build, call)
    expected = results(model, model)
    traced = paddle.jit.to_static(model, full_graph=False)
    for _ in range(2):  # The second call finds the first one's trace.
        with may_fall_back():
            for actual, wanted in zip(results(model, traced), expected, strict=True):
                assert_close(actual, wanted, 1e-5)
