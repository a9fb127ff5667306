"""Enumerations, where Taichi keeps them."""

from pullback.taichi._base._out_of_scope import DeviceCapability, Format
from pullback.taichi._fields._creation import Layout

__all__ = ["DeviceCapability", "Format", "Layout"]
