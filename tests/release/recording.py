"""What a release promises, as data. The tests compare today's package with each recording.

To record a release, put its checkout first on the path, and run this under each Paddle:

    PYTHONPATH=RELEASE:.:tests python tests/release/recording.py tests/release/COMMIT

Never record an old release anew from later code: users hold programs and files like these.
"""

import argparse
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.static import InputSpec
from paddle.utils.cpp_extension.extension_utils import parse_op_info
from support.ranks import on_ranks

from paddle_moe import MoE, RouterOptions, SharedExpertOptions, fmoe, incubate, ops, parallel

PADDLE = "paddle-" + ".".join(paddle.__version__.split(".")[:2])
PUBLIC_MODULES = (
    *("", ".ops", ".parallel"),
    *(".fmoe", ".fmoe.gates", ".fmoe.layers"),
    *(".incubate", ".incubate.gate", ".incubate.utils"),
)
# Those that can stand in an exported program.
OPERATORS = (
    *("router", "biased_router", "experts", "biased_experts", "uniform"),
    *("number_count", "assign_pos", "limit_by_capacity", "prune_gate_by_capacity"),
    *("random_routing", "global_scatter", "global_gather", "dispatch", "collect"),
    *("take_share", "join_shares", "sum_over_ranks"),
)
GROUPED = RouterOptions(
    scoring="sigmoid", scale=2.5, num_groups=2, top_groups=1, selection_bias=True, z_loss=0.01
)


def parameters_of(function):
    """Each as `name`, `name=default` and so on, with its kind."""
    return [
        [p.kind.name, p.name, None if p.default is p.empty else _stable_repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _stable_repr(value):
    return value.__name__.lstrip("_") if callable(value) else repr(value)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("paddle_moe")


def describe(value):
    if inspect.ismodule(value):
        return {}
    description = {"defined in": f"{value.__module__}:{value.__name__}"}
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        constructor = value.__init__ if _is_ours(getattr(value, "__init__", None)) else value
        description["parameters"] = parameters_of(constructor)
    if inspect.isclass(value):
        names = {name for base in value.__mro__ if _is_ours(base) for name in vars(base)}
        members = {name: getattr(value, name) for name in sorted(names) if name[0] != "_"}
        description["members"] = {
            name: parameters_of(member) if inspect.isroutine(member) else None
            for name, member in members.items()
        }
    return description


def exported_names():
    modules = [importlib.import_module(f"paddle_moe{name}") for name in PUBLIC_MODULES]
    return {
        f"{module.__name__}:{name}": describe(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


def command_flags():
    flags = {}
    for command in ("bench", "demo", "info"):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"paddle_moe.cli.{command}").add_arguments(parser)
        flags[command] = sorted(set(re.findall(r"--[\w-]+", parser.format_help())))
    return flags


def operator_arguments():
    return {name: list(map(list, parse_op_info(f"paddle_moe_{name}"))) for name in OPERATORS}


def layers():
    def linear(_):
        return nn.Linear(8, 8)

    full = RouterOptions(bias=True, selection_bias=True, bias_update_rate=0.01, balance_loss=0.1)
    return {
        "plain": MoE(8, 6, 4, 2),
        "full": MoE(8, 6, 4, 2, "gelu", True, router=full, shared=SharedExpertOptions(5, True)),
        "own parts": MoE(8, 6, 2, 2, router=nn.Linear(8, 2), experts=linear),
        "FMoE": fmoe.FMoE(2, 8, gate=fmoe.gates.NoisyGate, expert=linear),
        "FMoELinear": fmoe.FMoELinear(2, 8, 6),
        "FMoETransformerMLP": fmoe.FMoETransformerMLP(4, 8, 6, gate=fmoe.gates.GShardGate),
        "MoELayer": incubate.MoELayer(8, nn.LayerList(map(linear, range(2)))),
    }


def state_dicts():
    return {
        name: [[key, list(tensor.shape)] for key, tensor in layer.state_dict().items()]
        for name, layer in layers().items()
    }


def attributes():
    """The public attributes of each of those layers' parts, beyond a plain Layer's."""
    plain = set(dir(nn.Layer()))
    return {
        f"{name}/{path}": sorted(a for a in set(dir(part)) - plain if a[0] != "_")
        for name, layer in layers().items()
        for path, part in layer.named_sublayers(include_self=True)
        if _is_ours(type(part))
    }


class Exported(nn.Layer):
    """Uses every operator that runs in one process."""

    def __init__(self):
        super().__init__()
        limited = RouterOptions(bias=True, balance_loss=0.5, capacity_factor=1.0)
        self.first = MoE(8, 6, 4, 2, router=GROUPED, shared=SharedExpertOptions(5, gate=True))
        self.second = MoE(8, 6, 4, 2, "gelu", True, router=limited, gemm="portable")
        self.first.experts.up_weight.stop_gradient = True

    def forward(self, x, mask):
        y, aux_loss = self.second(x + self.first(x, mask=mask), return_aux=True)
        ids, scores, _ = self.first.router(x)
        kept = ops.random_routing(ids, scores, x[:, 0].abs() * 4)
        return y + aux_loss, ops.assign_pos(kept, paddle.cumsum(ops.number_count(kept, 4)))


class ExportedSpread(nn.Layer):
    def __init__(self, group):
        super().__init__()
        self.moe = MoE(8, 6, 4, 2, ep_group=group, router=RouterOptions(capacity_factor=1.0))

    def forward(self, x, mask):
        y, counts = self.moe(x, mask=mask), paddle.full([2], 6, "int64")
        there = ops.global_scatter(y, counts, counts)
        return ops.global_gather(there * 2, counts, counts) + there, ops.number_count(counts, 7)


def inputs(rank=0):
    x = np.random.default_rng(rank).standard_normal((12, 8)).astype("float32")
    return x, np.arange(12) % 5 != 4


def results(model, rank=0, trains=True):
    x, mask = inputs(rank)
    x = paddle.to_tensor(x, stop_gradient=False)
    y, integers = model(x, paddle.to_tensor(mask))
    found = {"y": y.tolist(), "integers": integers.tolist()}
    if trains:
        y.square().sum().backward()
        found["x gradient"] = x.grad.tolist()
    return found


def export(folder, spread=False):
    group, rank = dist.init_parallel_env() if spread else None, dist.get_rank()
    paddle.seed(0)
    model = ExportedSpread(group) if spread else Exported()
    model.eval()
    path = folder / (f"spread-{rank}" if spread else "alone")
    path.with_suffix(".results").write_text(json.dumps(results(model, rank)))
    paddle.jit.save(model, str(path), [InputSpec([None, 8]), InputSpec([None], "bool")])
    if path.with_suffix(".pdmodel").exists():
        _drop_tracebacks(path.with_suffix(".pdmodel"))


def _drop_tracebacks(path):
    """Paddle 2.6 stores one with each operator, full of the recording machine's paths."""
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for attribute in (a for block in program.blocks for op in block.ops for a in op.attrs):
        if attribute.name == "op_callstack":
            del attribute.strings[:]
    path.write_bytes(program.SerializeToString())


def loss_curve(spread=False):
    """Of a seeded run that starts from the layers' own weights, and uses most options."""
    group, rank = dist.init_parallel_env() if spread else None, dist.get_rank()
    paddle.seed(0)
    moving = RouterOptions(selection_bias=True, bias_update_rate=0.01, balance_loss=0.1, jitter=0.1)
    model = nn.Sequential(
        MoE(16, 24, 8, 2, ep_group=group, router=moving, shared=SharedExpertOptions(8, True)),
        MoE(16, 24, 4, 2, "gelu", True, group, router=GROUPED),
        MoE(16, 24, 4, 2, ep_group=group, experts=lambda _: nn.Linear(16, 16)),
        MoE(16, 24, 4, 2, ep_group=group, router=RouterOptions(capacity_factor=1.0)),
    )
    clip = nn.ClipGradByGlobalNorm(0.1)
    optimizer = paddle.optimizer.AdamW(0.02, parameters=model.parameters(), grad_clip=clip)
    optimizer, losses = parallel.prepare(model, optimizer), []
    for step in range(20):
        values = np.random.default_rng([step, rank]).standard_normal((4, 16, 16), "float32")
        x = paddle.to_tensor(values)
        loss = (model(3 * x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    return losses


def loss_curves():
    alone, *_ = on_ranks(1, loss_curve, phased=False)
    return {"alone": alone, "two ranks": on_ranks(2, loss_curve, True, phased=False)[0]}


def machine():
    """What the last bits of a product depend on."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    return [paddle.__version__, *(fields[name] for name in ("vendor_id", "cpu family", "model"))]


def record(folder):
    (folder / PADDLE).mkdir(parents=True)
    export(folder / PADDLE)
    on_ranks(2, export, folder / PADDLE, True, phased=False)
    curves = [{"machine": machine(), "losses": loss_curves()}]  # Add other processors' by hand.
    (folder / PADDLE / "curves.json").write_text(json.dumps(curves))
    for part in (exported_names, command_flags, operator_arguments, state_dicts, attributes):
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part().items()]
        (folder / f"{part.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    importlib.import_module("recording").record(Path(sys.argv[1]))
