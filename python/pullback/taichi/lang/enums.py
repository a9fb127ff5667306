"""Enumerations, where Taichi keeps them."""

import enum

from pullback.taichi._layout import Layout

AutodiffMode = enum.Enum("AutodiffMode", "NONE VALIDATION FORWARD REVERSE")

__all__ = ["AutodiffMode", "Layout"]
