"""The examples in the documentation run, in the order of their page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/layer.md", "docs/operators.md"])
def test_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert examples
    exec(compile("\n".join(examples), page, "exec"), {})
