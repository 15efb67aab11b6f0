"""`upcycle` keeps a dense model's output, or says why it cannot."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from paddle import nn
from paddle.nn import functional
from support import assert_close, static_program, to_float64, to_tensor
from support.ranks import on_ranks

from paddle_moe import MoE, RouterOptions, parallel, upcycle

WIDTH, HIDDEN = 8, 24
BIAS = paddle.ParamAttr(initializer=nn.initializer.Normal())


class Gated(nn.Layer):
    def __init__(self, activation=functional.silu, up_bias=False, finish=lambda x, y: y):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, HIDDEN, bias_attr=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN, bias_attr=up_bias)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias_attr=False)
        self.activation, self.finish = activation, finish

    def forward(self, x):
        return self.finish(x, self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x)))


class Fused(nn.Layer):
    def __init__(self, order=1):
        super().__init__()
        self.up_gate_proj = nn.Linear(WIDTH, 2 * HIDDEN, bias_attr=BIAS)
        self.down_proj, self.order = nn.Linear(HIDDEN, WIDTH, bias_attr=BIAS), order

    def forward(self, x):
        gate, up = self.up_gate_proj(x).chunk(2, axis=-1)[:: self.order]
        return self.down_proj(functional.silu(gate) * up)


def encoder(activation="relu", kind=nn.TransformerEncoderLayer, **options):
    return kind(WIDTH, 2, HIDDEN, 0.0, activation, bias_attr=BIAS, **options)


def tokens(seed=0, dtype="float32"):
    return to_tensor(np.random.default_rng(seed).normal(size=(2, 5, WIDTH)), dtype)


def moe_names(model):
    return [name for name, layer in model.named_sublayers() if isinstance(layer, MoE)]


def test_copies_in_fp8_match_the_block_to_its_accuracy():
    model, x = nn.TransformerEncoderLayer(128, 2, 128, 0.0), paddle.randn([1, 9, 128])
    expected = to_float64(model.linear2(functional.relu(model.linear1(x))))
    found = upcycle(model, 4, 2, precision="fp8").linear1(x)
    assert 0.01 < np.linalg.norm(to_float64(found) - expected) / np.linalg.norm(expected) < 0.08


MODELS = {
    "relu": encoder,
    "gelu": lambda: encoder("gelu", normalize_before=True),
    "silu": lambda: encoder("swish"),
    "swiglu": lambda: nn.Sequential(Fused(), Gated(up_bias=BIAS)),
    "geglu": lambda: Gated(functional.gelu),
    "geglu_tanh": lambda: nn.Sequential(Gated(nn.GELU(approximate=True))),
}


@pytest.mark.parametrize("activation", MODELS)
def test_the_output_and_the_inputs_gradient_stay(activation, device):
    def results(model):
        x = tokens()
        x.stop_gradient = False
        y = model(x)
        (y * tokens(1)).sum().backward()
        return to_float64(y), to_float64(x.grad)

    expected = results(model := MODELS[activation]())
    model = upcycle(model, 4, 2)
    layers = [layer for layer in model.sublayers(include_self=True) if isinstance(layer, MoE)]
    assert {layer.experts.activation for layer in layers} == {activation}
    assert not [key for key in model.state_dict() if "down_proj" in key or "linear2" in key]
    for found, wanted in zip(results(model), expected, strict=True):
        assert_close(found, wanted, 1e-5)


def test_a_whole_transformer_loses_only_its_inner_dropout():
    model = nn.Transformer(WIDTH, 2, 2, 1, HIDDEN, bias_attr=BIAS)
    model.eval()
    expected = to_float64(model(tokens(), tokens(1)))
    with pytest.warns(UserWarning, match="no dropout after their activation"):
        assert upcycle(model, 3, 2, router=RouterOptions(scoring="sigmoid")) is model
    stacks = "encoder.layers.0", "encoder.layers.1", "decoder.layers.0"
    assert moe_names(model) == [f"{name}.linear1" for name in stacks]
    assert not model.encoder.layers[0].linear1.router.training
    assert_close(copy.deepcopy(model)(tokens(), tokens(1)), expected, 1e-5)
    assert_close(paddle.jit.to_static(model, full_graph=True)(tokens(), tokens(1)), expected, 1e-5)


def test_one_choice_keeps_the_output_unless_the_options_say_otherwise():
    dense = Gated()
    with pytest.warns(UserWarning, match="only auxiliary losses train the router"):
        assert_close(upcycle(dense, 4, 1)(tokens()), to_float64(dense(tokens())), 1e-5)
    moe = upcycle(dense, 4, 1, router=RouterOptions(renormalize=False))
    scaled = dense(tokens()) * moe.router(tokens()).scores
    assert_close(moe(tokens()), to_float64(scaled), 1e-5)


def test_choosing_blocks_in_steps_and_fresh_experts():
    twice, theirs = Gated(), nn.LayerDict({"experts": nn.LayerList([Gated()])})
    own = MoE(WIDTH, 4, 2, 1, experts=lambda _: Gated())
    model = nn.Sequential(twice, encoder(), twice, own, theirs)
    upcycle(model, 4, 2, where=lambda name: name == "1")
    assert moe_names(model) == ["1.linear1", "3"]
    upcycle(model, 4, 2, copy_weights=False, d_hidden=6)
    assert moe_names(model) == ["0", "1.linear1", "3"]
    assert model[0] is model[2]
    weights = model[0].experts.up_weight.numpy()
    assert weights.shape == (4, WIDTH, 12)
    assert (weights[0] != weights[1]).all()


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_the_experts_have_the_blocks_type_and_bits(dtype):
    dense = Gated(functional.gelu)
    dense.to(dtype=dtype)
    moe = upcycle(dense, 2, 2)
    assert {parameter.dtype for parameter in moe.parameters()} == {dense.up_proj.weight.dtype}
    assert_array_equal(moe.experts.down_weight.numpy()[1], dense.down_proj.weight.numpy())
    assert (moe.experts.activation, paddle.get_default_dtype()) == ("geglu", "float32")


class Doubled(nn.TransformerEncoderLayer):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(layer, change):
    change(layer)
    return layer


def lazy():
    with paddle.LazyGuard():
        return Gated()


def tied():
    first, second = Gated(), Gated()
    second.up_proj.weight = first.up_proj.weight
    return nn.Sequential(first, second)


OTHER = "does not compute just"
REFUSED = {
    "residual": (lambda: Gated(finish=lambda x, y: x + y), OTHER),
    "two results": (lambda: Gated(finish=lambda x, y: (y, None)), OTHER),
    "dropout": (lambda: Gated(nn.Sequential(nn.Silu(), nn.Dropout(0.1))), OTHER),
    "clamp": (lambda: Gated(lambda x: functional.silu(x.clip(max=30))), OTHER),
    "gated relu": (lambda: Gated(functional.relu), OTHER),
    "gate last": (lambda: Fused(order=-1), OTHER),
    "fails": (lambda: Gated(finish=None), "cannot be followed"),
    "norm": (lambda: Gated(nn.LayerNorm(HIDDEN)), r"no place for its activation\.weight"),
    "relu6": (lambda: encoder("relu6"), "its activation, relu6"),
    "subclass": (lambda: encoder(kind=Doubled), "Doubled has a forward of its own"),
    "weight norm": (
        lambda: changed(Gated(), lambda block: nn.utils.weight_norm(block.up_proj)),
        "its up_proj, a Linear, is not a plain",
    ),
    "hook": (lambda: changed(Gated(), lambda b: b.register_forward_post_hook(print)), "has hooks"),
    "types": (lambda: changed(Gated(), lambda b: b.up_proj.to(dtype="float64")), "different types"),
    "listed": (
        lambda: changed(nn.Sequential(Gated()), lambda outer: setattr(outer, "run", [outer[0]])),
        r"Sequential\.run would still hold",
    ),
    "lazy": (lazy, "LazyGuard"),
    "tied": (tied, r"shares weights with 1\.1\.up_proj"),
}


@pytest.mark.parametrize(("make", "message"), REFUSED.values(), ids=REFUSED)
def test_a_block_that_an_expert_cannot_match_is_named_and_nothing_changes(make, message):
    model = nn.Sequential(Gated(), make())
    model.eval()
    before = model.sublayers()
    with pytest.raises(ValueError, match=f"cannot upcycle 1.*{message}"):
        upcycle(model, 4, 2)
    assert model.sublayers() == before
    assert not any(layer.training for layer in before)
    assert moe_names(upcycle(model, 4, 2, where=lambda name: name == "0")) == ["0"]


def test_bad_arguments():
    model = nn.Sequential(Gated())
    for arguments, error, message in [
        ({"model": None}, TypeError, "model must be"),
        ({"model": nn.Linear(2, 2)}, ValueError, "model has no dense feed-forward block"),
        ({"num_experts": 0}, ValueError, "num_experts must be"),
        ({"top_k": 5}, ValueError, "top_k must be"),
        ({"router": nn.Identity()}, TypeError, "router must be a RouterOptions"),
        ({"where": "0"}, TypeError, "where must be a function"),
        ({"where": lambda _: False}, ValueError, "where chose none .* like '0'"),
        ({"copy_weights": 1}, TypeError, "copy_weights must be"),
        ({"d_hidden": 4}, ValueError, "d_hidden needs copy_weights=False"),
        ({"d_hidden": 0, "copy_weights": False}, ValueError, "d_hidden must be"),
    ]:
        with pytest.raises(error, match=message):
            upcycle(**{"model": model, "num_experts": 4, "top_k": 2} | arguments)
    with static_program("cpu"), pytest.raises(ValueError, match="only in dygraph mode"):
        upcycle(model, 4, 2)
    assert not moe_names(model)


def train(spread):
    """Return how far each weight moved."""
    group = dist.init_parallel_env() if spread else None
    paddle.seed(0)
    model = nn.Sequential(encoder(normalize_before=True), Gated())
    expected = to_float64(model(tokens()))
    upcycle(model, 4, 2, ep_group=group)
    assert_close(model(tokens()), expected, 1e-5)
    optimizer = parallel.prepare(model, paddle.optimizer.SGD(0.1, model.parameters()))
    start = {key: to_float64(tensor) for key, tensor in model.state_dict().items()}
    ranks = [group.rank] if spread else [0, 1]
    for step in range(3):
        for x in (tokens([step, rank]) for rank in ranks):
            ((model(x) - x).square().mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.clear_grad()
    if spread:
        with pytest.raises(ValueError, match="call upcycle first"):
            upcycle(paddle.DataParallel(Gated()), 4, 2)
    state = model.state_dict().items()
    return {key: to_float64(t) - start[key] for key, t in state if ".self_attn." not in key}


def test_spread_experts_train_as_in_one_process(device):
    alone = train(spread=False)
    assert not np.allclose(*alone["1.experts.up_weight"][:2])
    for rank, updates in enumerate(on_ranks(2, train, True, device=device)):
        for key, update in updates.items():
            own = np.split(alone[key], 2)[rank] if ".experts." in key else alone[key]
            assert_close(update, own, 1e-4, key)
