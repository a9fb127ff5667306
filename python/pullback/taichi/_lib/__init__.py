"""Taichi's `_lib`, which scripts ask about GPUs."""

from pullback.taichi._lib import core

__all__ = ["core"]
