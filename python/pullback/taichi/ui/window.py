"""A window, its frames and its user's input."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback import _warnings
from pullback._core import Error, InvalidArgument
from pullback.taichi._display import _canvas, _images, _showing
from pullback.taichi._display._images import FileName, Pixels
from pullback.taichi._fields._field import Field
from pullback.taichi._tracking import _suspicion
from pullback.taichi.ui import _arguments as arguments
from pullback.taichi.ui import _extra
from pullback.taichi.ui._easel import Easel, Still, picture_of
from pullback.taichi.ui._input import Event, Input
from pullback.taichi.ui.canvas import Canvas
from pullback.taichi.ui.imgui import Gui
from pullback.taichi.ui.scene import Scene

if TYPE_CHECKING:
    from pullback.taichi.ui._screen import Screen

__all__ = ["Window"]


class Window:
    """Without a display it draws off screen, and follows the variables that `ti.GUI` does.

    `show` ends a frame. With `show_window=False`, so does saving or reading it.
    """

    def __init__(
        self,
        name: str,
        res: Any,
        vsync: bool = False,
        show_window: bool = True,
        fps_limit: float | None = 1000,
        pos: Any = (100, 100),
    ) -> None:
        size, corner = _showing.require_resolution(res), arguments.numbers("pos", pos, (2,))
        self.fps_limit = None if fps_limit is None else arguments.number("fps_limit", fps_limit)
        self._is_hidden = not show_window
        self._showing = _showing.Showing(str(name))
        self._easel, self._input, self._scene = Easel(size), Input(), Scene()
        self._canvas, self._gui = Canvas(self._easel), Gui(self._easel)
        self._event: Event | None = None
        self._screen: Screen | None = None
        self._notice = ""
        if show_window:
            self._open(corner, vsync)

    def _open(self, corner: list[float], vsync: bool) -> None:
        def make_screen() -> Screen | None:
            try:
                _extra.check_ggui_availability()
            except Error as error:
                self._notice = f"nothing is shown: {error}; PULLBACK_GUI_FRAMES=N ends the run after N frames"
                return None
            from pullback.taichi.ui._screen import Screen

            return Screen(self._showing.name, self._easel.current.size, corner, vsync, self._input)

        if screen := self._showing.open(make_screen):
            self._screen, self._easel.window_surface = screen, screen.surface
            self._close_screen = weakref.finalize(self, Window._close, screen, self._easel)

    @staticmethod
    def _close(screen: Screen, easel: Easel) -> None:
        # The canvas may outlive the window.
        easel.window_surface = None
        screen.close()

    @property
    def running(self) -> bool:
        """False once the user has closed the window, or the program has set it so."""
        return self._showing.running

    @running.setter
    def running(self, value: bool) -> None:
        self._showing.running = bool(value)

    def destroy(self) -> None:
        """Closes the window, or writes the last frame."""
        if self._screen:
            self._screen = None
            self._close_screen()
        self._showing.finish()

    def get_canvas(self) -> Canvas:
        return self._canvas

    def get_scene(self) -> Scene:
        return self._scene

    def get_gui(self) -> Gui:
        return self._gui

    GUI = property(get_gui)

    def get_window_shape(self) -> tuple[int, int]:
        """In pixels."""
        return self._easel.current.size

    def show(self) -> None:
        """Shows the frame, and starts an empty one."""
        self._showing.exit_if_closed()
        if notice := self._notice:
            self._notice = ""
            _warnings.warn(notice)
        drawing = self._easel.current
        self._showing.record(Still(drawing))
        self._easel.turn_page()
        self._scene._clear()
        if self._screen:
            self._showing.pace(self.fps_limit)
            self._poll()
            self._easel.edits = self._screen.show(drawing)
            self._easel.current.size = self._screen.size() or drawing.size
        if self._showing.count_frame():
            self._showing.close()

    def _read(self, way: str, depths: bool = False) -> Pixels:
        easel, surface = self._easel, self._easel.surface()
        # Unlike in Taichi, one frame can give both its colours and its depths.
        if way in easel.readings:
            easel.turn_page()
        rows = (surface.depths if depths else surface.colours)(easel.current)
        if self._is_hidden:
            easel.readings.add(way)
        return rows

    def save_image(self, filename: FileName) -> None:
        """Saves the frame so far, in the format that the name's suffix says."""
        try:
            _images.save(picture_of(self._read("file")), filename)
        except (InvalidArgument, OSError):
            self._easel.readings.discard("file")
            raise

    def get_image_buffer_as_numpy(self) -> Pixels:
        """The frame so far, as floats of shape (width, height, 4)."""
        _images.note_picture("what get_image_buffer_as_numpy gave")
        return _canvas.Canvas.of_image(self._read("colours").swapaxes(0, 1)).rgba()

    def get_depth_buffer_as_numpy(self) -> Pixels:
        """Of shape (width, height). Depth runs from 1 at the camera's near plane to 0 at its far one."""
        _images.note_picture("what get_depth_buffer_as_numpy gave")
        return np.ascontiguousarray(self._read("depths", depths=True).T)

    def get_depth_buffer(self, depth: Field) -> None:
        """Copies the same into a field or an ndarray."""
        if not isinstance(depth, Field) or depth._array_shape(False) != self.get_window_shape():
            given = f"has shape {depth._array_shape(False)}" if isinstance(depth, Field) else "is no field or ndarray"
            raise InvalidArgument(f"depth {given} but must be one of shape {self.get_window_shape()}")
        depths = np.ascontiguousarray(self._read("depths in a field", depths=True).T)
        if (runtime := depth._storage.context.runtime).tracks:
            _suspicion.note_stripped(runtime, "what get_depth_buffer gave", depths)
        depth.from_numpy(depths)

    def _poll(self) -> None:
        if self._screen and self._screen.poll():
            self.running = False

    def get_events(self, tag: str | None = None) -> list[Event]:
        """Takes the waiting events, or only those of the kind `PRESS` or `RELEASE`."""
        self._poll()
        return self._input.take(tag)

    def get_event(self, tag: str | None = None) -> bool:
        """Takes the first such event, if there is one, and leaves it in `event`."""
        self._poll()
        taken = self._input.take(tag, most=1)
        self._event = taken[0] if taken else self._event
        return bool(taken)

    @property
    def event(self) -> Event:
        return self._event or Event("", "")

    def is_pressed(self, *keys: str) -> bool:
        """Whether one of the keys or mouse buttons is down."""
        return not self._input.pressed.isdisjoint(keys)

    def get_cursor_pos(self) -> tuple[float, float]:
        """From (0, 0) at the bottom left to (1, 1)."""
        return self._input.cursor
