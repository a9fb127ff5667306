"""Widgets, which a program declares anew for each frame."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any

from pullback._core import Error, InvalidArgument
from pullback.taichi.ui import _arguments as arguments
from pullback.taichi.ui._easel import Easel
from pullback.taichi.ui._shapes import Drawing, Panel, Widget

__all__ = ["Gui"]

# Dear ImGui's sliders reach half as far as their types.
_LARGEST_INT, _LARGEST_FLOAT = 2**30 - 1, 1.7e38


def _text(text: object) -> str:
    return str(text).encode(errors="replace").decode().replace("\0", " ")


def _clipped(limit: float, **values: Any) -> list[float]:
    numbers = [arguments.number(name, value) for name, value in values.items()]
    for name, number in zip(values, numbers, strict=True):
        if math.isnan(number):
            raise InvalidArgument(f"{name} is nan but must be a number")
    return [min(max(number, -limit), limit) for number in numbers]


class Gui:
    """From `window.get_gui()`. A widget gives back the value that it was given, unless the user has just changed it."""

    def __init__(self, easel: Easel) -> None:
        self._easel = easel
        self._drawing: Drawing | None = None
        self._open: list[Panel] = []
        self._counts: collections.Counter[tuple[str, str, str]] = collections.Counter()

    @contextlib.contextmanager
    def sub_window(self, name: str, x: float, y: float, width: float, height: float) -> Iterator[Gui]:
        """`begin` and `end` around a block."""
        self.begin(name, x, y, width, height)
        try:
            yield self
        finally:
            self.end()

    def begin(self, name: str, x: float, y: float, width: float, height: float) -> None:
        """Opens a panel. Its top left corner and its size are shares of the window, counted from the top left."""
        self._open.append(self._panel(_text(name), _clipped(1000, x=x, y=y, width=width, height=height)))

    def end(self) -> None:
        if not self._open:
            raise Error("end() has no begin() to match")
        self._open.pop()

    def text(self, text: str, color: Any = None) -> None:
        self._add("text", text, None, None if color is None else tuple(arguments.colour("color", color)))

    def checkbox(self, text: str, old_value: bool) -> bool:
        return bool(self._add("checkbox", text, bool(old_value)))

    def slider_int(self, text: str, old_value: int, minimum: int, maximum: int) -> int:
        value, *limits = map(int, _clipped(_LARGEST_INT, old_value=old_value, minimum=minimum, maximum=maximum))
        new = self._add("slider_int", text, value, *limits)
        return int(old_value if new == value else new)

    def slider_float(self, text: str, old_value: float, minimum: float, maximum: float) -> Any:
        value = arguments.number("old_value", old_value)
        new = self._add("slider_float", text, value, *_clipped(_LARGEST_FLOAT, minimum=minimum, maximum=maximum))
        # A tracked number keeps its derivative.
        return old_value * 1.0 if new is value else new

    def color_edit_3(self, text: str, old_value: Any) -> tuple[Any, ...]:
        value = tuple(arguments.numbers("old_value", old_value))
        new = self._add("color_edit_3", text, value)
        return tuple(channel * 1.0 for channel in (old_value if new is value else new))

    def button(self, text: str) -> bool:
        """Whether it was clicked."""
        return bool(self._add("button", text, False))

    def _panel(self, name: str, place: list[float] | None) -> Panel:
        drawing = self._easel.drawing()
        if drawing is not self._drawing:
            self._drawing = drawing
            self._counts.clear()
        return drawing.panels.setdefault(name, Panel(name, place))

    def _add(self, kind: str, text: str, value: Any, *options: object) -> Any:
        panel = self._panel(self._open[-1].name, self._open[-1].place) if self._open else self._panel("Debug", None)
        label = _text(text)
        widget = Widget(kind, label, self._counts[panel.name, kind, label], ())
        self._counts[panel.name, kind, label] += 1
        value = self._easel.edits.pop(panel.key_of(widget), value)
        widget.arguments = (value, *options)
        panel.widgets.append(widget)
        return value
