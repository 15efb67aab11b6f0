"""The examples in the documentation run, in the order of their page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Those of docs/distributed.md run in test_launch.py.
PAGES = ["README.md", *(f"docs/{n}.md" for n in ("layer", "routers", "operators", "migration"))]
PAGES += ["docs/checkpoints.md"]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
