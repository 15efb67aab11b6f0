"""Tensors in nested lists, tuples and dicts. Paddle does not list these functions as public."""

from paddle.utils import flatten, map_structure, pack_sequence_as

__all__ = ["flatten", "map_structure", "pack_sequence_as"]
