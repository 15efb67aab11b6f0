"""The record of which test vouches for which of Paddle's private names."""

import paddle
import pytest

VOUCHED_FOR = set()
VERSION = tuple(map(int, paddle.__version__.split(".")[:2]))


def contract(*names, since=(0, 0)):
    """Mark a test of what we rely on these names for. It fails under their names."""
    VOUCHED_FOR.update(names)
    return named_after(*names, since=since)


def named_after(*names, since=(0, 0)):
    """The same for functions that we only look for on the stack, which no scan finds."""
    unused = pytest.mark.skipif(since > VERSION, reason="not used on this Paddle")
    named = pytest.mark.parametrize((), [()], ids=[", ".join(names)])
    return lambda test: unused(named(test))
