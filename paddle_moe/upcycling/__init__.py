"""Turning a dense model into a Mixture of Experts."""

from .convert import upcycle

__all__ = ["upcycle"]
