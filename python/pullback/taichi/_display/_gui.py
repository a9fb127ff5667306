"""Taichi's classic GUI: a window where there is a display, and frames in files where there is none."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from pullback._core import Error, InvalidArgument
from pullback.taichi._display import _events, _images, _plots, _showing
from pullback.taichi._display._canvas import Canvas
from pullback.taichi._display._events import EventType
from pullback.taichi._display._images import FileName, Pixels, as_array

if TYPE_CHECKING:
    from pullback.taichi._display._window import Window

WHITE = 0xFFFFFF
# A single shape goes straight to the canvas. What that refuses with these is converted or explained as an array is.
_NOT_PLAIN = TypeError, LookupError


def _floats(array: Pixels) -> Pixels:
    if array.dtype == np.float32 and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _points(name: str, value: Any) -> Pixels:
    points = _floats(as_array(value))
    if points.ndim == 3 and points.shape[2] == 1:
        points = points[..., 0]
    if points.size and (points.ndim != 2 or points.shape[1] != 2):
        raise InvalidArgument(f"{name} has shape {points.shape} but must be (n, 2)")
    return points.reshape(-1, 2)


def _point(name: str, value: Any) -> Pixels:
    """As in Taichi, coordinates after the second are ignored."""
    point = np.array(as_array(value), float).ravel()
    if len(point) < 2:
        raise InvalidArgument(f"{name} is {value!r} but must have two coordinates")
    return point[None, :2]


def _pair(name: str, value: Any) -> tuple[float, float]:
    try:
        return value[0].__float__(), value[1].__float__()
    except (*_NOT_PLAIN, AttributeError):
        x, y = _point(name, value)[0].tolist()
        return x, y


def _corners(**arrays: Any) -> list[Pixels]:
    points = [_points(name, value) for name, value in arrays.items()]
    if len({len(part) for part in points}) > 1:
        raise InvalidArgument(f"{', '.join(arrays)} have {[len(part) for part in points]} points but must be alike")
    return points


def _for_each(name: str, value: Any, count: int) -> Pixels:
    """With an entry for each shape, or one for all."""
    values = as_array(value)
    if values.dtype.kind not in "fiu" or values.shape not in ((), (count,)):
        given = f"has shape {values.shape}" if values.shape else f"is {value!r}"
        raise InvalidArgument(f"{name} {given} but must be a number, or one for each of the {count} shapes")
    return values.reshape(-1)


def _radii(radius: Any, count: int) -> Pixels:
    return _floats(_for_each("radius", radius, count))


def _colours(color: Any, count: int) -> Pixels:
    return _for_each("color", color, count).astype(np.int64)


class GUI:
    """A picture to draw on and show. Positions run from (0, 0) at the bottom left to (1, 1); radii are in pixels.

    Without a display, or if PULLBACK_GUI_DIR names a folder, a sample of the frames goes to files. PULLBACK_GUI_FRAMES
    closes the window after so many frames. `fast_gui` changes nothing.
    """

    Event, EventFilter, WidgetValue = _events.Event, _events.EventFilter, _events.WidgetValue
    MOTION, PRESS, RELEASE = EventType.Move, EventType.Press, EventType.Release
    EXIT, MOVE, WHEEL = _events.EXIT, _events.MOVE, _events.WHEEL
    LMB, MMB, RMB = _events.MOUSE_BUTTONS
    SHIFT, CTRL, ALT = _events.MODIFIERS
    UP, DOWN, LEFT, RIGHT = "Up", "Down", "Left", "Right"
    ESCAPE, RETURN, TAB, BACKSPACE, SPACE, CAPSLOCK = "Escape", "Return", "Tab", "BackSpace", " ", "Caps_Lock"

    def __init__(
        self,
        name: str = "Taichi",
        res: Any = 512,
        background_color: int = 0,
        show_gui: bool = True,
        fullscreen: bool = False,
        fast_gui: bool = False,
    ) -> None:
        self.name, self.res = str(name), _showing.require_resolution(res)
        self.background_color, self.fast_gui = background_color, fast_gui
        self.fps_limit: float | None = 60
        self.frame = 0
        self.event: _events.Event | None = None
        self.key_pressed: set[str] = set()
        self._input = _events.Input()
        self._showing = _showing.Showing(self.name)
        self.clear()
        self._window = self._showing.open(lambda: self._make_window(fullscreen)) if show_gui else None

    @property
    def running(self) -> bool:
        return self._showing.running

    @running.setter
    def running(self, value: bool) -> None:
        self._showing.running = value

    def _make_window(self, fullscreen: bool) -> Window:
        from pullback.taichi._display._window import Window

        # Tk must not keep the GUI alive: as in Taichi, the window goes when the program drops it.
        gui = weakref.proxy(self)
        window = Window(self.name, self.res, fullscreen, self._input, lambda: gui._on_close())
        weakref.finalize(self, window.close)
        return window

    def _on_close(self) -> None:
        self._input.post(EventType.Press, self.EXIT)
        self._showing.close()

    def __enter__(self) -> GUI:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the window, or writes the last frame."""
        window, self._window = self._window, None
        if window:
            window.close()
        self._showing.finish()

    def show(self, file: FileName | None = None) -> None:
        """Shows the picture, saves it if given a file name, and clears it."""
        self._showing.exit_if_closed()
        if file:
            _images.save(self._canvas.picture(), file)
        else:
            self._showing.record(self._canvas)
        if self._window:
            self._window.show(self._canvas)
            self._showing.pace(self.fps_limit)
            self._window.poll()
        self.frame += 1
        self.clear()
        if self._showing.count_frame():
            self._on_close()

    def clear(self, color: int | None = None) -> None:
        self._canvas = Canvas(self.res, int(_colours(self.background_color if color is None else color, 1)[0]))

    def set_image(self, img: Any) -> None:
        """Replaces the picture with a field or an array of its size: grey, red and green, RGB or RGBA."""
        pixels = _images.require_image("set_image", _images.copy_of_image(img))
        if pixels.shape[:2] != self.res:
            raise InvalidArgument(
                f"set_image: img is {pixels.shape[:2]} but the GUI is {self.res}; ti.tools.imresize can resize it"
            )
        self._canvas.show_image(pixels)

    def get_image(self) -> Pixels:
        """The picture so far, as floats of shape (width, height, 4)."""
        _images.note_picture("what get_image gave")
        return self._canvas.rgba()

    img = property(get_image)

    def contour(self, scalar_field: Any, normalize: bool = False) -> None:
        """Replaces the picture with a field of any size, coloured from blue at 0 to yellow at 1."""
        values = Image.fromarray(_plots.heights(as_array(scalar_field), normalize))
        self.set_image(_plots.heat_colours(np.asarray(values.resize(self.res[::-1], Image.Resampling.BILINEAR))))

    def circle(self, pos: Any, color: int = WHITE, radius: float = 1) -> None:
        try:
            self._canvas.circle(pos[0], pos[1], radius, color)
        except _NOT_PLAIN:
            self.circles(_point("pos", pos), radius, color)

    def circles(
        self, pos: Any, radius: Any = 1, color: Any = WHITE, palette: Any = None, palette_indices: Any = None
    ) -> None:
        """`radius` and `color` may be arrays. With a palette, circle k has the colour `palette[palette_indices[k]]`."""
        centres = _points("pos", pos)
        if palette is not None:
            indices = _for_each("palette_indices", palette_indices, len(centres)).astype(np.int64)
            if (outside := indices[(indices < 0) | (indices >= len(palette))]).size:
                raise InvalidArgument(f"palette_indices has {outside[0]} but the palette has {len(palette)} colours")
            color = as_array(palette)[indices if len(indices) == len(centres) else indices[0]]
        self._canvas.circles(centres, _radii(radius, len(centres)), _colours(color, len(centres)))

    def line(self, begin: Any, end: Any, radius: float = 1, color: int = WHITE) -> None:
        try:
            self._canvas.line(begin[0], begin[1], end[0], end[1], radius, color)
        except _NOT_PLAIN:
            self.lines(_point("begin", begin), _point("end", end), radius, color)

    def lines(self, begin: Any, end: Any, radius: Any = 1, color: Any = WHITE) -> None:
        begins, ends = _corners(begin=begin, end=end)
        self._canvas.lines(begins, ends, _radii(radius, len(ends)), _colours(color, len(ends)))

    def triangle(self, a: Any, b: Any, c: Any, color: int = WHITE) -> None:
        try:
            self._canvas.triangle(a[0], a[1], b[0], b[1], c[0], c[1], color)
        except _NOT_PLAIN:
            self.triangles(_point("a", a), _point("b", b), _point("c", c), color)

    def triangles(self, a: Any, b: Any, c: Any, color: Any = WHITE) -> None:
        corners = _corners(a=a, b=b, c=c)
        self._canvas.triangles(*corners, _colours(color, len(corners[0])))

    def rect(self, topleft: Any, bottomright: Any, radius: float = 1, color: int = WHITE) -> None:
        """An outline."""
        (left, top), (right, bottom) = _pair("topleft", topleft), _pair("bottomright", bottomright)
        corners = (left, top), (right, top), (right, bottom), (left, bottom)
        for k in range(4):
            self.line(corners[k - 1], corners[k], radius, color)

    def arrow(self, orig: Any, direction: Any, radius: float = 1, color: int = WHITE, **kwargs: float) -> None:
        tail, shaft = complex(*_pair("orig", orig)), complex(*_pair("direction", direction))
        for begin, end in _plots.arrow_strokes(tail, shaft, **kwargs):
            self.line(begin, end, radius, color)

    def arrows(
        self,
        orig: Any,
        direction: Any,
        radius: Any = 1,
        color: Any = WHITE,
        *,
        tip_scale: float = 0.2,
        angle: float = 45,
    ) -> None:
        """From `orig` to `orig + direction`. The barbs are `tip_scale` of that long, at `angle` degrees."""
        tails, shafts = map(_plots.as_complex, _corners(orig=orig, direction=direction))
        for begin, end in _plots.arrow_strokes(tails, shafts, tip_scale, angle):
            self.lines(np.transpose(begin), np.transpose(end), radius, color)

    def arrow_field(
        self, direction: Any, radius: Any = 1, color: Any = WHITE, bound: float = 0.5, **kwargs: float
    ) -> None:
        """A grid of arrows over the whole picture, from an array of shape (m, n, 2)."""
        direction = as_array(direction)
        self.arrows(_plots.grid("direction", direction, (2,), bound), direction.reshape(-1, 2), radius, color, **kwargs)

    def point_field(self, radius: Any, color: Any = WHITE, bound: float = 0.5) -> None:
        """A grid of circles over the whole picture, from radii of shape (m, n)."""
        radius = as_array(radius)
        self.circles(_plots.grid("radius", radius, (), bound), radius.ravel(), color)

    def vector_field(self, vector_field: Any, arrow_spacing: int = 5, color: int = WHITE) -> None:
        """An arrow for every `arrow_spacing` cells, scaled so that the longest is a tenth of the picture."""
        self.arrows(*_plots.sample_vectors(as_array(vector_field), arrow_spacing, 0.1, bound=0.5), 1, color)

    def text(self, content: str, pos: Any, font_size: float = 15, color: int = WHITE) -> None:
        """`pos` is the top left corner."""
        height = float(_for_each("font_size", font_size, 1)[0])
        self._canvas.text(str(content), *_pair("pos", pos), height, int(_colours(color, 1)[0]))

    def slider(self, text: str, minimum: float, maximum: float, step: float = 1) -> _events.WidgetValue:
        """Adds a slider beside the picture. Its `value` starts at the minimum, and can be read and set."""
        widget = _events.WidgetValue(float(minimum))
        if self._window:
            self._window.add_slider(text, widget, minimum, maximum, step)
        return widget

    def label(self, text: str) -> _events.WidgetValue:
        """Adds a label beside the picture, which shows its `value`."""
        widget = _events.WidgetValue(0.0)
        if self._window:
            self._window.add_label(text, widget)
        return widget

    def button(self, text: str, event_name: str | None = None) -> str:
        """Adds a button beside the picture, and gives the key of its events."""
        key = event_name or f"WidgetButton_{text}"
        if self._window:
            self._window.add_button(text, key)
        return key

    def has_key_event(self) -> bool:
        if self._window and not self._input.events:
            self._window.poll()
        return bool(self._input.events)

    def get_key_event(self) -> _events.Event:
        """Takes the next event, and waits for one if need be."""
        while not self.has_key_event():
            if not self._window:
                raise Error("get_key_event would wait for ever, since there is no window; use get_event")
            time.sleep(0.005)
        event = self._input.events.popleft()
        if event.type is EventType.Press and event.key:
            self.key_pressed.add(event.key)
        elif event.type is EventType.Release:
            self.key_pressed.discard(event.key or "")
        event.modifier = [key for key in _events.MODIFIERS if self.is_pressed(key)]
        return event

    def get_events(self, *e_filter: Any) -> Iterator[_events.Event]:
        """Takes all waiting events, and gives those with one of these keys, types, or pairs of type and key."""
        wanted = _events.EventFilter(*e_filter)
        while self.has_key_event():
            if wanted.match(event := self.get_key_event()):
                yield event

    def get_event(self, *e_filter: Any) -> bool:
        """Takes events until one matches, which it leaves in `event`."""
        event = next(self.get_events(*e_filter), None)
        self.event = event or self.event
        return event is not None

    def is_pressed(self, *keys: str) -> bool:
        """Whether one of the keys is down, going by the events that were taken."""
        return any(f"{key}{side}" in self.key_pressed for key in keys for side in ("", "_L", "_R"))

    def get_cursor_pos(self) -> tuple[float, float]:
        return self._input.cursor


def imshow(img: Any, title: str = "imshow") -> None:
    """Shows an image until Escape is pressed or its window is closed. Without a display, writes it as one frame."""
    pixels = _images.require_image("imshow", img)
    with GUI(title, pixels.shape[:2]) as gui:
        while gui.running and not gui.get_event(gui.ESCAPE):
            gui.set_image(pixels)
            gui.show()
            gui.running &= gui._window is not None
