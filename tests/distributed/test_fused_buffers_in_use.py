"""What scripts do around fleet's fused buffers: freezing, checkpoints, and mistakes."""

import dataclasses
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import mix_precision_utils
from safetensors.numpy import load_file
from support import assert_close, to_float64, to_tensor
from support.training import Plan, mean_square, new_scaler, run, start_fleet, start_of

from paddle_moe import MoE, parallel
from paddle_moe._paddle.fleet import hybrid_configs, hybrid_group
from paddle_moe._paddle.optimizers import parameters_of, unwrapped
from paddle_moe._paddle.sharding import part_of
from paddle_moe.parallel import buckets

WIDTH = 24  # So that the ranks' slices meet within a matrix.
MODES = ("split_param", "tensor_fusion")


def batch(step, rank):
    return to_tensor(np.random.default_rng([step, rank]).normal(size=(6, WIDTH)), "float32")


def new_model(group):
    paddle.seed(0)
    slow = paddle.ParamAttr(learning_rate=0.5, regularizer=paddle.regularizer.L2Decay(0.1))
    first = nn.Linear(WIDTH, WIDTH, slow, paddle.ParamAttr(need_clip=False))
    moe = MoE(WIDTH, 4, 4, 2, ep_group=group)
    model = nn.Sequential(first, moe, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[1].unused = nn.Linear(2, 2)
    return model


def adam(model):
    decayed = {p.name for p in model.parameters() if p.ndim > 1}
    return paddle.optimizer.AdamW(
        *(0.05, 0.9, 0.999, 1e-3, model.parameters()),
        weight_decay=0.5,
        apply_decay_param_fun=decayed.__contains__,
        grad_clip=nn.ClipGradByGlobalNorm(0.05),
        multi_precision=True,
    )


class Job:
    """On two ranks with these switches; or with None, in one process with both ranks' batches."""

    def __init__(self, plan, switches, make_optimizer=adam, change=lambda model: None, **options):
        group = None
        if switches is not None:
            start_fleet(dataclasses.replace(plan, switches=switches))
            group = parallel.expert_group()
        self.model, self.ranks = new_model(group), [dist.get_rank()] if group else [0, 1]
        change(self.model)
        self.optimizer = make_optimizer(self.model)
        if group:
            wrapped = (
                fleet.distributed_model(self.model),
                fleet.distributed_optimizer(self.optimizer),
            )
            self.optimizer = parallel.prepare(*wrapped, **options)

    def backward(self, step=0):
        for x in (batch(step, rank) for rank in self.ranks):
            (mean_square(self.model(x), x) / len(self.ranks)).backward()

    def train(self, steps):
        """Return how far each tensor moved."""
        start = {key: to_float64(tensor) for key, tensor in self.model.state_dict().items()}
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            self.optimizer.clear_grad()
        return {key: to_float64(t) - start[key] for key, t in self.model.state_dict().items()}

    def save(self, folder):
        parallel.save_checkpoint(folder, self.model, self.optimizer)

    def load(self, folder):
        parallel.load_checkpoint(folder, self.model, self.optimizer)
        return self


def assert_moved_alike(updates, alone):
    for key, update in updates.items():
        own = np.split(alone[key], 2)[dist.get_rank()] if update.ndim == 3 else alone[key]
        assert_close(update, own, 1e-4, key)


def each_parameter_keeps_its_own_rule(plan, folder):
    def momentum(model):
        return paddle.optimizer.Momentum(0.5, parameters=model.parameters(), weight_decay=0.01)

    def changing_midway(job):
        start = {key: tensor.numpy() for key, tensor in job.model.state_dict().items()}
        job.train(range(1))
        job.model.set_state_dict(start)
        job.model[2].weight.stop_gradient = True
        return job.train(range(1, 3))

    for make_optimizer in (adam, momentum):
        alone = changing_midway(Job(plan, None, make_optimizer))
        for mode in MODES:
            assert_moved_alike(changing_midway(Job(plan, mode, make_optimizer)), alone)


def the_experts_alone_can_be_trained(plan, folder):
    def of_experts(model):
        return paddle.optimizer.SGD(1.0, model[1].experts.parameters())

    def freeze(model):
        for parameter in model.parameters():
            parameter.stop_gradient = parameter.ndim < 3

    alone = Job(plan, None, of_experts, freeze).train(range(2))
    for mode in MODES:
        assert_moved_alike(Job(plan, mode, of_experts, freeze).train(range(2)), alone)


def checkpoints_pass_between_the_modes(plan, folder):
    (alone := Job(plan, None)).train(range(4))
    job = Job(plan, "split_param")
    parts = filter(None, map(part_of, parameters_of(unwrapped(job.optimizer))))
    assert any(len(part.elements) < part.whole.size for part in parts)
    for step, mode in enumerate(("tensor_fusion", "split_param", "", "split_param")):
        job.train([step])
        job.save(folder)
        job = Job(plan, mode).load(folder)
    assert_moved_alike(job.train([4]), alone.train([4]))


def the_optimizers_own_state_dict_resumes(plan, folder):
    for mode in MODES:
        (job := Job(plan, mode)).train(range(2))
        for part in ("model", "optimizer"):
            paddle.save(getattr(job, part).state_dict(), f"{folder}/{dist.get_rank()}.{part}")
        expected = job.train([2])
        for part in ("model", "optimizer"):
            getattr(job, part).set_state_dict(paddle.load(f"{folder}/{dist.get_rank()}.{part}"))
        for key, update in job.train([2]).items():
            assert_array_equal(update, expected[key], key)


def master_weights_are_cut_and_joined(plan, folder):
    def stored(name):
        return {
            k: v for f in (folder / name).glob("*/*.safetensors") for k, v in load_file(f).items()
        }

    (job := Job(plan, "")).train(range(2))
    job.save(folder / "wide")
    narrow = Job(plan, "split_param", change=lambda model: model.to(dtype="float16"))
    narrow.load(folder / "wide").save(folder / "narrow")
    wide, again = stored("wide"), stored("narrow")
    for name in ("0.weight", "0.bias", "1.router.weight", "2.weight", "2.bias"):
        assert_array_equal(again[f"optimizer/{name}/master_weight"], wide[f"model/{name}"])
        assert_array_equal(again[f"optimizer/{name}/moment2"], wide[f"optimizer/{name}/moment2"])


def what_would_train_wrongly_is_refused(plan, folder):
    def lamb(model):
        return paddle.optimizer.Lamb(parameters=model.parameters())

    with pytest.raises(ValueError, match="Lamb uses the norm"):
        Job(plan, "split_param", lamb, lambda model: model.add_sublayer("1", nn.Identity()))
    apart = {"color": "apart", "group": hybrid_group().get_data_parallel_group()}
    with pytest.raises(ValueError, match="color asks"):
        Job(plan, "split_param", change=lambda model: setattr(model[0].weight, "color", apart))
    own = MoE(WIDTH, 4, 2, 1, experts=lambda _: nn.Linear(WIDTH, WIDTH))
    with pytest.raises(ValueError, match="your own experts and no ep_group"):
        Job(plan, "comm_overlap", change=lambda model: model.add_sublayer("1", own))
    if hasattr(hybrid_configs()["sharding_configs"], "free_grads_in_comm"):
        with pytest.raises(ValueError, match="free_grads_in_comm"):
            Job(plan, "split_param release_gradients free_grads_in_comm")
    with pytest.raises(ValueError, match="comm_overlap with a scaler"):
        Job(plan, "comm_overlap", scaler=new_scaler())
    with pytest.raises(ValueError, match="sharding_comm_overlap outside a pipeline"):
        Job(plan, "sharding_comm_overlap")
    with pytest.raises(NotImplementedError, match=r"use paddle_moe\.parallel\.save_checkpoint"):
        Job(plan, "split_param").optimizer.sharded_state_dict({})
    with pytest.raises(RuntimeError, match="every dense parameter needs a gradient"):
        Job(plan, "comm_overlap").train([0])  # It has an unused layer.
    for mode in MODES:
        (job := Job(plan, mode)).backward()
        job.model.clear_gradients()
        with pytest.raises(RuntimeError, match="lies outside fleet's fused buffers"):
            job.train([0])


def small_tensors_share_a_call(plan, folder):
    ranks = Job(plan, "").optimizer.plan.topology.world
    shapes = [[], [2, 2], [0, 3], [3], [9], [8], [1]]
    tensors = [paddle.full(shape, i + ranks.rank, "float32") for i, shape in enumerate(shapes)]
    tensors.append(paddle.full([1], 7 + ranks.rank, "float64"))
    with (
        mock.patch.object(buckets, "BUCKET_BYTES", 64),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        buckets.sum_in_buckets((tensor, buckets.Route(ranks)) for tensor in tensors)
    assert [call.args[0].shape for call in all_reduce.call_args_list] == [[16], [9], [1], [1]]
    for index, (tensor, shape) in enumerate(zip(tensors, [*shapes, [1]], strict=True)):
        assert_array_equal(to_float64(tensor), np.full(shape, 2.0 * index + 1), strict=True)


CHECKS = [
    each_parameter_keeps_its_own_rule,
    the_experts_alone_can_be_trained,
    checkpoints_pass_between_the_modes,
    the_optimizers_own_state_dict_resumes,
    master_weights_are_cut_and_joined,
    what_would_train_wrongly_is_refused,
    small_tensors_share_a_call,
]


def check_all(plan, folder, checks):
    for check in checks:
        check(plan, folder / check.__name__)


def test_two_ranks(tmp_path):
    run(check_all, Plan(sharding=2), tmp_path, CHECKS)


@pytest.mark.usefixtures("gpu")
def test_checkpoints_on_gpus(tmp_path):
    run(check_all, Plan(sharding=2, device="gpu"), tmp_path, [checkpoints_pass_between_the_modes])


class Tied(nn.Layer):
    def __init__(self):
        super().__init__()
        start = nn.initializer.Assign(start_of("tied", (WIDTH, WIDTH)))
        self.weight = self.create_parameter([WIDTH, WIDTH], default_initializer=start)

    def forward(self, x):
        return x @ self.weight


def seeded_moe(group):
    paddle.seed(0)
    return MoE(WIDTH, 4, 4, 2, ep_group=group)


def clipped_sgd(model):
    return paddle.optimizer.SGD(10.0, model.parameters(), None, nn.ClipGradByGlobalNorm(0.01))


def train_tied(plan, switches):
    hybrid = start_fleet(dataclasses.replace(plan, switches=switches))
    tied, moe = meta_parallel.SharedLayerDesc("tied", Tied), seeded_moe(parallel.expert_group())
    model = meta_parallel.PipelineLayer(
        [tied, moe, nn.Tanh(), tied], topology=hybrid.topology(), loss_fn=mean_square
    )
    mix_precision_utils.MixPrecisionLayer(model, "bfloat16")
    optimizer = mix_precision_utils.MixPrecisionOptimizer(clipped_sgd(model))
    pipeline = fleet.distributed_model(model)
    optimizer = parallel.prepare(pipeline, fleet.distributed_optimizer(optimizer))
    for step in range(2):
        pipeline.train_batch([batch(step, hybrid.get_sharding_parallel_rank())] * 2, optimizer)
    return to_float64(model.shared_layers["tied"].weight) - start_of("tied", (WIDTH, WIDTH))


def tied_in_each_mode(plan):
    modes = ("split_param", "sharding_comm_overlap", "split_param sharding_comm_overlap")
    updates = [train_tied(plan, switches) for switches in modes]
    for switches, error, message in [
        ("split_param delay_scale_loss", RuntimeError, "lies outside fleet's fused buffers"),
        ("comm_overlap", ValueError, "comm_overlap in a pipeline"),
    ]:
        with pytest.raises(error, match=message):
            train_tied(plan, switches)
    return updates


def test_a_weight_tied_across_stages():
    model = nn.Sequential(tied := Tied(), seeded_moe(None), nn.Tanh(), nn.Sequential(tied))
    optimizer = clipped_sgd(model)
    for step in range(2):
        for x in (batch(step, 0), batch(step, 1)):
            (mean_square(model(x), x) / 2).backward()
        optimizer.step()
        optimizer.clear_grad()
    expected = to_float64(tied.weight) - start_of("tied", (WIDTH, WIDTH))
    for updates in run(tied_in_each_mode, Plan(sharding=2, pp=2, micro_batches=2)):
        for update in updates:
            assert_close(update, expected, 1e-4)
