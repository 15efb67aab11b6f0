"""Imported first, so that a missing Paddle gets a short message."""

import importlib.util

from .build.advice import NO_PADDLE

if importlib.util.find_spec("paddle") is None:
    raise ImportError(NO_PADDLE)
