"""Default `to_static` makes one graph of a model with our layers, and falls back nowhere."""

import copy
import dataclasses

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from support import assert_close, to_float64
from support.contracts import VERSION
from support.ranks import on_ranks

from paddle_moe import MoE, RouterOptions, RoutingMonitor, SharedExpertOptions

pytestmark = [
    pytest.mark.skipif(VERSION < (3, 1), reason="its tracer calls our operators eagerly"),
    pytest.mark.usefixtures("no_earlier_traces"),
]
DEEPSEEK = RouterOptions(
    scoring="sigmoid", num_groups=2, top_groups=1, selection_bias=True, bias_update_rate=0.1
)
LAYERS = {
    "plain": {},
    "losses": {"router": RouterOptions(balance_loss=0.1, z_loss=0.1, bias=True), "bias": True},
    "DeepSeek": {"router": DEEPSEEK, "shared": SharedExpertOptions(8)},
    "capacity": {"router": RouterOptions(capacity_factor=1.0)},
    "gated shared expert": {"shared": SharedExpertOptions(8, gate=True)},
    "float32 router": {"router": RouterOptions(keep_float32=True)},
}


class Model(nn.Layer):
    def __init__(self, call, **arguments):
        super().__init__()
        self.call, self.mix = call, nn.Linear(16, 16)
        self.blocks = nn.LayerList([MoE(16, 8 * k, 8, k, **arguments) for k in (2, 3)])

    def forward(self, x, mask):
        for moe in self.blocks:
            x = paddle.tanh(self.mix(x))
            if self.call == "return_aux":
                y, loss = moe(x, return_aux=True)
                x = x + y + loss
            elif self.call == "parts":
                routing = moe.router(x)
                x = x + moe.experts(x, routing.ids, routing.scores)
            else:
                x = x + moe(x, mask=mask if self.call == "mask" else None)
        return x


def results(model, function):
    x, mask = paddle.arange(240.0).sin().reshape([3, 5, 16]), paddle.arange(15).reshape([3, 5]) % 4
    model.clear_gradients()
    y = function(x + dist.get_rank(), mask)
    y.square().sum().backward()
    return [to_float64(t) for t in (y, *(p.grad for p in model.parameters() if p.grad is not None))]


def check_one_graph(model):
    from paddle.jit.sot.symbolic.compile_cache import CompileSIRCache
    from paddle.jit.sot.utils import strict_mode_guard

    eager = copy.deepcopy(model)
    before = len(CompileSIRCache().cache)
    with strict_mode_guard(True):  # As STRICT_MODE=1 does.
        traced = results(model, paddle.jit.to_static(model.forward))
    assert len(CompileSIRCache().cache) == before + 1
    for actual, expected in zip(traced, results(eager, eager), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("call", ["plain", "mask", "return_aux", "parts"])
@pytest.mark.parametrize("arguments", LAYERS.values(), ids=LAYERS)
def test_one_graph(device, arguments, call):
    check_one_graph(Model(call, **arguments))


def test_one_graph_with_a_monitor(device):
    model = Model("mask", **LAYERS["capacity"])
    monitor = RoutingMonitor(model)
    check_one_graph(model)
    assert monitor.read()["blocks.0.router"].tokens == 11


@pytest.mark.filterwarnings("error:this router is part of")
def test_changed_options_are_traced_anew(device):
    model = Model("plain")
    check_one_graph(model)
    router = model.blocks[1].router
    router.options = dataclasses.replace(router.options, scale=3.0)
    check_one_graph(model)


def spread():
    group = dist.init_parallel_env()
    for name in ("plain", "DeepSeek", "capacity"):
        check_one_graph(Model("mask", ep_group=group, **LAYERS[name]))


def test_one_graph_with_spread_experts(device):
    on_ranks(2, spread, device=device)
