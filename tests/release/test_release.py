"""Programs and files from the release b753c4c keep working."""

import dataclasses
import json
import pkgutil
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import recording
from paddle import inference
from support import Backend, Case, assert_close
from support.ranks import on_ranks

RELEASE = Path(__file__).with_name("b753c4c")
# Paddle 3 reads the programs of Paddle 2.6, but not the other way round.
EXPORTS = [RELEASE / name for name in ("paddle-2.6", "paddle-3.3") if name <= recording.PADDLE]


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text("utf-8"))


def assert_takes_the_same_calls(now, then, name):
    by_position = [p for p in then if p[0] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(by_position)] == by_position, name
    assert all(parameter in now for parameter in then), name
    added = [p for p in now if p not in then and not p[0].startswith("VAR_")]
    assert all(default is not None for _, _, default in added), name


@pytest.mark.parametrize(("name", "then"), recorded("exported_names").items())
def test_an_exported_name_keeps_its_signature_and_its_old_module(name, then):
    value = pkgutil.resolve_name(name)
    now = recording.describe(value)
    assert now.keys() == then.keys()
    if "defined in" in then:
        assert pkgutil.resolve_name(then["defined in"]) is value
    assert_takes_the_same_calls(now.get("parameters", []), then.get("parameters", []), name)
    for member, parameters in then.get("members", {}).items():
        found = getattr(value, member)
        if parameters is not None:
            assert_takes_the_same_calls(recording.parameters_of(found), parameters, member)


@pytest.mark.parametrize("part", ["command_flags", "attributes"])
def test_nothing_public_has_gone(part):
    now = getattr(recording, part)()
    for name, then in recorded(part).items():
        assert set(then) <= set(now[name]), name


@pytest.mark.parametrize("part", ["state_dicts", "operator_arguments"])
def test_what_files_hold_is_unchanged(part):
    assert getattr(recording, part)() == recorded(part)


def assert_loads(path, rank=0):
    model = paddle.jit.load(str(path))
    # Paddle 2.6 would differentiate a loaded program's integer results too.
    trains = not paddle.__version__.startswith("2.")
    model.train() if trains else model.eval()
    expected = json.loads(path.with_suffix(".results").read_text())
    for name, values in recording.results(model, rank, trains).items():
        assert_close(np.array(values), np.array(expected[name]), 1e-5, name)


@pytest.mark.parametrize("folder", EXPORTS, ids=lambda folder: folder.name)
def test_an_exported_model_runs_in_inference(folder, device):
    (program,) = [*folder.glob("alone.json"), *folder.glob("alone.pdmodel")]
    config = inference.Config(str(program), str(folder / "alone.pdiparams"))
    config.disable_glog_info()
    if device == "gpu":
        config.enable_use_gpu(64, 0)
    predictor = inference.create_predictor(config)
    for name, values in zip(("x", "mask"), recording.inputs(), strict=True):
        predictor.get_input_handle(name).copy_from_cpu(values)
    predictor.run()
    y, integers = (predictor.get_output_handle(name) for name in predictor.get_output_names())
    expected = json.loads((folder / "alone.results").read_text())
    assert_close(y.copy_to_cpu(), np.array(expected["y"]), 1e-5)
    assert integers.copy_to_cpu().tolist() == expected["integers"]


def own_exports():
    if not (RELEASE / recording.PADDLE).is_dir():
        pytest.skip(f"nothing was recorded on {recording.PADDLE}")
    return RELEASE / recording.PADDLE


def test_an_exported_model_loads_and_differentiates():
    assert_loads(own_exports() / "alone")


def load_spread(folder):
    dist.init_parallel_env()
    assert_loads(folder / f"spread-{dist.get_rank()}", dist.get_rank())


def test_an_exported_model_with_spread_experts_loads():
    on_ranks(2, load_spread, own_exports(), phased=False)


def test_a_seeded_run_repeats_its_losses():
    """Exactly, on a kind of processor that recorded them.

    Others round differently, which within a few steps changes a token's experts and all after it.
    """
    recorded = json.loads((own_exports() / "curves.json").read_text())
    here = [then["losses"] for then in recorded if then["machine"] == recording.machine()]
    losses = recording.loss_curves()
    assert here in ([], [losses])
    for then in recorded:
        for name, curve in then["losses"].items():
            np.testing.assert_allclose(losses[name][:4], curve[:4], 1e-4, err_msg=name)


def test_replacing_a_routers_options_takes_effect():
    case = Case(Backend("cpu", "float32"))
    case.check(case.step())
    router = case.moe.router
    router.options = dataclasses.replace(router.options, balance_loss=8.0, renormalize=False)
    case.check(case.step(), case.expected(aux_grad=1.0, balance_weight=8.0, renormalize=False))
