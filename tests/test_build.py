"""Choosing, stamping, caching and shipping the library."""

import dataclasses
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import paddle
import pytest

from paddle_moe.build import cache, recipe
from paddle_moe.build.target import SOURCES, BuildError, Paddle, Target, target_for
from paddle_moe.ops.library import native

ROOT = Path(__file__).parents[1]
INSTALLED = Paddle.at(Path(paddle.__file__).parent)
WITH_CUDA = Paddle(Path("/paddle"), "3.0.0", "abcdef", "12.6")
WITHOUT_CUDA = dataclasses.replace(WITH_CUDA, cuda=None)


def test_the_library_records_its_paddle():
    assert native.built_for.startswith(f"paddle{paddle.__version__}-{paddle.version.commit[:8]}-")


@pytest.mark.parametrize(
    ("listed", "cards", "archs"),
    [
        ("", (), (80, 90)),
        ("", (86, 86), (86,)),
        ("", (70, 90), (90,)),
        ("8.0;9.0a", (), (80, 90)),
        ("75, sm_100", (90,), (75, 90, 100)),
    ],
)
def test_architectures(monkeypatch, listed, cards, archs):
    monkeypatch.setenv("PADDLE_MOE_CUDA_ARCHS", listed)
    assert target_for(WITH_CUDA, cards).archs == archs
    assert target_for(WITHOUT_CUDA, cards).archs == ()


@pytest.mark.parametrize("listed", ["hopper", "70", "9"])
def test_bad_architectures_are_named(monkeypatch, listed):
    monkeypatch.setenv("PADDLE_MOE_CUDA_ARCHS", listed)
    with pytest.raises(BuildError, match=f"PADDLE_MOE_CUDA_ARCHS.*'{listed}'"):
        target_for(WITH_CUDA)


def test_a_library_serves_only_its_own_paddle_and_cards(tmp_path):
    library = tmp_path / Target(WITH_CUDA, (80, 90)).library_name()
    library.touch()
    assert Target(WITH_CUDA, (90,)).find_library(tmp_path) == library
    assert Target(WITH_CUDA, (86, 90)).find_library(tmp_path) is None
    assert Target(WITHOUT_CUDA).find_library(tmp_path) is None
    for change in ({"version": "3.0.1"}, {"commit": "123456"}, {"cuda": "12.9"}):
        other = dataclasses.replace(WITH_CUDA, **change)
        assert Target(other, (90,)).find_library(tmp_path) is None


def test_a_mismatch_builds_once_with_a_message(tmp_path, monkeypatch, capfd):
    def quick_recipe(target, ninja):
        ninja.rule("stamp", f"echo {target.name} > $out")
        ninja.build(recipe.LIBRARY, "stamp")

    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "write_recipe", quick_recipe)
    target = Target(WITHOUT_CUDA)
    library = cache.library_for(target)
    assert library.read_text().strip() == target.name
    assert "building operators" in capfd.readouterr().err
    assert cache.library_for(target) == library
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "without no-such-compiler: install a C"),
        ("CXX", "false", "failed; the compiler's report"),
        ("CUDA_HOME", "/no/toolkit", "without /no/toolkit/bin/nvcc: install the CUDA toolkit"),
    ],
)
def test_a_failed_build_says_why_and_leaves_nothing(
    tmp_path, monkeypatch, variable, value, message
):
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path))
    monkeypatch.setenv(variable, value)
    target = Target(WITH_CUDA, (90,)) if variable == "CUDA_HOME" else Target(WITHOUT_CUDA)
    with pytest.raises(BuildError, match=message):
        cache.library_for(target)
    assert not list(tmp_path.glob("*.so"))


def test_a_folder_that_is_not_paddle(tmp_path):
    with pytest.raises(BuildError, match="is not a Paddle package folder"):
        Paddle.at(tmp_path)


def test_a_wheel_built_ahead_ships_its_sources_and_needs_no_compiler(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "cache", "*.so")
    )
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, source]
    subprocess.run(pip, env=os.environ | {"PADDLE_MOE_PADDLE_DIR": str(INSTALLED.root)}, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
    shipped = site / "paddle_moe/custom_ops"
    assert all((shipped / path.relative_to(SOURCES)).exists() for path in SOURCES.rglob("*"))

    script = "import paddle_moe.ops.library as library; print(library.native.__file__)"
    bare = {"PYTHONPATH": str(site), "CXX": "false", "PADDLE_MOE_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-c", script]
    origin = subprocess.check_output(command, env=os.environ | bare, cwd=tmp_path, text=True)
    assert Path(origin.strip()).parent == site / "paddle_moe/lib"


def test_a_gpu_that_paddle_cannot_drive_gets_install_commands(tmp_path, monkeypatch):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 9.0\n")
    driver.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    command = [sys.executable, ROOT / "tools/ensure_paddle.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "pip install paddlepaddle-gpu -i" in result.stderr
