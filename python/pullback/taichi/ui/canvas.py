"""Flat shapes, images and scenes, in layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._display import _images, _plots
from pullback.taichi._fields._field import Field
from pullback.taichi.ui import _arguments as arguments
from pullback.taichi.ui._easel import Easel
from pullback.taichi.ui._shapes import Backdrop, Discs, Lines, Triangles
from pullback.taichi.ui.scene import GREY, Scene

__all__ = ["Canvas"]


def _colour_map(name: str, values: _images.Pixels) -> _images.Pixels:
    try:
        import matplotlib
    except ImportError:
        if name != "plasma":
            raise InvalidArgument(f"cmap_name is {name!r}, but without Matplotlib there is only 'plasma'") from None
        return _plots.heat_colours(values)
    if name not in matplotlib.colormaps:
        raise InvalidArgument(f"cmap_name is {name!r} but must name one of Matplotlib's colour maps")
    return np.asarray(matplotlib.colormaps[name](values, bytes=True))


class Canvas:
    """From `window.get_canvas()`. What is drawn later lies on top.

    Positions run from (0, 0) at the bottom left to (1, 1). Radii and widths are shares of the window's height, and
    colours are three numbers from 0 to 1.
    """

    def __init__(self, easel: Easel) -> None:
        self._easel = easel

    def set_background_color(self, color: Any) -> None:
        """It stays for later frames."""
        self._easel.drawing().background = arguments.colour("color", color)[:3]

    def set_image(self, img: Any) -> None:
        """Stretches a field or an array over the window: grey, red and green, RGB or RGBA."""
        pixels = _images.image_in(img) if isinstance(img, Field) else arguments.copy_of("img", img)
        self._easel.add(Backdrop(_images.require_image("set_image", pixels)))

    def contour(self, scalar_field: Any, cmap_name: str = "plasma", normalize: bool = False) -> None:
        """An image in one of Matplotlib's colour maps, for values from 0 to 1 or from the least to the greatest."""
        values = _plots.heights(arguments.copy_of("scalar_field", scalar_field), normalize)
        self._easel.add(Backdrop(_colour_map(cmap_name, values)))

    def circles(
        self,
        centers: Any,
        radius: float,
        color: Any = GREY,
        per_vertex_color: Any = None,
        per_vertex_radius: Any = None,
    ) -> None:
        positions = arguments.points("centers", centers)
        colours = arguments.colours(color, per_vertex_color, len(positions))
        self._easel.add(Discs(positions, colours, arguments.radii(radius, per_vertex_radius, len(positions))))

    def lines(
        self, vertices: Any, width: float, indices: Any = None, color: Any = GREY, per_vertex_color: Any = None
    ) -> None:
        """One for each pair of indices, or else of vertices."""
        positions = arguments.points("vertices", vertices)
        colours = arguments.colours(color, per_vertex_color, len(positions))
        ends = arguments.elements(indices, 2, len(positions))
        self._easel.add(Lines(positions, colours, ends, arguments.number("width", width)))

    def triangles(self, vertices: Any, color: Any = GREY, indices: Any = None, per_vertex_color: Any = None) -> None:
        """One for each three indices, or else vertices."""
        positions = arguments.points("vertices", vertices)
        colours = arguments.colours(color, per_vertex_color, len(positions))
        self._easel.add(Triangles(positions, colours, arguments.elements(indices, 3, len(positions))))

    def vector_field(
        self,
        vector_field: Any,
        arrow_spacing: int = 5,
        scale: float = 0.1,
        width: float = 0.002,
        color: Any = (0, 0, 0),
    ) -> None:
        """An arrow for every `arrow_spacing` cells. The longest is `scale` of the window."""
        vectors = arguments.copy_of("vector_field", vector_field)
        tails, shafts = _plots.sample_vectors(vectors, arrow_spacing, arguments.number("scale", scale), bound=0)
        strokes = _plots.arrow_strokes(_plots.as_complex(tails), _plots.as_complex(shafts))
        self.lines(np.moveaxis(np.array(strokes), -1, 0), width, color=color)

    def scene(self, scene: Scene) -> None:
        if not isinstance(scene, Scene):
            raise InvalidArgument(f"scene is of type {type(scene).__name__} but must be a ti.ui.Scene")
        self._easel.add(scene._take_view())
