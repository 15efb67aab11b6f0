"""Only `_paddle` uses Paddle's private names, and a test here vouches for each."""

import importlib
from pathlib import Path

from support.contracts import VOUCHED_FOR
from support.private_names import private_names


def test_no_other_module_uses_one():
    outside = {
        path: names for path, names in private_names().items() if "_paddle" not in path.parts
    }
    assert {path: names for path, names in outside.items() if names} == {}


def test_each_has_a_contract_and_each_contract_a_use():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(path.stem)
    assert set().union(*private_names().values()) == VOUCHED_FOR
