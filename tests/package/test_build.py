"""Choosing, stamping, caching and shipping the library."""

import dataclasses
import io
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import ninja
import paddle
import pytest

from paddle_moe.build import cache, recipe
from paddle_moe.build.target import SOURCES, BuildError, Paddle, Target, target_for
from paddle_moe.ops.library import native

ROOT = Path(__file__).parents[2]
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
    def quick_recipe(target, writer):
        writer.rule("stamp", f"echo {target.name} > $out")
        writer.build(recipe.LIBRARY, "stamp")

    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setattr(cache, "write_recipe", quick_recipe)
    target = Target(WITHOUT_CUDA)
    library = cache.library_for(target)
    assert library.read_text().strip() == target.name
    assert "building operators" in capfd.readouterr().err
    assert cache.library_for(target) == library
    assert not capfd.readouterr().err


SLOW_BUILD = """
import sys, types
from pathlib import Path
sys.modules["paddle_moe"] = types.ModuleType("paddle_moe")  # Spares the import of Paddle.
sys.modules["paddle_moe"].__path__ = [sys.argv[1]]
from paddle_moe.build import cache, recipe, target

def slow_recipe(_, ninja):
    ninja.rule("slow", "echo begun >> ../../starts; echo half > $out; sleep 2; echo whole >> $out")
    ninja.build(recipe.LIBRARY, "slow")

cache.write_recipe = slow_recipe
print(cache.library_for(target.Target(target.Paddle(Path(), "3.0.0", "abc", None))).read_text())
"""


def start_build(cache_folder):
    command = [sys.executable, "-c", SLOW_BUILD, ROOT / "paddle_moe"]
    environment = os.environ | {"PADDLE_MOE_CACHE": str(cache_folder)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_sixteen_processes_at_once_build_once(tmp_path):
    builders = [start_build(tmp_path) for _ in range(16)]
    assert {builder.communicate(timeout=120)[0] for builder in builders} == {"half\nwhole\n\n"}
    assert (tmp_path / "starts").read_text() == "begun\n"


def test_a_build_killed_midway_leaves_no_library_and_the_next_is_whole(tmp_path):
    builder = start_build(tmp_path)
    while not (tmp_path / "starts").exists():
        assert builder.poll() is None
        time.sleep(0.01)
    builder.kill()
    builder.wait()
    assert not list(tmp_path.glob("*.so"))
    assert start_build(tmp_path).communicate(timeout=120)[0] == "half\nwhole\n\n"


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(BuildError, match="set PADDLE_MOE_CACHE to a writable folder"):
        cache.library_for(Target(WITHOUT_CUDA))


@pytest.mark.parametrize(
    ("release", "has_wgmma"), [("12.0", False), ("12.1", True), ("13.0", True)]
)
def test_an_older_toolkit_builds_only_the_portable_kernels(
    tmp_path, monkeypatch, release, has_wgmma
):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    recipe.write_recipe(Target(WITH_CUDA, (90,)), ninja.Writer(plan := io.StringIO()))
    assert ("kernels/sm90" in plan.getvalue()) == has_wgmma
    assert "kernels/portable" in plan.getvalue()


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
