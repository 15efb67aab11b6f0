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

from paddle_moe.build import ahead, cache, recipe
from paddle_moe.build.target import SOURCES, BuildError, Paddle, Release, Target, target_for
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
        ("", (), ()),
        ("", (70,), ()),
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


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache and a quick recipe. It lists the targets that have been built."""
    targets = []

    def quick_recipe(target, writer):
        targets.append(target)
        writer.rule("compile", f"echo {target.name} > $out")
        writer.rule("link", "cat $in > $out")
        writer.build("part.o", "compile")
        writer.build(recipe.LIBRARY, "link", "part.o")

    monkeypatch.setenv("PADDLE_MOE_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PADDLE_MOE_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(cache, "write_recipe", quick_recipe)
    monkeypatch.setattr(cache, "PREBUILT", tmp_path / "lib")
    return targets


def install_toolkit(release):
    """Put an nvcc that only answers questions into CUDA_HOME, or with None take it away."""
    nvcc = Path(os.environ["CUDA_HOME"], "bin", "nvcc")
    nvcc.parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(f"#!/bin/sh\necho Cuda tools, release {release} sm_80 sm_86 sm_90\n")
    nvcc.chmod(0o755 if release else 0o644)


def test_a_library_serves_only_its_own_paddle_and_cards(builds):
    install_toolkit("12.6")
    library = cache.library_for(Target(WITH_CUDA, (80, 90)))
    assert cache.library_for(Target(WITH_CUDA, (90,))) == library
    assert cache.library_for(Target(WITH_CUDA)) == library
    assert cache.library_for(Target(WITH_CUDA, (86, 90))) != library
    assert cache.library_for(Target(WITHOUT_CUDA)) != library
    for change in ({"version": "3.0.1"}, {"commit": "123456"}, {"cuda": "12.9"}):
        other = dataclasses.replace(WITH_CUDA, **change)
        assert cache.library_for(Target(other, (90,))) != library
    assert len(builds) == 6


def test_a_mismatch_builds_once_with_a_message(builds, capfd):
    target = Target(WITHOUT_CUDA)
    library = cache.library_for(target)
    assert library.read_text().strip() == target.name
    assert "building operators" in capfd.readouterr().err
    assert cache.library_for(target) == library
    assert not capfd.readouterr().err


@pytest.mark.parametrize("keep", [0, 5, None], ids=["emptied", "cut", "zeroed"])
@pytest.mark.parametrize("also", ["nothing", recipe.LIBRARY, "part.o", "checksums.json"])
def test_a_damaged_library_is_built_again_from_whole_parts(builds, capfd, keep, also):
    library = cache.library_for(Target(WITHOUT_CUDA))
    whole = library.read_bytes()
    for path in (library, *library.parent.rglob(also)):
        times = path.stat()
        path.write_bytes(bytes(times.st_size) if keep is None else path.read_bytes()[:keep])
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    capfd.readouterr()
    assert cache.library_for(Target(WITHOUT_CUDA)).read_bytes() == whole
    said = capfd.readouterr().err
    assert f"{library} is damaged" in said
    assert ("> part.o" in said) == (also in ("part.o", "checksums.json"))


def test_a_shipped_library_comes_first_unless_it_is_damaged(builds):
    install_toolkit("12.4")
    target = Target(WITH_CUDA, (90,))
    cache.PREBUILT.mkdir()
    shipped = Path(shutil.move(cache.library_for(target), cache.PREBUILT))
    install_toolkit("12.6")
    assert cache.library_for(target) == shipped
    os.truncate(shipped, 5)
    assert cache.library_for(target).parent == cache.cache_folder()


def test_each_toolkit_gets_a_library_and_objects_of_its_own(builds):
    for release in ("12.0", "12.6", "12.0"):
        install_toolkit(release)
        library = cache.library_for(Target(WITH_CUDA, (90,)))
        assert f"-nvcc{release}-" in library.name
        assert f"-nvcc{release}-" in library.read_text()
    assert len(builds) == 2


@pytest.mark.parametrize("toolkit_there", [None, "11.8", "13.0"])
def test_a_carried_cache_serves_a_machine_that_cannot_build(builds, toolkit_there):
    target = Target(WITH_CUDA, (90,))
    for release in ("12.0", "12.6", "13.0"):
        install_toolkit(release)
        cache.library_for(target)
    install_toolkit(toolkit_there)
    assert "-nvcc12.6-" in cache.library_for(target, driver=Release(12, 8)).name
    assert len(builds) == 3


@pytest.mark.parametrize(
    ("release", "arch", "message"),
    [
        ("13.0", 90, "of CUDA 13.0, but the driver supports only CUDA 12.4.*a CUDA 12 toolkit"),
        ("12.4", 120, "of CUDA 12.4, which cannot compile for sm_120"),
        ("11.8", 90, "of CUDA 11.8, which is too old"),
    ],
)
def test_a_toolkit_that_does_not_fit_is_named_before_the_build(builds, release, arch, message):
    install_toolkit(release)
    with pytest.raises(BuildError, match=message):
        cache.library_for(Target(WITH_CUDA, (arch,)), driver=Release(12, 4))
    assert not builds


def test_a_newer_minor_release_builds_with_a_note(builds, capfd):
    install_toolkit("12.10")
    assert cache.library_for(Target(WITH_CUDA, (90,)), driver=Release(12, 4)).exists()
    assert "the toolkit is of CUDA 12.10, and the driver of 12.4" in capfd.readouterr().err


def test_the_drivers_release_is_read_from_its_library(tmp_path):
    code = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }'
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=code, text=True, check=True)
    script = BARE_PACKAGE + "import paddle_moe.build.toolkit as t; print(t.driver_release())"
    command = [sys.executable, "-c", script, ROOT / "paddle_moe"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert subprocess.check_output(command, env=environment, text=True) == "12.4\n"


def test_a_gpu_paddle_without_a_card_needs_no_toolkit(builds):
    assert cache.library_for(target_for(WITH_CUDA)) == ahead.library_to_ship(WITH_CUDA)
    recipe.write_recipe(*builds, ninja.Writer(plan := io.StringIO()))
    assert "CUDA" not in plan.getvalue()
    with pytest.raises(BuildError, match="install the CUDA toolkit"):
        cache.library_for(target_for(WITH_CUDA, cards=(90,)))
    install_toolkit("12.6")
    assert "-sm80-sm90-" in ahead.library_to_ship(WITH_CUDA).name


BARE_PACKAGE = """
import sys, types
from pathlib import Path
sys.modules["paddle_moe"] = types.ModuleType("paddle_moe")  # Spares the import of Paddle.
sys.modules["paddle_moe"].__path__ = [sys.argv[1]]
"""
SLOW_BUILD = """
from paddle_moe.build import cache, recipe, target

def slow_recipe(_, ninja):
    ninja.rule("slow", "echo begun >> ../../starts; echo half > $out; sleep 2; echo whole >> $out")
    ninja.build(recipe.LIBRARY, "slow")

cache.write_recipe = slow_recipe
print(cache.library_for(target.Target(target.Paddle(Path(), "3.0.0", "abc", None))).read_text())
"""


def start_build(cache_folder):
    command = [sys.executable, "-c", BARE_PACKAGE + SLOW_BUILD, ROOT / "paddle_moe"]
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
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    install_toolkit(release)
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
    # An editable install would supply a missing module, so the import below cannot show this.
    modules = [path.relative_to(ROOT) for path in (ROOT / "paddle_moe").rglob("*.py")]
    assert [module for module in modules if not (site / module).exists()] == []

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
