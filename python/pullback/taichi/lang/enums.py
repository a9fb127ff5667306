"""Enumerations, where Taichi keeps them."""

import enum

from pullback.taichi._fields._creation import Layout

AutodiffMode = enum.Enum("AutodiffMode", "NONE VALIDATION FORWARD REVERSE")

__all__ = ["AutodiffMode", "Layout"]
