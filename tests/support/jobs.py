"""Small random training jobs: on two ranks with our layers, and alone in Paddle's operators."""

import random
import zlib
from typing import NamedTuple

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from paddle_moe import MoE, RouterOptions, SharedExpertOptions, parallel
from support import assert_close, to_float64, to_tensor
from support.brute_force import mix, on_cpu, top_k

RANKS, WIDTH, HIDDEN, DECAY, BALANCE = 2, 6, 5, 0.5, 0.5
HAS_EMPTY_TENSORS = not paddle.__version__.startswith(("2.", "3.0."))


class Block(NamedTuple):
    experts: int
    top_k: int
    own_router: bool
    own_experts: bool
    tied: bool  # Own experts begin with the model's first weight.
    shared: bool
    spread: bool


class Batch(NamedTuple):
    tokens: int
    wants_gradient: bool
    padded: bool
    detours: int  # Operators that only this rank puts after each call.


class Job(NamedTuple):
    seed: int
    blocks: list[Block]
    calls: list[tuple[int, str]]  # A block, and how it is recomputed.
    batches: list[Batch]
    frozen_share: float
    micro_batches: int

    def is_frozen(self, name):
        recomputes = any(how for _, how in self.calls)  # That needs an input with a gradient.
        always_trains = name == "last" or (name == "first" and recomputes)
        return (
            not always_trains and random.Random(f"{self.seed} {name}").random() < self.frozen_share
        )

    def values(self, name, shape):
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        return rng.normal(0, 0.5, shape).astype("float32")


def random_job(seed):
    draw = random.Random(seed)

    def chance(probability):
        return draw.random() < probability

    def block():
        experts = draw.randint(2, 5)
        return Block(experts, draw.randint(2, experts), *map(chance, (0.4, 0.5, 0.3, 0.3, 0.85)))

    def batch(may_be_empty):
        tokens = 0 if may_be_empty and chance(0.25) else draw.choice([1, 2, 7, 19])
        return Batch(tokens, chance(0.5), chance(0.3), draw.choice([0, 0, 1, 4]))

    blocks = [block() for _ in range(draw.randint(1, 3))]
    ways = draw.choice([[""], [""], ["", "reentrant"], ["", "hooks"]])
    calls = [(draw.randrange(len(blocks)), draw.choice(ways)) for _ in range(draw.randint(1, 4))]
    batches = draw.sample([batch(False), batch(HAS_EMPTY_TENSORS)], RANKS)
    return Job(seed, blocks, calls, batches, draw.choice([0, 0.3, 0.8]), draw.choice([1, 1, 2]))


class Chain(nn.Layer):
    """A tanh after each weight."""

    def __init__(self, depth, first=None):
        super().__init__()
        self.first = first
        self.own = nn.ParameterList([self.create_parameter([WIDTH, WIDTH]) for _ in range(depth)])

    def forward(self, rows):
        return through(rows, [self.first] * (self.first is not None) + list(self.own))


def through(rows, weights):
    for weight in weights:
        rows = paddle.tanh(rows @ weight)
    return rows


def times(x, weight):
    """Paddle's `matmul` fails going backward if `x` is empty and an operand is frozen."""
    return (x.unsqueeze(-1) * weight).sum(-2)


class TopK(nn.Layer):
    def __init__(self, block):
        super().__init__()
        self.top_k, self.weight = block.top_k, self.create_parameter([WIDTH, block.experts])

    def forward(self, x, mask=None):
        logits, ids = paddle.topk(times(x, self.weight), self.top_k)
        return ids, functional.softmax(logits)


class Model(nn.Layer):
    def __init__(self, job, group):
        super().__init__()
        self.first, self.last = (self.create_parameter([WIDTH, WIDTH]) for _ in range(2))
        self.blocks = nn.LayerList([self.new_block(block, group) for block in job.blocks])

    def new_block(self, block, group):
        def expert(number):
            return Chain(1 + number % 3, self.first if block.tied else None)

        return MoE(
            *(WIDTH, HIDDEN, block.experts, block.top_k, "silu"),
            ep_group=group if block.spread else None,
            router=TopK(block) if block.own_router else RouterOptions(balance_loss=BALANCE),
            experts=expert if block.own_experts else None,
            shared=SharedExpertOptions(HIDDEN) if block.shared else None,
        )

    def parts(self):
        """Each parameter, its name, its whole shape and the index of this rank's part."""
        for name, parameter in self.named_parameters():
            shape, index = list(parameter.shape), slice(None)
            if ".experts." in name and len(shape) == 3:
                experts = self.blocks[int(name.split(".")[1])].experts
                shape[0], index = experts.num_experts, list(experts.local_experts)
            yield parameter, name, shape, index


def loss_of(job, rank, micro_batch, dtype, first, last, call):
    """Return a rank's input and its loss."""
    batch = job.batches[rank]
    x = job.values(f"x {rank} {micro_batch}", [batch.tokens, WIDTH])
    x = to_tensor(x, dtype, batch.wants_gradient)
    mask = to_tensor(np.arange(batch.tokens) % 3 != 1) if batch.padded else None
    hidden = times(x, first)
    for block, how in job.calls:
        hidden = hidden + call(block, how, hidden, mask)
        for _ in range(batch.detours):
            hidden = paddle.sin(hidden)
    return x, paddle.sin(times(hidden, last)).sum() / job.micro_batches


def train_spread(job, group, dtype):
    """Return the model after one step, and this rank's inputs."""
    paddle.set_default_dtype(dtype)
    model = Model(job, group)
    for parameter, name, shape, index in model.parts():
        parameter.set_value(job.values(name, shape)[index].astype(dtype))
        parameter.stop_gradient = job.is_frozen(name)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), DECAY)
    optimizer = parallel.prepare(model, optimizer, accumulate_steps=job.micro_batches)

    def call(block, how, hidden, mask):
        def run(hidden):
            return model.blocks[block](hidden, mask=mask)

        if not how:
            return run(hidden)
        return recompute(run, hidden, use_reentrant=how == "reentrant", preserve_rng_state=False)

    inputs = []
    for micro_batch in range(job.micro_batches):
        x, loss = loss_of(job, group.rank, micro_batch, dtype, model.first, model.last, call)
        loss.backward()
        inputs.append(x)
    optimizer.step()
    return model, inputs


class Plain:
    """The job in float64, with every expert run on every token."""

    def __init__(self, job):
        self.job, self.weights, self.inputs = job, {}, [[] for _ in range(RANKS)]
        first, last = (self.weight(name, [WIDTH, WIDTH]) for name in ("first", "last"))
        for rank in (rank for rank in range(RANKS) if job.batches[rank].tokens):
            for micro_batch in range(job.micro_batches):
                self.balance = 0
                x, loss = loss_of(job, rank, micro_batch, "float64", first, last, self.call)
                (loss + BALANCE * self.balance / job.micro_batches).backward()
                self.inputs[rank].append(x)

    def weight(self, name, shape):
        if name not in self.weights:
            trains = not self.job.is_frozen(name)
            self.weights[name] = to_tensor(self.job.values(name, shape), "float64", trains)
        return self.weights[name]

    def fused(self, path, count):
        up = self.weight(f"{path}.up_weight", [count, WIDTH, HIDDEN])
        down = self.weight(f"{path}.down_weight", [count, HIDDEN, WIDTH])
        return [lambda x, e=e: functional.silu(x @ up[e]) @ down[e] for e in range(count)]

    def chain(self, path, number, tied):
        own = [
            self.weight(f"{path}.{number}.own.{i}", [WIDTH, WIDTH]) for i in range(1 + number % 3)
        ]
        return lambda x: through(x, [self.weights["first"]] * tied + own)

    def call(self, index, _, x, mask):
        block, path = self.job.blocks[index], f"blocks.{index}"
        real = np.ones(len(x), bool) if mask is None else mask.numpy()
        counts = to_tensor(real[:, None], "float64")
        logits = x @ self.weight(f"{path}.router.weight", [WIDTH, block.experts])
        ids, chosen = top_k(logits, block.top_k)
        if not block.own_router:
            load = np.bincount(ids[real].flat, minlength=block.experts) / ids[real].size
            belief = (functional.softmax(logits) * counts).sum(0) / int(real.sum())
            self.balance += block.experts * (to_tensor(load) * belief).sum()
        if block.own_experts:
            experts = [self.chain(f"{path}.experts", e, block.tied) for e in range(block.experts)]
        else:
            experts = self.fused(f"{path}.experts", block.experts)
        y = mix(experts, x, ids, functional.softmax(chosen))
        if block.shared:
            y = y + self.fused(f"{path}.shared.expert", 1)[0](x)
        return y * counts

    def update(self, name, shape):
        weight = self.weights.get(name)
        if weight is None or weight.stop_gradient:
            return np.zeros(shape)
        return -to_float64(weight.grad) / RANKS - DECAY * to_float64(weight)


def check_jobs(seeds):
    group = dist.init_parallel_env()
    dtype, tolerance = ("float64", 1e-6) if paddle.get_device() == "cpu" else ("float32", 1e-3)
    for job in map(random_job, seeds):
        print(job, flush=True)
        model, inputs = train_spread(job, group, dtype)
        with on_cpu():
            plain = Plain(job)
        for parameter, name, shape, index in model.parts():
            moved = to_float64(parameter) - job.values(name, shape)[index]
            assert_close(moved, plain.update(name, shape)[index], tolerance, name)
        for x, its_x in zip(inputs, plain.inputs[group.rank], strict=False):
            if not x.stop_gradient:
                assert_close(x.grad, to_float64(its_x.grad), tolerance, "x")
