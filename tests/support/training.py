"""One model, trained under any layout or in one process, for comparing the two."""

import dataclasses
import functools
import zlib

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils, recompute
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from paddle_moe import (
    MoE,
    RouterOptions,
    SharedExpertOptions,
    add_lora,
    parallel,
    update_selection_bias,
)
from paddle_moe._paddle.fleet import hybrid_configs, hybrid_group
from support import assert_close, to_float64
from support.ranks import on_ranks

WIDTH, EXPERTS, MICRO_BATCH, MAX_NORM = 16, 8, 3, 0.5
SWITCHES = (
    *("split_param", "tensor_fusion", "comm_overlap", "release_gradients", "free_grads_in_comm"),
    *("dp_comm_overlap", "sharding_comm_overlap", "delay_scale_loss", "overlap_p2p_comm"),
)


@dataclasses.dataclass(frozen=True)
class Plan:
    dp: int = 1
    sharding: int = 1
    mp: int = 1
    pp: int = 1
    sep: int = 1
    cp: int = 1  # Lies within `sharding`.
    ep: int | None = None  # The size of the expert group.
    own_groups: tuple = ()  # Their ranks, in place of `expert_group`'s.
    ep_degree: int = 1  # Paddle 3's own topology.
    wrapper: str = "fleet"  # Or "DataParallel", or "none".
    switches: str = ""  # Those of fleet's `sharding_configs` and `pp_configs` to turn on.
    level: str = ""  # Of `group_sharded_parallel`, in place of the wrapper.
    level_options: tuple = (("segment_size", 64),)
    frozen: str = ""  # Parameters with this in their names.
    chunks: int = 1  # Of an interleaved pipeline.
    micro_batches: int = 1
    recompute: str = ""  # "reentrant" or "hooks"
    sequence_parallel: bool = False
    length: int = 5
    sequence_length: int = 0  # In its place, for two sequences that context ranks can cut.
    blocks: int = 2
    moe_blocks: int | None = None  # The first so many have an MoE layer; by default all.
    router: tuple = ()  # Pairs of further options.
    shared: bool = False
    own_experts: bool = False
    lora: bool = False
    spares: int = 0
    rebalances: bool = False  # After every step.
    optimizer: str = "Momentum"
    param_groups: bool = False
    main_grad: bool = False
    script_clips: bool = False  # In place of the optimizer.
    autocast: str = ""  # The type of the MoE layers' products.
    scaler: bool = False
    overflow_at: int | None = None
    expert_error: float = 1.0  # A factor that spoils the experts' gradients.
    steps: range = range(5)
    load: str | None = None
    save: str | None = None
    device: str = "cpu"

    @property
    def batches(self):
        return self.dp * self.sharding // self.cp

    def alone(self):
        """The same training, in one process."""
        same = {"mp": 1, "pp": 1, "recompute": "", "sequence_parallel": False, "wrapper": "alone"}
        return dataclasses.replace(self, **same, sep=1, cp=1, sharding=self.sharding // self.cp)


class Block(nn.Layer):
    def __init__(self, plan, index, ep_group):
        super().__init__()
        self.plan, self.aux_loss = plan, 0
        if plan.mp == 1:
            self.column, self.row = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH, bias_attr=False)
        else:
            column, row = meta_parallel.ColumnParallelLinear, meta_parallel.RowParallelLinear
            if plan.sequence_parallel:
                column = sequence.ColumnSequenceParallelLinear
                row = sequence.RowSequenceParallelLinear
            self.column = column(WIDTH, 24, has_bias=True, gather_output=False)
            self.row = row(24, WIDTH, has_bias=False, input_is_parallel=True)
        self.moe = None
        if plan.moe_blocks is None or index < plan.moe_blocks:
            self.moe = MoE(
                *(WIDTH, 8, EXPERTS, 2, "swiglu", True, ep_group),
                router=RouterOptions(balance_loss=0.1, **dict(plan.router)),
                experts=own_expert if plan.own_experts else None,
                shared=SharedExpertOptions(8, gate=True) if plan.shared else None,
            )
            if plan.lora:
                add_lora(self.moe, 4)

    def forward(self, x):
        if not self.plan.recompute:
            return self.body(x)
        # Paddle 2.6 can rewind only the generators of GPUs.
        keeps_noise = self.plan.device == "gpu"
        reentrant = self.plan.recompute == "reentrant"
        return recompute(self.body, x, use_reentrant=reentrant, preserve_rng_state=keeps_noise)

    def body(self, x):
        hidden = sequence.ScatterOp.apply(x) if self.plan.sequence_parallel else x
        hidden = hidden + self.row(paddle.tanh(self.column(hidden)))
        if self.moe is not None and self.plan.wrapper == "alone":
            y, self.aux_loss = self.moe(hidden, return_aux=True)
            hidden = hidden + y
        elif self.moe is not None:
            with paddle.amp.auto_cast(
                bool(self.plan.autocast), dtype=self.plan.autocast or "float16"
            ):
                y = self.moe(hidden)
            hidden = hidden + y.astype("float32")
        return sequence.GatherOp.apply(hidden) if self.plan.sequence_parallel else hidden


def own_expert(expert_id):
    width = 4 + expert_id
    return nn.Sequential(nn.Linear(WIDTH, width), nn.Tanh(), nn.Linear(width, WIDTH))


def mean_square(y, target):
    return (y - target).square().mean()


def part_of_loss(plan, y, target):
    """Fleet sums the gradients over `sep`, and averages them over `cp`."""
    return mean_square(y, target) / plan.sep


def build(plan, ep_group):
    makers = [meta_parallel.LayerDesc(nn.Linear, WIDTH, WIDTH)]
    makers += [meta_parallel.LayerDesc(Block, plan, i, ep_group) for i in range(plan.blocks)]
    makers += [meta_parallel.LayerDesc(nn.Linear, WIDTH, WIDTH)]
    if plan.pp == 1:
        return nn.Sequential(*(maker.build_layer() for maker in makers))
    topology = fleet.get_hybrid_communicate_group().topology()
    return meta_parallel.PipelineLayer(
        makers,
        topology=topology,
        seg_method="layer:Block",
        loss_fn=functools.partial(part_of_loss, plan),
        num_virtual_pipeline_stages=plan.chunks,
    )


def parts_of(model, plan):
    """Each tensor by its name in one process, with its whole shape and the index of this part."""
    for name, tensor in model.state_dict().items():
        if name.endswith(".placement"):
            continue
        layer = model
        for step in name.split(".")[:-1]:
            layer = layer if step.endswith("_lora") else layer._sub_layers[step]
        if plan.chunks > 1 and plan.pp > 1:
            first, place, name = name.split(".", 2)
            name = f"{int(first) + int(place)}.{name}"
        shape, index = list(tensor.shape), [slice(None)] * len(tensor.shape)
        if hasattr(layer, "local_experts"):
            shape[0] = layer.num_experts
            index[0] = list(layer.local_experts)
        elif getattr(tensor, "is_distributed", False):
            axis, rank = 0 if ".row." in name else -1, layer.model_parallel_group.rank
            index[axis] = slice(rank * shape[axis], (rank + 1) * shape[axis])
            shape[axis] *= plan.mp
        yield name, tensor, shape, tuple(index)


def start_of(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.2, shape)
    return (values * ("selection_bias" not in name)).astype("float32")


def context_rank(plan):
    if plan.sep > 1:
        return hybrid_group().get_sep_parallel_rank()
    return hybrid_group().get_context_parallel_group().rank if plan.cp > 1 else 0


def batch_of(plan, step, data_rank):
    shape = (2, plan.micro_batches * MICRO_BATCH, plan.length, WIDTH)
    if plan.length % 2 == 0:  # Sequence parallelism cuts the first axis.
        shape = (2, plan.micro_batches * plan.length, MICRO_BATCH, WIDTH)
    if plan.sequence_length:
        shape = (2, plan.micro_batches * 2, plan.sequence_length, WIDTH)
    both = np.random.default_rng([step, data_rank]).standard_normal(shape, "float32")
    x, target = np.ascontiguousarray(both[:, :, context_rank(plan) :: plan.sep * plan.cp])
    return paddle.to_tensor(x), paddle.to_tensor(target)


def micro_batches_of(plan, step, data_rank):
    return zip(*(t.split(plan.micro_batches) for t in batch_of(plan, step, data_rank)), strict=True)


def new_optimizer(plan, model):
    # Under `split_param`, fleet refuses an optimizer with frozen ones.
    parameters = [p for p in model.parameters() if p.trainable or not plan.switches]
    if plan.param_groups:
        by_rank = [[p for p in parameters if (p.ndim == 3) == stacked] for stacked in (0, 1)]
        parameters = [{"params": by_rank[0]}, {"params": by_rank[1], "learning_rate": 0.5}]
    rate = paddle.optimizer.lr.ExponentialDecay({"Momentum": 0.3}.get(plan.optimizer, 1e-3), 0.9)
    # With its usual epsilon, Adam blows the rounding of a gradient near zero up to a whole step.
    damping = {"epsilon": 1e-4} if plan.optimizer.startswith("Adam") else {}
    optimizer = getattr(paddle.optimizer, plan.optimizer)(
        rate,
        parameters=parameters,
        grad_clip=None if plan.script_clips else nn.ClipGradByGlobalNorm(MAX_NORM),
        **damping,
    )
    return optimizer, rate


def new_scaler():
    """It switches itself off on a CPU, and unless the last `auto_cast` was to float16."""
    tracer = paddle.base.framework._dygraph_tracer()

    class OnGpu:
        _expected_place = type("Place", (), {"is_gpu_place": lambda _: True})()

    paddle.amp.grad_scaler._dygraph_tracer = OnGpu
    try:
        scaler = paddle.amp.GradScaler(True, 256.0, incr_every_n_steps=2, decr_every_n_nan_or_inf=1)
    finally:
        paddle.amp.grad_scaler._dygraph_tracer = lambda: tracer
    paddle.amp.grad_scaler.amp_global_state = lambda: type("State", (), {"amp_dtype": "float16"})
    # It prints its scale through `float`, which NumPy 2.4 refuses for an array of one.
    paddle.amp.grad_scaler.float = lambda value: np.asarray(value).item()
    assert scaler.is_enable()
    return scaler


def start_model(plan, ep_group=None):
    model = build(plan, ep_group)
    for name, tensor, shape, index in parts_of(model, plan):
        values = paddle.to_tensor(np.ascontiguousarray(start_of(name, shape)[index]))
        with paddle.no_grad():
            tensor.copy_(values, True)
        if plan.frozen and plan.frozen in name:
            tensor.stop_gradient = True
    return parallel.add_spares(model, plan.spares) if plan.spares else model


def outcome(model, plan, losses, norms):
    parts = [
        (name, to_float64(t)[: len(index[0]) if isinstance(index[0], list) else None], index)
        for name, t, _, index in parts_of(model, plan)
    ]
    return {"losses": losses, "norms": norms, "parts": parts}


def train_alone(plan):
    """The reference: plain Paddle, with the balance loss added by hand and no loss scale."""
    paddle.set_device(plan.device)
    plan = plan.alone()
    model = start_model(plan)
    optimizer, rate = new_optimizer(plan, model)
    if ("balance_over", "global") in plan.router:  # Its sum needs to know where a step ends.
        optimizer = parallel.prepare(model, optimizer)
    if plan.load:
        parallel.load_checkpoint(plan.load, model, optimizer, skip_frozen=plan.lora)
    losses, norms = [], []
    for step in plan.steps:
        losses.append([0] * plan.batches)
        for data_rank in range(plan.batches):
            for x, target in micro_batches_of(plan, step, data_rank):
                loss = mean_square(model(x), target)
                aux_loss = sum(getattr(layer, "aux_loss", 0) for layer in model)
                ((loss + aux_loss) / (plan.batches * plan.micro_batches)).backward()
                losses[-1][data_rank] += loss.item() / plan.micro_batches
        if plan.script_clips:
            norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item()
            norms.append(np.nan if step == plan.overflow_at else norm)
        if step != plan.overflow_at:
            optimizer.step()
        optimizer.clear_grad()
        update_selection_bias(model)
        rate.step()
    if plan.save:
        parallel.save_checkpoint(plan.save, model, optimizer, skip_frozen=plan.lora)
    return outcome(model, plan, losses, norms)


def start_fleet(plan):
    """A further call keeps the layout, and changes the switches."""
    if hybrid_group() is None:
        _start_layout(plan)
    configs, wanted = hybrid_configs(), plan.switches.split()
    for section in (configs["sharding_configs"], configs["pp_configs"]):
        for switch in (switch for switch in {*SWITCHES, *wanted} if hasattr(section, switch)):
            setattr(section, switch, switch in wanted)
    configs["sharding_configs"].accumulate_steps = plan.micro_batches
    return hybrid_group()


def _start_layout(plan):
    strategy = fleet.DistributedStrategy()
    axes = ("dp", "sharding", "mp", "pp", "sep")
    configs = {f"{axis}_degree": getattr(plan, axis) for axis in axes}
    if plan.ep_degree > 1:
        configs["order"] = ["sharding", "moe_sharding", "pp", "sep", "dp", "ep", "mp"]
        configs["ep_degree"] = plan.ep_degree
        configs["moe_sharding_degree"] = plan.sharding * plan.mp // plan.ep_degree
        if plan.cp > 1:
            configs["order"].insert(4, "cp")
    if plan.cp > 1:  # Without `ep_degree`, fleet hangs if the order has this axis.
        configs = {"order": ["dp", "pp", "sharding", "sep", "mp"], "cp_degree": plan.cp} | configs
    strategy.hybrid_configs = configs
    rows = batch_of(plan.alone(), 0, 0)[0].shape[0] // plan.micro_batches
    strategy.pipeline_configs = {"accumulate_steps": plan.micro_batches, "micro_batch_size": rows}
    fleet.init(is_collective=True, strategy=strategy)


def prepared(plan, model, optimizer, scaler):
    options = {
        "accumulate_steps": plan.micro_batches if plan.pp == 1 else None,
        "sequence_parallel": plan.sequence_parallel,
    }
    if plan.level:
        options |= dict(plan.level_options)
        return parallel.group_sharded_parallel(model, optimizer, plan.level, scaler, **options)
    if plan.wrapper == "fleet":
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
        scaler = scaler and fleet.distributed_scaler(scaler)
    elif plan.wrapper == "DataParallel":
        model = paddle.DataParallel(model)
    return model, parallel.prepare(model, optimizer, scaler=scaler, **options), scaler


def train_rank(plan):
    if plan.wrapper == "fleet":
        hybrid = start_fleet(plan)
        data_rank = hybrid.get_data_parallel_rank() * plan.sharding
        data_rank = (data_rank + hybrid.get_sharding_parallel_rank()) // plan.cp
    else:
        dist.init_parallel_env()
        data_rank = dist.get_rank()
    own_topology = plan.ep_degree > 1
    ep_group = (
        hybrid.get_expert_parallel_group() if own_topology else parallel.expert_group(plan.ep)
    )
    for members in plan.own_groups:
        group = dist.new_group(list(members))
        ep_group = group if dist.get_rank() in members else ep_group
    model = bare = start_model(plan, ep_group)
    for parameter in bare.parameters() if plan.expert_error != 1 else ():
        if getattr(parameter, "no_sync", False):
            parameter.register_hook(lambda grad: grad * plan.expert_error)
    optimizer, rate = new_optimizer(plan, model)
    scaler = new_scaler() if plan.scaler else None
    if plan.main_grad:
        mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    model, optimizer, scaler = prepared(plan, model, optimizer, scaler)
    if plan.load:
        parallel.load_checkpoint(plan.load, model, optimizer, scaler=scaler, skip_frozen=plan.lora)

    losses, norms, moves = [], [], []
    for step in plan.steps:
        overflows = step == plan.overflow_at and dist.get_rank() == dist.get_world_size() - 1
        weight = next((p for p in bare.parameters() if p.ndim == 3), None)
        hook = None
        if overflows and plan.main_grad:  # No hook sees this gradient.
            weight.main_grad = paddle.full_like(weight, np.inf)
        elif overflows:
            hook = weight.register_hook(lambda grad: grad * np.inf)
        if plan.pp > 1:
            loss = model.train_batch(list(batch_of(plan, step, data_rank)), optimizer, None, scaler)
            losses.append(loss.item())
        else:
            losses.append(accumulate(plan, model, scaler, step, data_rank))
            if plan.script_clips:
                if scaler:
                    scaler.unscale_(optimizer)
                norms.append(parallel.clip_grad_norm_(optimizer, MAX_NORM).item())
            take_step(optimizer, scaler)
        if hook:
            hook.remove()
        if plan.rebalances:
            pretend_busy(bare, 3 * step % EXPERTS)
            moves += parallel.rebalance(model, optimizer, min_gain=0).values()
        rate.step()
    if plan.save:
        parallel.save_checkpoint(plan.save, model, optimizer, scaler=scaler, skip_frozen=plan.lora)
    if plan.level == "p_g_os":
        for parameter in bare.parameters():
            parameter.stop_gradient = False  # Fleet gathers only those that train.
        model.get_all_parameters()
    scale, losses = scaler and scaler._scale.item(), whole_losses(plan, losses)
    more = {"data_rank": data_rank, "scale": scale, "moves": moves}
    return outcome(bare, plan, losses, norms) | more


def pretend_busy(model, expert):
    """Make up a load under which `rebalance` moves much, and copies this expert if it can."""
    for layer in model.sublayers():
        if hasattr(layer, "measured_load") and layer.measured_load():
            ids = range(layer.num_experts)
            layer.set_measured_load([100 if e == expert else (e - expert) % 5 + 1 for e in ids])


def whole_losses(plan, own):
    if plan.sep == plan.cp == 1:
        return own
    hybrid, losses = hybrid_group(), paddle.to_tensor(own, "float64")
    group = hybrid.get_sep_parallel_group() if plan.sep > 1 else hybrid.get_context_parallel_group()
    dist.all_reduce(losses, group=group)
    return (losses.numpy() / plan.cp).tolist()


def accumulate(plan, model, scaler, step, data_rank):
    total = 0
    for x, target in micro_batches_of(plan, step, data_rank):
        loss = part_of_loss(plan, model(x), target) / plan.micro_batches
        (scaler.scale(loss) if scaler else loss).backward()
        total += loss.item()
    return total


def take_step(optimizer, scaler):
    if scaler:
        scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()
    optimizer.clear_grad()


def run(function, plan, *args):
    """Only fleet, its stages and subgroups get the shim."""
    size = plan.dp * plan.sharding * plan.sep * plan.mp * plan.pp
    shim = plan.wrapper == "fleet" or plan.ep is not None or bool(plan.level)
    return on_ranks(size, function, plan, *args, device=plan.device, shim=shim)


def assert_trains_alike(outcomes, expected, tolerance=1e-5, update_tolerance=1e-4):
    """Compare the losses, and how far each weight moved: the weights themselves hide an error."""
    updates = {name: values - start_of(name, values.shape) for name, values, _ in expected["parts"]}
    for got in outcomes:
        for name, values, index in got["parts"]:
            moved = values - start_of(name, updates[name].shape)[index]
            assert_close(moved, updates[name][index], update_tolerance, f"the update of {name}")
        losses = np.array(expected["losses"])[-len(got["losses"]) :, got["data_rank"]]
        np.testing.assert_allclose(got["losses"], losses, rtol=tolerance)
        np.testing.assert_allclose(got["norms"], expected["norms"], rtol=tolerance)
    assert {name for got in outcomes for name, _, _ in got["parts"]} == updates.keys()
