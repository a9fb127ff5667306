"""Enumerations, where Taichi keeps them."""

import enum as _enum

from pullback.taichi._fields._creation import Layout

AutodiffMode = _enum.Enum("AutodiffMode", "NONE VALIDATION FORWARD REVERSE")

__all__ = ["AutodiffMode", "Layout"]
