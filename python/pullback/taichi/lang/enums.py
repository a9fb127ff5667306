"""Enumerations, where Taichi keeps them."""

from pullback.taichi._fields._creation import Layout

__all__ = ["Layout"]
