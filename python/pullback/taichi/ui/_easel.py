"""The frame that a window is drawing. It is only a list until somebody wants to see it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from PIL import Image

from pullback._core import Error
from pullback.taichi._display._images import Pixels
from pullback.taichi.ui import _extra
from pullback.taichi.ui._shapes import Backdrop, Drawing, Layer, WidgetKey, size_of

if TYPE_CHECKING:
    from pullback.taichi.ui._surface import Surface

# A program that never ends its frame must not collect layers for ever. In bytes.
_MOST_PENDING = 1 << 28


def _off_screen() -> Surface:
    _extra.check_ggui_availability()
    from pullback.taichi.ui import _surface

    return _surface.off_screen()


@dataclasses.dataclass
class Still:
    """A finished frame, for the recorder."""

    drawing: Drawing

    def picture(self) -> Image.Image:
        return picture_of(_off_screen().colours(self.drawing))


def picture_of(rows: Pixels) -> Image.Image:
    return Image.fromarray(rows[::-1]).convert("RGB")


class Easel:
    def __init__(self, size: tuple[int, int]) -> None:
        self.window_surface: Surface | None = None
        # What the user did to the widgets of the last frame.
        self.edits: dict[WidgetKey, Any] = {}
        # The ways in which the frame was read, if that is what ends it.
        self.readings: set[str] = set()
        self.current = Drawing(size, [0, 0, 0])
        self._pending = 0

    def surface(self) -> Surface:
        return self.window_surface or _off_screen()

    def drawing(self) -> Drawing:
        """To add to."""
        if self.readings:
            self.turn_page()
        return self.current

    def turn_page(self) -> None:
        self.current = Drawing(self.current.size, self.current.background)
        self.readings.clear()
        self._pending = 0

    def add(self, layer: Layer) -> None:
        layers = self.drawing().layers
        if isinstance(layer, Backdrop):
            layers.clear()
            self._pending = 0
        elif self._pending > _MOST_PENDING:
            self._flatten()
        layers.append(layer)
        self._pending += size_of(layer)

    def _flatten(self) -> None:
        self._pending = 0
        try:
            surface = self.surface()
        except Error:
            # Nobody can ever see them.
            self.current.layers.clear()
            return
        drawing = dataclasses.replace(self.current, panels={})
        self.current.layers[:] = [Backdrop(surface.colours(drawing).swapaxes(0, 1), surface.depths(drawing))]
