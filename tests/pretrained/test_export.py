"""What `export_pretrained` writes, refuses and leaves behind."""

import dataclasses
import json
import multiprocessing
import os
import re
import shutil
import signal
import tracemalloc
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from huggingface_hub.errors import EntryNotFoundError
from support.ranks import on_ranks
from support.training import pretend_busy
from tiny_models import (
    BLOCK,
    CONFIGS,
    D_HIDDEN,
    D_MODEL,
    INDEX,
    NUM_EXPERTS,
    assert_same_tensors,
    random_tensors,
    tensors_in,
    values_of,
    write_model,
)

from paddle_moe import MoE, export_pretrained, parallel
from paddle_moe._paddle import arrays
from paddle_moe.dispatch.placement import Placement
from paddle_moe.pretrained.shards import Shards

FP8 = {"quant_method": "fp8", "weight_block_size": [8, 20]}  # Neither divides a matrix.


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def blocks_of(folder, layers=(0, 1), **how):
    return {layer: MoE.from_pretrained(folder, layer, **how) for layer in layers}


def write_fp8(folder, seed=0, **settings):
    """With its scales in other shards than its weights, as published models have some."""
    tensors, random = {}, np.random.default_rng(seed)
    for key, values in random_tensors("deepseek_v3", seed).items():
        tensors[key] = values
        if "_proj" in key:
            tensors[key] = (values * 400).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
            shape = -(-len(values) // 8), -(-values.shape[1] // 20)
            tensors[f"{key}_scale_inv"] = np.exp2(random.integers(-10, -7, shape), dtype="float32")
    return write_model(folder, "deepseek_v3", tensors, 3, quantization_config=FP8 | settings)


def write_mxfp4(folder):
    tensors, random = random_tensors("gpt_oss"), np.random.default_rng(0)
    for key in [key for key in tensors if key.endswith("_proj")]:
        shape = (NUM_EXPERTS, tensors.pop(key).shape[2], D_MODEL // 32)
        tensors[f"{key}_blocks"] = random.integers(0, 256, (*shape, 16), "uint8")
        tensors[f"{key}_scales"] = random.integers(120, 126, shape, "uint8")
    return write_model(folder, "gpt_oss", tensors, 2, quantization_config={"quant_method": "mxfp4"})


def scale_experts(moe, factor):
    for weight in (moe.experts.up_weight, moe.experts.down_weight):
        arrays.write(weight, arrays.read(weight) * factor)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_the_given_block_changes_and_keeps_its_types(tmp_path, family, dtype, device):
    old, new = (random_tensors(family, seed, ml_dtypes.bfloat16) for seed in (1, 2))
    source = write_model(tmp_path / "source", family, old, 3)
    before = files_in(source)
    blocks = blocks_of(write_model(tmp_path / "tuned", family, new), [0], dtype=dtype)
    export_pretrained(blocks, source, tmp_path / "out")
    expected = old | {key: values for key, values in new.items() if key.startswith(BLOCK)}
    assert files_in(tmp_path / "out") == files_in(write_model(tmp_path / "is", family, expected, 3))
    assert files_in(source) == before


def test_other_files_come_along_but_no_old_weights(tmp_path, monkeypatch, capsys):
    """From a folder of links, as the hub's cache is."""
    blobs = write_model(tmp_path / "blobs", "qwen3_moe", num_shards=2)
    write_model(blobs, "qwen3_moe")
    kept = ["tokenizer.json", "templates/tools.jinja"]
    for name in [*kept, "pytorch_model.bin", "original/a.json", "original/a.pth", ".git/HEAD"]:
        (blobs / name).parent.mkdir(exist_ok=True)
        (blobs / name).write_text(name)
    cache = shutil.copytree(blobs, tmp_path / "cache", copy_function=os.symlink)
    before = files_in(blobs)

    def download(_, file):
        if not (cache / file).exists():
            raise EntryNotFoundError(file)
        return cache / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: cache)
    blocks = blocks_of(cache)
    scale_experts(blocks[0], 2)
    for name, source, progress in [("a", cache, True), ("b", "owner/model", False)]:
        export_pretrained(blocks, source, out := tmp_path / "new" / name, progress=progress)
        assert files_in(out).keys() == {"config.json", "model.safetensors", *kept}
        assert all((out / name).read_text() == name for name in kept)
        assert not any(path.is_symlink() for path in out.rglob("*"))
        assert ("Writing blocks: 100%" in capsys.readouterr().err) == progress
    assert files_in(blobs) == before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantised_weights_that_did_not_change_come_back(tmp_path, dtype):
    fp8, mxfp4 = write_fp8(tmp_path / "fp8"), write_mxfp4(tmp_path / "mxfp4")
    export_pretrained(blocks_of(fp8, dtype=dtype), fp8, tmp_path / "a")
    assert files_in(tmp_path / "a") == files_in(fp8)
    blocks = blocks_of(mxfp4, [0], dtype=dtype)
    export_pretrained(blocks, mxfp4, tmp_path / "b")
    back = MoE.from_pretrained(tmp_path / "b", 0, dtype)
    assert_same_tensors(values_of(back), values_of(blocks[0]))


@pytest.mark.parametrize("factor", [0, 1e-4, 1.3, 300])
def test_changed_weights_are_quantised_as_closely_as_the_format_allows(tmp_path, factor):
    sources = [write_fp8(tmp_path / "a"), write_fp8(tmp_path / "b", scale_fmt="ue8m0")]
    for source in [*sources, write_mxfp4(tmp_path / "c")]:
        scale_experts(moe := MoE.from_pretrained(source, 0), factor)
        export_pretrained({0: moe}, source, out := source.with_suffix(".out"))
        wanted, found = (
            each.experts.up_weight.numpy() for each in (moe, MoE.from_pretrained(out, 0))
        )
        if source in sources:  # Half a step of three bits, or of the smallest number.
            allowed = np.abs(wanted) / 16 + np.abs(wanted).max() / 28 / 2**10
        else:  # Half the step from 4 to 6, in a block that reaches at least 4.
            allowed = np.abs(wanted).max(1, keepdims=True) / 4
        assert (np.abs(found - wanted) <= allowed).all(), source
    for key, scales in tensors_in(tmp_path / "b.out", "_scale_inv").items():
        assert (np.frexp(scales)[0] == 0.5).all(), key


@pytest.mark.parametrize("write", [write_fp8, write_mxfp4])
def test_a_quantised_model_can_be_written_in_bfloat16(tmp_path, write):
    source, out = write(tmp_path / "source"), tmp_path / "out"
    blocks = blocks_of(source, dtype="bfloat16")
    scale_experts(blocks[0], 1.3)
    export_pretrained({0: blocks[0]}, source, out, dequantize=True)
    for layer, moe in blocks_of(out, dtype="bfloat16").items():
        assert_same_tensors(values_of(moe), values_of(blocks[layer]))
    tensors, index = tensors_in(out), json.loads((out / INDEX).read_text())
    assert {t.dtype.name for t in tensors.values()} == {"bfloat16", "float32", "int64"}
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert {path.stat().st_mode for path in out.iterdir()} == {(source / INDEX).stat().st_mode}


@pytest.mark.parametrize(("dequantize", "num_shards_held"), [(False, 0.6), (True, 1.5)])
def test_at_most_one_shard_is_in_memory(tmp_path, dequantize, num_shards_held, monkeypatch):
    monkeypatch.setattr("paddle_moe.pretrained.copying._CHUNK_BYTES", 2**20)
    shard_bytes = 2**23
    large = {f"large.{i}": np.zeros(shard_bytes, "uint8") for i in range(4)}
    source = write_model(tmp_path / "source", "qwen3_moe", large | random_tensors("qwen3_moe"), 4)
    blocks = blocks_of(source)
    tracemalloc.start()
    try:
        export_pretrained(blocks, source, tmp_path / "out", dequantize=dequantize)
        assert tracemalloc.get_traced_memory()[1] < num_shards_held * shard_bytes
    finally:
        tracemalloc.stop()


def test_a_block_that_the_files_cannot_describe_is_refused(tmp_path):
    source, out = write_model(tmp_path / "source", "qwen3_moe"), tmp_path / "out"

    def new(d_hidden=D_HIDDEN, num_experts=NUM_EXPERTS, top_k=2, **more):
        return MoE(D_MODEL, d_hidden, num_experts, top_k, **more)

    def with_options(**changes):
        moe = new()
        moe.router.options = dataclasses.replace(moe.router.options, **changes)
        return moe

    adapted = new()
    adapted.experts.adapter = paddle.nn.Linear(2, 2)
    with paddle.LazyGuard():
        lazy = new()
    for blocks, kind, message in [
        ([new()], TypeError, "blocks must be a dict"),
        ({}, ValueError, "blocks is empty"),
        ({"0": new()}, TypeError, "layer must be an integer"),
        ({2: new()}, ValueError, "layer 2 is out of range"),
        ({0: paddle.nn.Linear(2, 2)}, TypeError, r"blocks\[0\] must be an MoE"),
        ({0: new(experts=lambda _: paddle.nn.ReLU())}, TypeError, "built-in .* ExpertList"),
        ({0: new(top_k=3)}, ValueError, "has top_k = 3, but layer 0 of .* has 2"),
        ({0: new(num_experts=4)}, ValueError, "has num_experts = 4"),
        ({0: new(activation="geglu")}, ValueError, "has activation = 'geglu'"),
        ({0: new(d_hidden=8)}, ValueError, r"should have \[8, 32\] to take blocks\[0\]"),
        ({0: new(bias=True)}, ValueError, "has experts.up_bias, for which .* no place"),
        ({0: with_options(renormalize=False)}, ValueError, "has renormalize = False"),
        ({0: with_options(scale=2.0)}, ValueError, "has scale = 2.0"),
        ({0: with_options(selection_bias=True)}, ValueError, "has router.selection_bias"),
        ({0: adapted}, ValueError, "has experts.adapter.weight"),
        ({0: lazy}, ValueError, "has no values"),
    ]:
        with pytest.raises(kind, match=message):
            export_pretrained(blocks, source, out)
        assert not out.exists()
    qwen2 = write_model(tmp_path / "qwen2", "qwen2_moe")
    with pytest.raises(ValueError, match=r"lacks shared\.expert\.up_weight"):
        export_pretrained({0: with_options(renormalize=False)}, qwen2, out)
    export_pretrained({0: with_options(balance_loss=0.01, jitter=0.1)}, source, tmp_path / "new")


def test_no_file_is_overwritten(tmp_path):
    source = write_model(tmp_path / "source", "qwen3_moe")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("mine")
    blocks, before = blocks_of(source), sorted(tmp_path.rglob("*"))
    for folder, kind, message in [
        (source, ValueError, "outside the source"),
        (tmp_path / "link/inner", ValueError, "outside the source"),
        (tmp_path, FileExistsError, "new or empty"),
        (tmp_path / "used", FileExistsError, "new or empty, but .* has notes.txt"),
        (tmp_path / "used/notes.txt", FileExistsError, "notes.txt"),
    ]:
        with pytest.raises(kind, match=message):
            export_pretrained(blocks, source, folder)
        assert sorted(tmp_path.rglob("*")) == before


def test_a_failed_export_leaves_nothing(tmp_path):
    half = write_model(tmp_path / "half", "qwen3_moe", random_tensors("qwen3_moe", 0, "float16"))
    (out := tmp_path / "out").mkdir()
    for source, factor, message in [
        (half, 1e6, "too large for float16"),
        (write_fp8(tmp_path / "fp8"), np.nan, "not finite"),
    ]:
        scale_experts((blocks := blocks_of(source))[1], factor)
        for folder in (out, tmp_path / "new"):
            with pytest.raises(ValueError, match=message):
                export_pretrained(blocks, source, folder)
        assert list(out.iterdir()) == []
        assert not (tmp_path / "new").exists()


def export_and_be_killed(source, folder):
    Shards.overwrite = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    export_pretrained(blocks_of(source), source, folder)


def test_a_killed_export_does_not_load(tmp_path):
    source, out = write_model(tmp_path / "source", "qwen3_moe"), tmp_path / "out"
    method = "spawn" if paddle.device.cuda.device_count() else "forkserver"
    process = multiprocessing.get_context(method).Process(
        target=export_and_be_killed, args=(source, out), daemon=True
    )
    process.start()
    process.join(200)
    assert process.exitcode == -signal.SIGKILL
    assert list(out.rglob("*.safetensors"))
    assert not list(out.rglob("config.json"))
    with pytest.raises(FileExistsError, match=r"was killed; if it was, remove .*unfinished"):
        export_pretrained(blocks_of(source), source, out)
    assert list(out.rglob("*.safetensors"))


def export_from_ranks(root):
    world = dist.init_parallel_env()
    rank, errors = world.rank, []
    for name in ("plain", "stacked", "fp8"):
        source, spread = root / name, blocks_of(root / f"{name}-tuned", ep_group=world)
        export_pretrained(spread, source, root / f"{name}-spread")
    export_pretrained(spread, source, root / "expanded-spread", dequantize=True)

    # As in a pipeline: ranks 0 and 2 hold copies of one layer, and rank 1 the other.
    source, tuned = root / "stacked", root / "stacked-tuned"
    export_pretrained(blocks_of(tuned, [rank % 2]), source, root / "stacked-stages")

    uneven = blocks_of(tuned)
    for moe in uneven.values():
        shares = [range(5, 6), range(0, 5, 2), range(1, 5, 2)]
        moe.experts.placement = Placement(spread[0].experts.placement.ranks, shares)
        for name, parameter in list(moe.experts.named_parameters()):
            values = arrays.read(parameter)[list(shares[rank])]
            setattr(moe.experts, name, moe.create_parameter(values.shape))
            arrays.write(getattr(moe.experts, name), values)
    export_pretrained(uneven, source, root / "stacked-uneven")

    moved = blocks_of(tuned, ep_group=world)
    for moe in moved.values():
        parallel.add_spares(moe, 2).eval()
        pretend_busy(moe, 4)
        assert parallel.rebalance(moe, None)["experts"].moved > 0
    export_pretrained(moved, source, root / "stacked-moved")

    damaged = blocks_of(root / "fp8", ep_group=world)
    scale_experts(damaged[0], np.nan if rank == 2 else 1)
    for arguments in [
        ({} if rank == 1 else uneven, source, root / "failed"),
        (uneven, source, root / ("elsewhere" if rank == 1 else "failed")),
        (uneven, source, None if rank == 1 else root / "failed"),
        (uneven, tuned if rank == 1 else source, root / "failed"),
        (damaged, root / "fp8", root / "failed"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            export_pretrained(*arguments)
        errors.append(str(caught.value))
    return errors


def test_ranks_write_what_one_process_would_or_all_raise(tmp_path):
    for name, family in [("plain", "qwen2_moe"), ("stacked", "gpt_oss")]:
        write_model(tmp_path / name, family, num_shards=2)
        write_model(tmp_path / f"{name}-tuned", family, random_tensors(family, 1))
    write_fp8(tmp_path / "fp8")
    write_fp8(tmp_path / "fp8-tuned", 1)
    all_errors = on_ranks(3, export_from_ranks, tmp_path)

    for name, exports in [
        ("plain", ["plain-spread"]),
        ("stacked", ["stacked-spread", "stacked-stages", "stacked-uneven", "stacked-moved"]),
        ("fp8", ["fp8-spread"]),
        ("fp8", ["expanded-spread"]),
    ]:
        blocks, alone = blocks_of(tmp_path / f"{name}-tuned"), tmp_path / f"{exports[0]}-alone"
        export_pretrained(blocks, tmp_path / name, alone, dequantize="expanded" in exports[0])
        assert files_in(alone) != files_in(tmp_path / name)
        for export in exports:
            assert files_in(tmp_path / export) == files_in(alone), export
    causes = ["no rank gave expert 0", "all ranks share", "must be a path", "differs", "not finite"]
    for errors in all_errors:
        assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors
    assert not (tmp_path / "failed").exists()
    assert not (tmp_path / "elsewhere").exists()


def test_the_example_in_the_documentation_runs(tmp_path, monkeypatch):
    """On a folder that has the name of its model."""
    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text("utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    source = Path(re.search('source = "(.*)"', example)[1])
    source.parent.mkdir()
    write_model(source, "qwen3_moe")
    exec(example, names := {})
    assert_same_tensors(values_of(MoE.from_pretrained("tuned", 1)), values_of(names["moe"]))
