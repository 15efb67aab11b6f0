"""FastMoE's and Paddle's gates."""

import functools
import math

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils import recompute
from support import to_float64, to_tensor
from support.ranks import on_ranks

from paddle_moe import incubate
from paddle_moe.fmoe import FMoETransformerMLP, balance, gates

LOGITS = np.log([0.4, 0.3, 0.2, 0.1])


def transparent(kind, *args, experts=4, world_size=1, **kwargs):
    """A gate whose logits are its input."""
    gate = kind(experts, experts // world_size, world_size, *args, **kwargs)
    gate.gate.weight.set_value(np.eye(experts, dtype="float32"))
    return gate


def tokens(count, logits=LOGITS):
    return to_tensor(np.tile(logits, (count, 1)), "float32", trainable=True)


def test_naive_gates(device):
    x = tokens(2, LOGITS[::-1])
    ids, scores, logits = transparent(gates.NaiveGate, 2)(x, return_all_scores=True)
    assert ids.tolist() == [[3, 2]] * 2
    assert_allclose(scores.numpy(), [[4 / 7, 3 / 7]] * 2, rtol=1e-6)
    assert_allclose(logits.numpy(), x.numpy(), rtol=1e-3)
    scores, ids = transparent(incubate.NaiveGate)(x)
    assert ids.tolist() == [[3, 2]] * 2
    assert_allclose(scores.numpy(), [LOGITS[:2]] * 2, rtol=1e-6)


def test_a_naive_top_one_gate_can_have_a_gradient(device):
    gate = transparent(gates.NaiveGate, 1, full_softmax=True)
    _, scores = gate(x := tokens(1))
    (scores.sum() + gate.get_loss()).backward()
    assert_allclose(x.grad.numpy(), [[0.24, -0.12, -0.08, -0.04]], rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "loss", "load"),
    [
        (gates.GShardGate, 1.6, [1, 0, 0, 0]),
        (gates.DCGate, 1.6, [1, 0, 0, 0]),
        (gates.SwitchGate, 1.6, [1, 0, 0, 0]),
        (incubate.GShardGate, 2.8, [1, 1, 0, 0]),
        (incubate.SwitchGate, 1.6, [1, 0, 0, 0]),
    ],
)
def test_balance_losses_come_before_dropping(device, kind, loss, load):
    gate = transparent(kind, capacity=(0, 0))
    gate.eval()
    gate(x := tokens(2))
    (actual := gate.get_loss()).backward()
    assert actual.item() == pytest.approx(loss)
    p = np.exp(LOGITS)
    assert_allclose(x.grad.numpy(), [2 * p * (load - p @ load)] * 2, rtol=1e-5)


def kept_by(gate, x):
    results = gate(x)
    ids = results[1] if isinstance(gate, incubate.NaiveGate) else results[0]
    kept = ids.numpy() >= 0
    assert (np.diff(kept.astype(int), axis=0) <= 0).all()  # The earliest survive.
    return kept.sum(0).tolist()


@pytest.mark.parametrize(
    ("kind", "count", "rate", "kept"),
    [
        (gates.SwitchGate, 8, 1.0, [2]),
        (gates.GShardGate, 9, 1.0, [5, 5]),
        (gates.GShardGate, 1, 0.1, [1, 1]),  # Rounds up, and not to 0.
        (gates.DCGate, 10, 0.25, [3, 3]),
        (incubate.GShardGate, 10, 0.25, [3, 3]),
        (incubate.SwitchGate, 8, 0.5, [4]),
    ],
)
def test_capacities(device, kind, count, rate, kept):
    gate = transparent(kind, capacity=(0, rate))
    gate.eval()  # In which nothing is dropped at random.
    assert kept_by(gate, tokens(count)) == kept
    gate.train()
    assert not any(kept_by(gate, tokens(count)))


def on_two_ranks():
    dist.init_parallel_env()
    outcomes = []
    for kind in (gates.SwitchGate, gates.GShardGate, gates.DCGate):
        gate = transparent(kind, world_size=2, capacity=(1.25, 1.25))
        gate.eval()
        outcomes.append((kept_by(gate, tokens(8)), round(gate.get_loss().item(), 5)))
    return outcomes


def test_capacities_and_losses_across_ranks(device):
    first, second = on_ranks(2, on_two_ranks, device=device)
    assert first == [([5], 1.6), ([5, 5], 1.6), ([8, 8], 1.6)]
    assert second == [([0], 1.6), ([5, 5], 1.6), ([2, 2], 1.6)]


def test_a_second_choice_survives_with_twice_its_score(device):
    ids, _ = transparent(gates.GShardGate, capacity=(9, 9))(
        tokens(4000, np.log([8, 2, 1e-3, 1e-3]))
    )
    assert_allclose((ids.numpy() >= 0).mean(0), [1, 0.4], atol=0.03)


def test_switch_noise_multiplies_the_input(device):
    gate = transparent(gates.SwitchGate, switch_eps=0.5)
    assert (gate(tokens(50, [0, 0, 0, 0]))[1].numpy() == 0.25).all()
    assert gate(tokens(50))[1].numpy().std() > 0.01


@pytest.mark.parametrize("top_k", [2, 4])
def test_the_noisy_gate_in_evaluation(device, top_k):
    gate = gates.NoisyGate(6, 4, 1, top_k)
    gate.eval()
    x = np.random.default_rng(0).standard_normal((4, 6)).astype("float32")
    (ids, scores), loss = gate(to_tensor(x)), gate.get_loss().item()
    assert_array_equal(gate(to_tensor(x))[1].numpy(), scores.numpy())

    logits = x @ to_float64(gate.w_gate)
    spread = np.logaddexp(0, x @ to_float64(gate.w_noise)) + 0.01
    importance, load = np.zeros(4), np.zeros(4)
    for t, order in enumerate(np.argsort(-logits)):
        assert ids[t].tolist() == order[:top_k].tolist()
        importance[order[:top_k]] += (weights := np.exp(logits[t, order[:top_k]])) / weights.sum()
        for e in range(4):
            rival = np.sort([*np.delete(logits[t], e), -np.inf])[-top_k]
            load[e] += (1 + math.erf((logits[t, e] - rival) / spread[t, e] / math.sqrt(2))) / 2
    expected = sum(v.var(ddof=1) / (v.mean() ** 2 + 1e-10) for v in (importance, load))
    assert loss == pytest.approx(expected, rel=1e-3)


def test_the_noisy_gate_learns_its_noise(device):
    gate, x = gates.NoisyGate(6, 4, 1), paddle.randn([64, 6])
    first, (ids, scores) = gate(x)[0], gate(x)
    assert ids.shape == scores.shape == [64, 2]
    assert (first != ids).numpy().any()
    gate.get_loss().backward()
    assert gate.w_noise.grad.numpy().all()


def test_the_zero_gate(device):
    ids, scores = gates.ZeroGate(4, 4, 1, 4)(tokens(3))
    assert (ids.tolist(), scores.tolist()) == ([[0] * 4] * 3, [[0.25] * 4] * 3)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: gates.GShardGate(4, 4, 1, 1), ValueError, "topk must be 2 for GShardGate"),
        (lambda: incubate.SwitchGate(4, 4, 1, 2), ValueError, "topk must be 1 for SwitchGate"),
        (lambda: gates.DCGate(4, 4, 1, capacity=1.2), TypeError, "capacity must be a pair"),
        (lambda: gates.SwitchGate(4, 2, 2)(tokens(8)), ValueError, "world_size is 2, but"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


def gate_gradient(run):
    paddle.seed(0)
    layer = FMoETransformerMLP(4, 8, 8, gate=gates.SwitchGate, top_k=1)
    layer.gate.switch_eps = 0
    run(layer, to_tensor(np.random.default_rng(0).normal(size=(9, 8)), "float32", True))
    layer.gate.get_loss().backward()
    return layer.gate.gate.weight.grad.tolist()


def test_a_gates_loss_under_recompute(device):
    def recomputed(reentrant):
        return functools.partial(recompute, use_reentrant=reentrant, preserve_rng_state=False)

    assert gate_gradient(recomputed(False)) == gate_gradient(lambda layer, x: layer(x))
    with pytest.raises(RuntimeError, match="pass use_reentrant=False"):
        gate_gradient(recomputed(True))


def test_a_swipe_gate_on_one_rank_is_a_naive_one(device):
    x = tokens(3)
    swiped, naive = (transparent(kind)(x) for kind in (gates.SwipeGate, gates.NaiveGate))
    assert [t.tolist() for t in swiped] == [t.tolist() for t in naive]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([1, 3, 8], [13**0.5 / 4, 4.5, 2]), ([5], [0, 1, 1]), ([0, 0], [0, 1, 0])],
)
def test_balance_metrics(device, counts, expected):
    names = ["coefficient-variation", "Lmax-over-Lmin", "Lmax-over-Lmean"]
    for given in (counts, to_tensor(counts)):
        assert_allclose([balance.metrics[name](given).item() for name in names], expected, 1e-12)
    with pytest.raises(ValueError, match=r"counts must have shape \[experts\]"):
        balance.metrics[names[0]]([counts])
