"""The weights' FP8 copies are made once, and follow every change."""

import contextlib
import copy
from unittest import mock

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle.distributed.fleet.utils import recompute
from support import Backend, captured_step, to_float64, to_tensor
from support.fp8 import SMALL, as_arrays, assert_same, check, fp8_backends, fp8_case

from paddle_moe import MoE, keep_fp8_weights, parallel
from paddle_moe.ops import fp8

UNSAMPLED = (2, 77, 31)


@pytest.fixture
def case(device):
    return fp8_case(fp8_backends(device)[0], 60, SMALL)


@pytest.fixture
def reads():
    """Lists what each call did with the weights: "cast" all, "search" all, or "sample" some."""
    made, run_now = [], fp8._CAST.run_now

    def noting(arguments, records):
        is_new, trusts = "Fp8Weights" not in arguments, arguments["trusts_samples"]
        made.append("cast" if is_new else "sample" if trusts else "search")
        return run_now(arguments, records)

    with mock.patch.object(fp8._CAST, "run_now", noting):
        yield made


def edit_unseen(case, edit, name="down_weight"):
    """Write as an optimizer or a collective does, which Paddle does not count."""
    weight = case.parameters[name]
    values, version = to_float64(weight), weight.inplace_version
    edit(values)
    paddle.Tensor(weight.get_tensor()).copy_(to_tensor(values, case.backend.dtype), True)
    assert weight.inplace_version == version


def add_one_at(where):
    return lambda values: np.add.at(values, where, 1)


def assert_followed(case, before):
    """A step differs from `before`, and has the bits that new copies give. Return its results."""
    followed = as_arrays(case.step())
    case.moe.experts.fp8_copies.forget()
    assert_same(case.step(), followed)
    assert (followed["y"] != before["y"]).any()
    return followed


@pytest.mark.parametrize("name", ["up_weight", "down_weight"])
def test_one_changed_value_is_found_wherever_it_lies(device, name):
    case = fp8_case(fp8_backends(device)[-1], 24, (256, 128, 2, 2))
    results, (_, rows, columns) = as_arrays(case.step()), case.parameters[name].shape
    for turn in range(16):  # Every band of rows, and every place within a thread's 8 x 8.
        where = turn % 2, (turn * 17) % rows, (turn * 41) % columns
        edit_unseen(case, add_one_at(where), name)
        results = assert_followed(case, results)


def test_changes_that_keep_every_sum_are_found(case):
    def swap(first, second):
        def edit(values):
            values[first], values[second] = values[second].copy(), values[first].copy()

        return edit

    def negate_two(values):
        values[1, 4:6, 3] *= -1

    edits = [
        swap(np.s_[1, 4], np.s_[1, 5]),
        swap(np.s_[1, :, :4], np.s_[1, :, 4:8]),
        swap(np.s_[1, :16], np.s_[1, 16:32]),
        swap(np.s_[1], np.s_[2]),
        negate_two,
    ]
    results = as_arrays(case.step())
    for edit in edits:
        edit_unseen(case, edit)
        results = assert_followed(case, results)


def test_only_what_has_changed_is_cast_again(case):
    ids = np.arange(60)[:, None] % 4
    choices = to_tensor(ids), to_tensor(np.ones((60, 1), "float32"))
    case.moe.experts(case.x, *choices)
    copies = case.moe.experts.fp8_copies._made.tensors["Fp8Weights"]
    wiped = copies.numpy()
    wiped[: case.parameters["up_weight"].size] = 0  # They begin with its values.
    copies.copy_(to_tensor(wiped), True)
    edit_unseen(case, lambda values: np.negative(values[2], out=values[2]), "up_weight")
    y = to_float64(case.moe.experts(case.x, *choices))
    assert_array_equal(y.any(1), ids[:, 0] == 2)


def test_training_casts_everything_only_once(reads):
    case = fp8_case(Backend("cpu", "float64"), 60, SMALL)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=case.moe.parameters())
    for _ in range(3):
        check(case, case.step())
        optimizer.step()
    assert reads == ["cast", "search", "search"]


def test_the_backward_copies_are_made_when_first_needed(case, reads):
    case.moe.eval()
    with paddle.no_grad():
        case.moe(case.x)
    check(case, case.step())
    with paddle.no_grad():
        edit_unseen(case, add_one_at(UNSAMPLED))
        case.moe(case.x)
    check(case, case.step())
    assert reads == ["cast", "cast", "search", "search"]


@pytest.mark.parametrize("kept", [False, True])
def test_a_backward_pass_has_its_own_weights_after_a_call_with_others(case, kept):
    def with_other_weights_after(x):
        y = case.moe(x)
        edit_unseen(case, lambda values: np.negative(values, out=values))
        with paddle.no_grad():
            case.moe(x)
        edit_unseen(case, lambda values: np.negative(values, out=values))
        return y

    expected = as_arrays(case.step())
    with keep_fp8_weights(case.moe) if kept else contextlib.nullcontext():
        assert_same(case.step(with_other_weights_after), expected)
        assert_same(case.step(), expected)


def test_two_parameters_that_barely_differ_may_take_turns_while_kept(case):
    experts = case.moe.experts
    first = copy.deepcopy(experts.down_weight)
    edit_unseen(case, add_one_at(UNSAMPLED))
    second, expected = experts.down_weight, to_float64(case.moe(case.x))
    with keep_fp8_weights(case.moe):
        experts.down_weight = first
        y = case.moe(case.x)
        experts.down_weight = second
        case.moe(case.x)
        paddle.autograd.backward([y], [case.y_grad])
        assert_array_equal(to_float64(case.moe(case.x)), expected)
    assert (to_float64(y) != expected).any()


def test_a_layer_may_change_its_type():
    case = fp8_case(Backend("cpu", "float64"), 60, SMALL)
    case.moe(case.x)
    case.moe.to(dtype="float32")
    x = case.x.astype("float32")
    assert_array_equal(case.moe(x).numpy(), copy.deepcopy(case.moe)(x).numpy())


def test_each_stream_makes_its_own(gpu, reads):
    case = fp8_case(fp8_backends("gpu")[0], 60, SMALL)
    expected = as_arrays(case.step())
    with paddle.device.stream_guard(paddle.device.Stream()):
        results = case.step(), case.step()
        paddle.device.synchronize()
    assert_same(results[-1], expected)
    assert reads == ["cast", "cast", "search"]


def test_kept_weights_are_searched_once_and_give_the_same_bits(case, reads):
    expected = as_arrays(case.step())
    with keep_fp8_weights(case.moe):
        assert_same(case.step(lambda x: recompute(case.moe, x, preserve_rng_state=False)), expected)
        with keep_fp8_weights(case.moe.experts):
            assert_same(case.step(), expected)
        assert_same(case.step(), expected)
    with keep_fp8_weights(case.moe):
        case.step()
    case.step()
    assert reads == ["cast", "search", "sample", "sample", "sample", "search", "search"]


def test_kept_weights_are_what_is_multiplied_until_the_block_ends(case):
    with contextlib.suppress(KeyError), keep_fp8_weights(case.moe):
        before = as_arrays(case.step())
        edit_unseen(case, add_one_at(UNSAMPLED))
        assert_same(case.step(), before)
        raise KeyError
    assert_followed(case, before)


def test_kept_weights_follow_a_change_that_a_sample_shows(case):
    with keep_fp8_weights(case.moe):
        before = as_arrays(case.step())
        edit_unseen(case, add_one_at(UNSAMPLED))
        edit_unseen(case, add_one_at(3))
        assert_followed(case, before)


def test_kept_weights_follow_an_optimizer_and_any_load_or_counted_write(tmp_path):
    case = fp8_case(Backend("cpu", "float64"), 60, SMALL)
    optimizer = paddle.optimizer.AdamW(0.01, parameters=case.moe.parameters())
    model = paddle.nn.Sequential(case.moe)

    def load_one_value():
        parallel.save_checkpoint(tmp_path, model)
        state = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
        state["0.experts.down_weight"][UNSAMPLED] += 1
        model.set_state_dict(state)

    def restore_it():
        parallel.load_checkpoint(tmp_path, model)

    @paddle.no_grad()
    def assign_it():
        case.parameters["down_weight"][UNSAMPLED] = 5

    with keep_fp8_weights(model):
        results = as_arrays(case.step())
        for change in (optimizer.step, load_one_value, restore_it, assign_it):
            change()
            results = assert_followed(case, results)


def test_kept_weights_follow_another_parameter_and_a_computed_one():
    case = fp8_case(Backend("cpu", "float64"), 60, SMALL)
    experts = case.moe.experts
    other = copy.deepcopy(experts.down_weight)
    edit_unseen(case, add_one_at(UNSAMPLED))
    expected = to_float64(case.moe(case.x))
    edited, experts.down_weight = experts.down_weight, other
    with keep_fp8_weights(case.moe), paddle.no_grad():
        before = to_float64(case.moe(case.x))
        experts.down_weight = edited
        assert_array_equal(to_float64(case.moe(case.x)), expected)
        del experts.down_weight
        for source, y in ((other, before), (edited, expected)):
            experts.down_weight = source * 1
            assert_array_equal(to_float64(case.moe(case.x)), y)
    assert (before != expected).any()


def test_a_copy_of_a_layer_keeps_nothing(reads):
    moe, x = MoE(*SMALL, precision="fp8"), paddle.ones([2, 128])
    with keep_fp8_weights(moe):
        moe(x)
        twin = copy.deepcopy(moe)
    twin(x), twin(x)
    assert reads == ["cast", "cast", "search"]
    assert moe.state_dict().keys() == MoE(*SMALL).state_dict().keys()


def test_a_cuda_graph_follows_the_weights_and_outlives_the_layers_copies(gpu):
    """A capture fails if anything waits for the device, so this also shows that nothing does."""
    case = fp8_case(fp8_backends("gpu")[0], 300, SMALL, bias=True)
    with keep_fp8_weights(case.moe), captured_step(case) as (graph, results):
        graph.replay()
        before = to_float64(results["y"])
        case.moe.experts.fp8_copies.forget()
        edit_unseen(case, add_one_at(UNSAMPLED))
        graph.replay()
        assert (to_float64(results["y"]) != before).any()
        replayed = as_arrays(results)
        assert_same(case.step(), replayed)
