"""FastMoE's layers."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.nn import functional
from support import assert_close, brute_force, to_float64, to_tensor
from support.brute_force import Expert, assert_same_grads, leaf, on_cpu
from support.ranks import on_ranks

from paddle_moe import Experts
from paddle_moe.fmoe import (
    DistributedGroupedDataParallel,
    FMoE,
    FMoELinear,
    FMoETransformerMLP,
    load_fastmoe_state_dict,
)
from paddle_moe.fmoe.gates import BaseGate, GShardGate
from paddle_moe.fmoe.layers import _fmoe_general_global_forward

WIDTH, HIDDEN, EXPERTS = 8, 12, 4


def start():
    dist.init_parallel_env()
    return dist.get_world_size(), dist.get_rank()


def on(size, function, *args, device="cpu", shim=False):
    return (
        [function(*args)]
        if size == 1
        else on_ranks(size, function, *args, device=device, shim=shim)
    )


def fastmoe_state(experts, stacked=False):
    """As FastMoE saves an MLP layer that holds the given experts."""
    shapes = {"htoh4.weight": (HIDDEN, WIDTH), "htoh4.bias": (HIDDEN,)}
    shapes |= {"h4toh.weight": (WIDTH, HIDDEN), "h4toh.bias": (WIDTH,)}
    rng = np.random.default_rng(0)
    state = {
        "gate.gate.weight": rng.normal(size=(EXPERTS, WIDTH)),
        "gate.gate.bias": rng.normal(size=EXPERTS),
    }
    for name, shape in shapes.items():
        values = rng.normal(0, 0.4, (EXPERTS, *shape))[experts]
        listed = {f"experts.{i}.{name}": one[None] for i, one in enumerate(values)}
        state |= {f"experts.{name}": values} if stacked else listed
    return {key: values.astype("float32") for key, values in state.items()}


class TwoLinears(nn.Layer):
    def __init__(self, num_expert):
        super().__init__()
        self.htoh4 = FMoELinear(num_expert, WIDTH, HIDDEN)
        self.h4toh = FMoELinear(num_expert, HIDDEN, WIDTH)

    def forward(self, rows, counts):
        hidden = self.htoh4(rows, counts)
        return self.h4toh(functional.gelu(hidden) if len(hidden) else hidden, counts)


class Subclass(FMoE):
    def __init__(self, num_expert, **kwargs):
        super().__init__(num_expert, WIDTH, **kwargs)
        self.experts = TwoLinears(num_expert)


def new_layer(kind, size, rank, **kwargs):
    local, state = EXPERTS // size, fastmoe_state(range(EXPERTS), stacked=kind == "subclass")
    kwargs["world_size"] = size
    if kind == "list":
        makers = [lambda d, e=e: Expert(e, d) for e in range(rank * local, (rank + 1) * local)]
        layer = FMoE(99, WIDTH, expert=makers, **kwargs)
        load_fastmoe_state_dict(layer.gate, {k[5:]: v for k, v in state.items() if "gate" in k})
        return layer
    if kind == "subclass":
        layer = Subclass(local, **kwargs)
    else:
        activation = {"fused": nn.GELU(), "callable": lambda h: functional.gelu(h)}[kind]
        layer = FMoETransformerMLP(local, WIDTH, HIDDEN, activation, **kwargs)
        assert (type(layer.experts) is Experts) == (kind == "fused")
    load_fastmoe_state_dict(layer, state)
    return layer


def matches_a_loop(kind, top_k, sliced):
    """After the wrapper's reduction, gradients are those of the mean over the ranks' batches."""
    size, rank = start()
    group = dist.get_group(0) if sliced else None
    layer = new_layer(kind, size, rank, top_k=top_k, slice_group=group)
    model, batches = DistributedGroupedDataParallel(layer), 1 if sliced else size
    xs, y_grads = np.random.default_rng(1).standard_normal((2, batches, 7, WIDTH)).astype("float32")
    y = model(x := to_tensor(xs[rank % batches], trainable=True))
    paddle.autograd.backward([y], [to_tensor(y_grads[rank % batches])])
    model.allreduce_params()

    with on_cpu():
        state = {key: leaf(v) for key, v in fastmoe_state(range(EXPERTS), stacked=True).items()}
        gate_weight, gate_bias, up, up_bias, down, down_bias = state.values()
        experts = [Expert(e, WIDTH, "float64") for e in range(EXPERTS)]
        mlps = [
            lambda t, e=e: functional.gelu(t @ up[e].T + up_bias[e]) @ down[e].T + down_bias[e]
            for e in range(EXPERTS)
        ]
        for batch in range(batches):
            its_x = leaf(xs[batch])
            ids, logits = brute_force.top_k(its_x @ gate_weight.T + gate_bias, top_k)
            its_y = brute_force.mix(
                experts if kind == "list" else mlps, its_x, ids, functional.softmax(logits)
            )
            (its_y * to_tensor(y_grads[batch], "float64") / batches).sum().backward()
            if batch == rank % batches:
                assert_close(y, to_float64(its_y), 1e-5, f"{kind}, top_k = {top_k}")
                assert_close(x.grad, batches * to_float64(its_x.grad), 1e-5)

    assert_close(layer.gate.gate.weight.grad, to_float64(gate_weight.grad).T, 1e-5)
    assert_close(layer.gate.gate.bias.grad, to_float64(gate_bias.grad), 1e-5)
    own = slice(rank * layer.num_expert, (rank + 1) * layer.num_expert)
    if kind == "list":
        return assert_same_grads(
            layer.experts.parameters(), nn.LayerList(experts[own]).parameters()
        )
    in_order = (
        [up, up_bias, down, down_bias] if kind == "subclass" else [up, down, up_bias, down_bias]
    )
    for ours, theirs in zip(layer.experts.parameters(), in_order, strict=True):
        grad = to_float64(theirs.grad)[own]
        assert_close(ours.grad, grad.swapaxes(1, -1) if kind != "subclass" else grad, 1e-5)


def every_kind(sliced):
    for kind, top_k in itertools.product(["fused", "callable", "subclass", "list"], [2, 3]):
        matches_a_loop(kind, top_k, sliced)


@pytest.mark.parametrize(("size", "sliced"), [(1, False), (2, False), (4, False), (2, True)])
def test_outputs_and_gradients_match_a_loop(device, size, sliced):
    on(size, every_kind, sliced, device=device)


class AllToExpertZero(nn.Layer):
    def __init__(self, d_model, num_expert, world_size, top_k):
        super().__init__()
        self.top_k = top_k

    def forward(self, x):
        return paddle.zeros([len(x), self.top_k], "int64"), paddle.ones([len(x), 1, self.top_k]) / 2


def with_a_mask(num_expert, tokens, width):
    size, rank = start()
    rng = np.random.default_rng(rank)
    x = to_tensor(rng.standard_normal((tokens, width)), "float32", trainable=True)
    mask = rng.permutation(tokens) % 4
    masking = {
        "mask": paddle.to_tensor(mask, place=paddle.CPUPlace()),
        "mask_dict": {1: paddle.zeros([width]), 2: paddle.full([width], 5.0)},
    }
    common = {"world_size": size, "gate": AllToExpertZero}
    for build in (
        lambda: FMoETransformerMLP(num_expert, width, 16, **common),
        lambda: FMoE(num_expert, width, expert=lambda d: Expert(3, d), **common),
    ):
        layer = build()
        expected = np.where(mask[:, None] == 0, to_float64(layer(x)), 5.0 * (mask[:, None] == 2))
        layer.mask, layer.mask_dict = masking.values()
        x.clear_gradient(False)
        paddle.autograd.backward([y := layer(x)], [paddle.ones_like(x)])
        assert_close(y, expected, 1e-5)
        assert_array_equal(x.grad.numpy().any(-1), mask == 0)
        used = [parameter.grad.numpy().any() for parameter in layer.experts.parameters()]
        assert any(used) == (rank == 0)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("sizes", [(2, 4, 8), (16, 4096, 1024)], ids=str)
def test_a_gate_that_knows_one_expert_and_a_mask_on_the_cpu(device, size, sizes):
    on(size, with_a_mask, *sizes, device=device)


def there_and_back():
    size, rank = start()
    x, seen = to_tensor(np.arange(15).reshape(5, 3) + rank, "float32", trainable=True), []

    def expert_fn(rows, counts):
        seen.append((len(rows), counts.tolist()))
        return rows

    y = _fmoe_general_global_forward(x, paddle.zeros([5], "int64"), expert_fn, 2, size)
    paddle.autograd.backward([y], [x.detach()])
    assert_array_equal(y.numpy(), x.numpy())
    assert_array_equal(x.grad.numpy(), x.numpy())
    assert seen == [(5 * size, [5 * size, 0]) if rank == 0 else (0, [0, 0])]

    ids = np.resize([1, -1, 2 * size - 1], (5, 2))
    nest = _fmoe_general_global_forward({"a": x, "b": [-x]}, to_tensor(ids), expert_fn, 2, size)
    assert_array_equal(nest["b"][0].numpy(), -x.numpy().repeat(2, 0) * (ids.reshape(-1, 1) >= 0))


@pytest.mark.parametrize("size", [1, 2])
def test_the_general_forward_returns_each_slots_row(device, size):
    on(size, there_and_back, device=device)


class Swaps(nn.Layer):
    def __init__(self, _):
        super().__init__()

    def forward(self, pair, count):
        return {"first": pair[1], "second": pair[0]}


class OnFirst(AllToExpertZero):
    def forward(self, pair):
        return super().forward(pair[0])


def test_nested_tensors_and_the_hook(device):
    seen, pair = [], [paddle.randn([6, 3]), paddle.randn([6, 5])]
    layer = FMoE(2, 3, gate=OnFirst, expert=Swaps, gate_hook=lambda *args: seen.append(args))
    y = layer(pair)
    assert_array_equal(y["first"].numpy(), pair[1].numpy())
    assert_array_equal(y["second"].numpy(), pair[0].numpy())
    assert [(ids.shape, scores.shape, last) for ids, scores, last in seen] == [
        ([6, 2], [6, 1, 2], None)
    ]


def sliced_with_a_mask():
    size, rank = start()
    masking = {"mask": to_tensor([0, 1, 0, 0, 1]), "mask_dict": {1: paddle.ones([WIDTH])}}
    for tokens in (5, 1):
        masking["mask"] = masking["mask"][-tokens:]
        x = to_tensor(np.cos(np.arange(tokens * WIDTH)).reshape(1, tokens, WIDTH), "float32")
        sliced = new_layer("fused", size, rank, mp_group=dist.get_group(0), **masking)
        assert_close(sliced(x), to_float64(new_layer("fused", 1, 0, **masking)(x)), 1e-6)


def test_slices_keep_every_row_and_cut_the_mask_too(device):
    on(2, sliced_with_a_mask, device=device)


def test_masked_tokens_take_no_capacity_and_no_part_in_the_loss(device):
    def gate(*args):
        return GShardGate(*args, capacity=(1.0, 1.0), random_routing=False)

    x, real = np.cos(np.arange(16 * WIDTH) ** 2).reshape(16, WIDTH), np.arange(16) >= 10
    alone = new_layer("fused", 1, 0, gate=gate)
    padded = new_layer("fused", 1, 0, gate=gate, mask=to_tensor(~real), mask_dict={})
    y = padded(to_tensor(x, "float32")).numpy()
    assert_close(y[real], to_float64(alone(to_tensor(x[real], "float32"))), 1e-6)
    assert not y[~real].any()
    assert_close(padded.gate.get_loss(), to_float64(alone.gate.get_loss()), 1e-6)


def from_two_ranks_files():
    size, _ = start()
    layer = FMoETransformerMLP(EXPERTS // size, WIDTH, HIDDEN, world_size=size)
    second = {key: v for key, v in fastmoe_state([2, 3]).items() if key.startswith("experts")}
    load_fastmoe_state_dict(layer, [fastmoe_state([0, 1]), second])
    x = to_tensor(np.cos(np.arange(9 * WIDTH)).reshape(9, WIDTH), "float32")
    assert_close(layer(x), to_float64(new_layer("fused", 1, 0)(x)), 1e-6)


@pytest.mark.parametrize("size", [1, 4])
def test_state_dicts_of_two_ranks_load_on_any_number(size):
    on(size, from_two_ranks_files)


def test_a_state_dict_that_does_not_fit_changes_nothing():
    layer = new_layer("fused", 1, 0)
    before = layer.gate.gate.weight.numpy()
    good = {key: -values for key, values in fastmoe_state(range(EXPERTS)).items()}
    for state, message in [
        (fastmoe_state([0, 1]), "hold 2 experts under 'experts.', but the layer has 4"),
        ({k: v for k, v in good.items() if k != "experts.2.h4toh.bias"}, "lack 'experts.2.h4toh"),
        (good | {"gate.gate.bias": np.zeros(9)}, r"gate.gate.bias has shape \[4\], but gets \[9\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_fastmoe_state_dict(layer, state)
    assert_array_equal(layer.gate.gate.weight.numpy(), before)


def wrapped_with_tags():
    _, rank = start()
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    replicas = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    layer = FMoETransformerMLP(1, 4, 4, expert_dp_comm="copy", world_size=2, moe_group=pairs)
    model = nn.Sequential(layer, nn.Linear(4, 4))
    weights = [layer.experts.up_weight, layer.gate.gate.weight, model[1].weight]
    for weight in weights:
        weight.set_value(np.full(weight.shape, rank, "float32"))
    wrapper = DistributedGroupedDataParallel(model, copy_group=replicas)
    for weight in weights[:3] if rank else weights[:1]:  # Rank 0 lacks two gradients.
        (weight * (rank + 1.0)).sum().backward()
    wrapper.allreduce_gradients(reduce_after=True)
    return [(weight.numpy().mean(), weight.grad.numpy().mean()) for weight in weights]


def test_the_wrapper_syncs_and_averages_within_each_tags_group():
    for rank, (expert, gate, dense) in enumerate(on(4, wrapped_with_tags, shim=True)):
        assert expert == [(0, (1 + 3) / 4), (1, (2 + 4) / 4)][rank % 2]
        assert gate == dense == (0, (2 + 3 + 4) / 4)


def test_a_linear_layer_starts_by_its_input_width_and_casts_its_input(device):
    linear = FMoELinear(3, 100, 50)
    assert 0.099 < np.abs(linear.weight.numpy()).max() <= 0.1
    x = np.random.default_rng(0).standard_normal((5, 100))
    expected = np.einsum("ti,toi->to", x, to_float64(linear.weight)[[0, 0, 2, 2, 2]])
    assert_close(linear(to_tensor(x), [2, 0, 3]), expected, 1e-5)
    with pytest.raises(ValueError, match="do not add up"):
        linear(to_tensor(x), [2, 0, 2])


def test_several_ranks_need_a_group():
    with pytest.raises(ValueError, match="world_size is 2, but moe_group has 1 rank"):
        FMoETransformerMLP(2, 8, 8, world_size=2)


def test_a_gate_may_keep_its_own_loss():
    class Own(BaseGate):
        def __init__(self, d_model, num_expert, world_size, top_k):
            super().__init__(num_expert, world_size)

        def forward(self, x):
            self.set_loss(x.sum())
            return paddle.zeros([len(x) * 2], "int64"), paddle.ones([len(x), 2])

    layer = FMoETransformerMLP(2, 8, 8, gate=Own)
    layer(paddle.ones([2, 3, 8]))
    assert layer.gate.get_loss(clear=False).item() == 48
    assert layer.gate.has_loss
    assert layer.gate.get_loss().item() == 48
    assert not layer.gate.has_loss
    assert "gate.loss" not in layer.state_dict()
