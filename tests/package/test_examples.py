"""The scripts in examples/ do what they say. The one for fleet runs in test_launch.py."""

import re
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_one_process(device, capsys):
    runpy.run_path(str(EXAMPLES / "one_process.py"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 4


def test_static_inference(device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "static_inference.py"))
    assert float(re.search(r"from dygraph: (\S+)", capsys.readouterr().out)[1]) < 1e-6
