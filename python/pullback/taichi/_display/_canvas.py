"""What a GUI has drawn. Shapes are only noted until a picture is wanted, so a frame that nobody sees costs little."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pullback.taichi._display import _images
from pullback.taichi._display._images import Pixels

# Pillow does not smooth edges, so shapes are drawn this many times too large.
_ZOOM = 2
# In widths of the picture. Points further out are pulled in, since Pillow's time grows with the length of a line.
_REACH = 50
# A crowd of equal small circles is stamped by NumPy, which is several times faster than a call for each.
_CROWD, _LARGEST_STAMP = 500, 24
# A program that never shows a frame must not collect shapes for ever. A call counts as this many more.
_MOST_PENDING, _CALL_OVERHEAD = 1 << 21, 32

_font = functools.lru_cache(maxsize=32)(ImageFont.load_default)


def _ink(colours: Any) -> Any:
    """Pillow reads an integer as 0xBBGGRR."""
    return colours >> 16 & 255 | colours & 0xFF00 | (colours & 255) << 16


class Canvas:
    """Positions are in the unit square, radii in pixels and colours 0xRRGGBB, in arrays with a row for each shape."""

    def __init__(self, size: tuple[int, int], background: int) -> None:
        self.size = size
        self.reset(background)

    def reset(self, background: int | Pixels) -> None:
        self._background = background
        self._pending: list[tuple[Callable[..., None], Pixels, Pixels, Pixels]] = []
        self._backlog = 0
        self._zoomed: Image.Image | None = None

    def picture(self) -> Image.Image:
        return self._draw().reduce(_ZOOM) if self._pending or self._zoomed else self._backdrop(1)

    def rgba(self) -> Pixels:
        if isinstance(self._background, np.ndarray) and not (self._pending or self._zoomed):
            return _images.as_rgba(self._background)
        return _images.as_rgba(_images.from_picture(self.picture()))

    def circles(self, centres: Pixels, radii: Pixels, colours: Pixels) -> None:
        self._add(self._draw_circles, centres[:, None], radii, colours)

    def lines(self, ends: Pixels, radii: Pixels, colours: Pixels) -> None:
        self._add(self._draw_lines, ends, radii, colours)

    def triangles(self, corners: Pixels, colours: Pixels) -> None:
        self._add(self._draw_triangles, corners, np.ones(len(corners)), colours)

    def text(self, content: str, corner: Pixels, height: Pixels, colour: Pixels) -> None:
        def draw(picture: Image.Image, points: Pixels, widths: Pixels, inks: Pixels) -> None:
            for point, width, ink in zip(points.tolist(), widths.tolist(), inks.tolist(), strict=True):
                ImageDraw.Draw(picture).text(point[0], content, ink, _font(max(1, int(width * 0.4))))

        self._add(draw, corner[:, None], np.minimum(height, max(self.size)), colour)

    def _backdrop(self, zoom: int) -> Image.Image:
        size = zoom * self.size[0], zoom * self.size[1]
        if isinstance(self._background, np.ndarray):
            return _images.to_picture(self._background).convert("RGB").resize(size, Image.Resampling.NEAREST)
        return Image.new("RGB", size, _ink(self._background))

    def _add(self, draw: Callable[..., None], points: Pixels, radii: Pixels, colours: Pixels) -> None:
        self._pending.append((draw, points, radii, colours))
        self._backlog += len(points) + _CALL_OVERHEAD
        if self._backlog > _MOST_PENDING:
            self._draw()

    def _draw(self) -> Image.Image:
        self._zoomed = self._zoomed or self._backdrop(_ZOOM)
        pending, self._pending, self._backlog = self._pending, [], 0
        size = self._zoomed.size
        # Many programs draw one shape at a time, and NumPy is quick only on batches.
        for draw, calls in itertools.groupby(pending, lambda call: call[0]):
            points, radii, colours = map(np.concatenate, zip(*(call[1:] for call in calls), strict=True))
            visible = np.isfinite(points).all((1, 2)) & (radii > 0)
            places = (np.clip(points[visible], -_REACH, _REACH) * (1, -1) + (0, 1)) * size
            # Taichi's shapes fade out over their last pixel, which makes them look a pixel narrower.
            widths = np.clip(_ZOOM * (2 * radii[visible] - 1), 1, 4 * max(size)).round()
            draw(self._zoomed, places, widths.astype(int), _ink(colours[visible]))
        return self._zoomed

    @staticmethod
    def _draw_circles(picture: Image.Image, points: Pixels, widths: Pixels, inks: Pixels) -> None:
        # As in Taichi, a circle's coordinates count from the middle of the first pixel.
        corners = (points[:, 0] + (_ZOOM / 2, -_ZOOM / 2) - widths[:, None] / 2).round().astype(int)
        inside = ((corners > -widths[:, None]) & (corners < picture.size)).all(1)
        corners, widths, inks = corners[inside], widths[inside], inks[inside]
        if len(widths) >= _CROWD and widths.min() == widths.max() <= _LARGEST_STAMP:
            return _stamp(picture, corners, int(widths[0]), inks)
        draw = ImageDraw.Draw(picture)
        for (x, y), width, ink in zip(corners.tolist(), widths.tolist(), inks.tolist(), strict=True):
            _disc(draw, x, y, width, ink)
        return None

    @staticmethod
    def _draw_lines(picture: Image.Image, points: Pixels, widths: Pixels, inks: Pixels) -> None:
        draw = ImageDraw.Draw(picture)
        for ends, width, ink in zip(
            (points - 0.5).reshape(-1, 4).tolist(), widths.tolist(), inks.tolist(), strict=True
        ):
            draw.line(ends, ink, width)
            if width > _ZOOM:
                for x, y in (ends[:2], ends[2:]):
                    _disc(draw, round(x - (width - 1) / 2), round(y - (width - 1) / 2), width, ink)

    @staticmethod
    def _draw_triangles(picture: Image.Image, points: Pixels, widths: Pixels, inks: Pixels) -> None:
        draw = ImageDraw.Draw(picture)
        for corners, ink in zip(points.reshape(-1, 6).tolist(), inks.tolist(), strict=True):
            draw.polygon(corners, ink)


def _disc(draw: ImageDraw.ImageDraw, left: int, top: int, width: int, ink: int) -> None:
    (draw.ellipse if width > 2 else draw.rectangle)((left, top, left + width - 1, top + width - 1), ink)


def _stamp(picture: Image.Image, corners: Pixels, width: int, inks: Pixels) -> None:
    stamp = Image.new("L", (width, width))
    _disc(ImageDraw.Draw(stamp), 0, 0, width, 255)
    rows, columns = np.nonzero(np.asarray(stamp))
    # A margin spares each pixel a test of its bounds.
    layer = np.zeros((picture.height + 2 * width, picture.width + 2 * width), "<u4")
    starts = (corners[:, 1] + width) * layer.shape[1] + corners[:, 0] + width
    for part in range(0, len(starts), 1 << 14):
        batch = slice(part, part + (1 << 14))
        layer.ravel()[starts[batch, None] + (rows * layer.shape[1] + columns)] = inks[batch, None] | 0xFF000000
    overlay = Image.frombuffer("RGBA", layer.shape[::-1], layer, "raw", "RGBA", 0, 1)
    picture.paste(overlay, (-width, -width), overlay)
