"""The documentation's examples run, its links lead somewhere, and its reference is whole."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]
# Those of docs/distributed.md run in test_launch.py.
RUN_HERE = ("layer", "routers", "operators", "migration", "checkpoints", "lora", "placement")
RUN_HERE += ("quantization", "fp8", "balancing", "replay", "upcycling")
SOURCE_ROOTS = (".", "paddle_moe", "paddle_moe/pretrained", "custom_ops", "custom_ops/kernels")


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUN_HERE)])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", text_of(page), re.S)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`([\w/]+\.(?:py|h|cc|cu|cuh))`", text_of(page)):
        assert any((ROOT / root / path).exists() for root in SOURCE_ROOTS), path


@pytest.mark.parametrize(
    "module", ["", ".ops", ".parallel", ".fmoe", ".incubate", ".paddleformers"]
)
def test_the_reference_has_every_exported_name(module):
    name, page = f"paddle_moe{module}", text_of(f"docs/api/{module[1:] or 'index'}.md")
    if f"::: {name}\n" not in page:  # Which would list them all.
        for exported in importlib.import_module(name).__all__:
            assert re.search(rf"{name}\.{exported}\b|`{exported}`", page), exported
