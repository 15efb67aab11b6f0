"""A checkpoint's folder: damage, killed saves, rival saves, and other people's files."""

import json
import os
import re
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
from support.checkpoints import assert_refused, assert_same_state, new_layer, state_of
from support.ranks import on_ranks

from paddle_moe import MoE
from paddle_moe.parallel import CheckpointError, load_checkpoint, save_checkpoint
from paddle_moe.parallel.checkpoint import files, save
from paddle_moe.parallel.checkpoint import folder as folders
from paddle_moe.parallel.checkpoint.pieces import Piece

VERSION_ONE = Path(__file__).with_name("checkpoint_v1")


def edit_manifest(folder, edit):
    path = folder / "checkpoint.json"
    edit(fields := json.loads(path.read_text()))
    path.write_text(json.dumps(fields))


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def edited(**changes):
    return lambda folder, _: edit_manifest(folder, lambda fields: fields.update(changes))


DAMAGE = {
    "rank-0.safetensors has 100 bytes": lambda _, shard: os.truncate(shard, 100),
    "rank-0.safetensors is damaged": lambda _, shard: flip(shard, 8),
    "is damaged: the checksum of optimizer/": lambda _, shard: flip(shard, -1),
    "checkpoint.json: [Errno 2]": lambda folder, _: (folder / "checkpoint.json").unlink(),
    "cannot read": lambda folder, _: os.truncate(folder / "checkpoint.json", 50),
    "is not the manifest": edited(format="other"),
    "format version 4": edited(version=4),
    "checkpoint.json is damaged: its checksum": edited(extra=7),
    "its checksum is wrong": edited(version=1),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(tmp_path, message):
    save_checkpoint(tmp_path, *new_layer())
    DAMAGE[message](tmp_path, *tmp_path.glob("*/*.safetensors"))
    assert_refused(re.escape(message), tmp_path, *new_layer(seed=1))


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    saved, loaded = (paddle.nn.Linear(2, 2) for _ in range(2))
    save_checkpoint(tmp_path, saved, extra=12)
    for path in (tmp_path / "checkpoint.json", *tmp_path.glob("*/*.safetensors")):
        for position in range(path.stat().st_size):
            flip(path, position)
            try:
                assert load_checkpoint(tmp_path, loaded) == 12
                assert_same_state(state_of(loaded), state_of(saved))
            except CheckpointError:
                pass
            flip(path, position)
    assert load_checkpoint(tmp_path, loaded) == 12


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda pieces: pieces.pop(), "up_weight is not whole: no piece holds 1 to 2 along axis 0"),
        (lambda pieces: pieces.clear(), "up_weight is not whole"),
        (lambda pieces: pieces[1].update(stop=3), "a piece lies outside it"),
        (lambda pieces: pieces[1].update(axis=1), "not cut along one of its axes"),
        (lambda pieces: pieces[0].update(stop=2), r"its part of \S*up_weight has shape"),
        (lambda pieces: pieces[0].update(shard="../other"), "it lacks '../other'"),
        (lambda pieces: pieces[0].pop("start"), "it lacks 'start'"),
    ],
)
def test_a_manifest_without_a_checksum_must_still_cover_each_tensor(tmp_path, edit, message):
    shutil.copytree(VERSION_ONE, tmp_path, dirs_exist_ok=True)
    edit_manifest(tmp_path, lambda fields: edit(fields["tensors"]["model/experts.up_weight"]))
    assert_refused(message, tmp_path, MoE(2, 1, 2, 1, "relu"))


def test_a_piece_is_read_from_its_own_blocks_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 3 * 4 * 4)
    layer = paddle.nn.Linear(8, 4, bias_attr=False)
    save_checkpoint(tmp_path, layer)
    flip(*tmp_path.glob("*/*.safetensors"), -1)
    with files.Reader(tmp_path) as reader:
        part = reader.read("model/weight", Piece((8, 4), 0, 2, 6))
        np.testing.assert_array_equal(part, layer.weight.numpy()[2:6])
        with pytest.raises(CheckpointError, match="checksum"):
            reader.read("model/weight", Piece((8, 4), 0, 5, 7))


def save_and_die(folder, victim):
    """The save gets as far as `victim`, which ends the process on the spot."""
    moe, optimizer = new_layer(seed=1)
    owner, name = {
        "shard": (files, "flush"),
        "manifest": (Path, "replace"),
        "clean-up": (folders, "_remove_shards"),
    }[victim]
    setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), 9))
    save_checkpoint(folder, moe, optimizer, extra="new")


@pytest.mark.parametrize(("victim", "survivor"), [("shard", 0), ("manifest", 0), ("clean-up", 1)])
def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch, victim, survivor):
    save_checkpoint(tmp_path, *new_layer(seed=0), extra="old")
    with pytest.raises(AssertionError, match=r"exit codes \[-9\]"):
        on_ranks(1, save_and_die, tmp_path, victim)
    moe, optimizer = new_layer(seed=2)
    assert load_checkpoint(tmp_path, moe, optimizer) == ["old", "new"][survivor]
    assert_same_state(state_of(moe), state_of(new_layer(seed=survivor)[0]))
    assert len(list(tmp_path.glob("shards-*"))) == 2

    def write_to_a_full_disk(*_):
        raise OSError(f"no room beside {len(list(tmp_path.glob('shards-*')))} folders")

    # The remains go before the next save writes, and its own go when it fails.
    monkeypatch.setattr(files, "save_file", write_to_a_full_disk)
    with pytest.raises(CheckpointError, match="no room beside 2 folders"):
        save_checkpoint(tmp_path, moe)
    assert len(list(tmp_path.glob("shards-*"))) == 1
    assert load_checkpoint(tmp_path, moe) == ["old", "new"][survivor]


def test_a_save_waits_for_another_but_not_for_good(tmp_path, monkeypatch):
    moe, written, go_on = new_layer()[0], threading.Event(), threading.Event()

    def slow_commit(folder, manifest):
        if manifest.state["extra"] == "first":
            written.set()
            go_on.wait(60)
        folders.commit(folder, manifest)

    monkeypatch.setattr(save, "commit", slow_commit)
    first = threading.Thread(target=lambda: save_checkpoint(tmp_path, moe, extra="first"))
    first.start()
    assert written.wait(60)
    with monkeypatch.context() as hurried:
        hurried.setattr(folders, "PATIENCE_SECONDS", 0.1)
        with pytest.raises(CheckpointError, match="another save has held"):
            save_checkpoint(tmp_path, moe, extra="hurried")
    threading.Timer(0.2, go_on.set).start()
    save_checkpoint(tmp_path, moe, extra="second")
    first.join()
    assert load_checkpoint(tmp_path, moe) == "second"


@pytest.mark.parametrize("content", ['{"step": 3}', "[1]", "not JSON", ""])
def test_a_manifest_that_is_not_ours_is_kept(tmp_path, content):
    (tmp_path / "checkpoint.json").write_text(content)
    with pytest.raises(CheckpointError, match="a save would replace it"):
        save_checkpoint(tmp_path, new_layer()[0])
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_a_save_over_a_cut_checkpoint_removes_only_its_files(tmp_path):
    folder, elsewhere = tmp_path / "saves", tmp_path / "elsewhere"
    shutil.copytree(VERSION_ONE, folder)
    os.truncate(folder / "checkpoint.json", 60)
    (old,) = folder.glob("shards-*")
    (old / ".tmpAb12Cd").touch()
    elsewhere.mkdir()
    (folder / f"shards-{'0' * 32}").symlink_to(elsewhere)
    others = [folder / "checkpoint.json.partial", old / "notes", elsewhere / "rank-0.safetensors"]
    for path in others:
        path.write_text("mine")
    save_checkpoint(folder, moe := new_layer()[0], extra="new")
    assert [path.read_text() for path in others] == ["mine"] * 3
    assert os.listdir(old) == ["notes"]
    assert load_checkpoint(folder, moe) == "new"


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_every_file_follows_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        save_checkpoint(tmp_path, new_layer()[0])
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}
