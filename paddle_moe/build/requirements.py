"""Imported first, so that a missing Paddle gets a short message."""

import importlib.util
import zlib  # noqa: F401  Loaded after Paddle 2.6, it mixes with Paddle's own copy and crashes.

from .advice import NO_PADDLE

if importlib.util.find_spec("paddle") is None:
    raise ImportError(NO_PADDLE)
