"""The classic GUI, where Taichi keeps it."""

from pullback.taichi._display._gui import GUI
from pullback.taichi._display._images import hex_to_rgb, rgb_to_hex

__all__ = ["GUI", "hex_to_rgb", "rgb_to_hex"]
