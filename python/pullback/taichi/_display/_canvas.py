"""What a GUI has drawn."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pullback import _core
from pullback.taichi._display import _images
from pullback.taichi._display._images import Pixels

# In pixels. Larger letters are made anew each time.
_LARGEST_KEPT = 128
# The size of the font that looks like Taichi's, as a share of the height that a program asks for.
_EM = 0.8

_font = functools.lru_cache(maxsize=32)(ImageFont.load_default)


class _Glyph(NamedTuple):
    coverage: Pixels
    # From the top left corner of its place to its own bottom left one.
    right: int
    down: int
    advance: float


def _glyph(letter: str, size: int) -> _Glyph:
    font = _font(size)
    left, top, right, bottom = map(int, font.getbbox(letter))
    picture = Image.new("L", (max(right - left, 1), max(bottom - top, 1)))
    ImageDraw.Draw(picture).text((-left, -top), letter, 255, font)
    return _Glyph(_images.from_picture(picture), left, top + picture.height, font.getlength(letter))


_kept_glyph = functools.lru_cache(maxsize=2048)(_glyph)


class Canvas(_core.Canvas):
    """Positions are in the unit square, radii in pixels and colours 0xRRGGBB."""

    def __init__(self, size: tuple[int, int], background: int) -> None:
        super().__init__(*size, background)
        self.size = size

    @staticmethod
    def of_image(pixels: Pixels) -> Canvas:
        canvas = Canvas((pixels.shape[0], pixels.shape[1]), 0)
        canvas.show_image(pixels)
        return canvas

    def show_image(self, pixels: Pixels) -> None:
        """They must not change afterwards."""
        if pixels.dtype not in (np.float32, np.uint8, np.float64, np.uint16):
            pixels = _images.as_rgba(pixels)
        self.set_image(pixels)

    def text(self, content: str, x: float, y: float, height: float, colour: int) -> None:
        """From its top left corner."""
        if not (height > 0 and math.isfinite(x + y)):
            return
        height = min(height, max(self.size))
        size = max(round(_EM * height), 1)
        glyph_of = _kept_glyph if size <= _LARGEST_KEPT else _glyph
        for row, line in enumerate(content.split("\n")):
            left, top = x * self.size[0], round(y * self.size[1] - row * height)
            for letter in line if 0 < top < self.size[1] + 2 * height else ():
                if left >= self.size[0]:
                    break
                coverage, right, down, advance = glyph_of(letter, size)
                if left > -2 * height:
                    self.stamp(coverage, round(left) + right, top - down, colour)
                left += advance

    def rgba(self) -> Pixels:
        rgba = np.empty((*self.size, 4), np.float32)
        self.read_floats(rgba)
        return rgba

    def rows(self) -> Pixels:
        rows = np.empty(self.size[::-1], np.uint32)
        self.read_rows(rows)
        return rows

    def picture(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self.rows().data, "raw", "BGRX")
