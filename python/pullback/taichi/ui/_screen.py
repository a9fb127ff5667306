"""A window on the screen, through GLFW."""

from __future__ import annotations

import collections
import contextlib
import os
import string
import sys
from collections.abc import Iterator
from typing import Any

import glfw
import moderngl
from slimgui import imgui

from pullback.taichi.ui import constants
from pullback.taichi.ui._input import Input
from pullback.taichi.ui._panels import Panels
from pullback.taichi.ui._shapes import Drawing, WidgetKey
from pullback.taichi.ui._surface import GL_VERSION, LOCK, Surface

# By GLFW's numbers, which are also Dear ImGui's.
_BUTTONS = constants.LMB, constants.RMB, constants.MMB
# The name of each key, and what it is to a widget whose number is being typed.
_KEYS: dict[int, tuple[str, imgui.Key | None]] = {
    **{ord(letter.upper()): (letter, imgui.Key[f"KEY_{letter.upper()}"]) for letter in string.ascii_lowercase},
    **{ord(sign): (sign, None) for sign in string.digits + " ',-./;=[\\]`"},
    **{glfw.KEY_F1 + k: (f"F{k + 1}", None) for k in range(12)},
    **dict.fromkeys((glfw.KEY_LEFT_SHIFT, glfw.KEY_RIGHT_SHIFT), (constants.SHIFT, imgui.Key.MOD_SHIFT)),
    **dict.fromkeys((glfw.KEY_LEFT_CONTROL, glfw.KEY_RIGHT_CONTROL), (constants.CTRL, imgui.Key.MOD_CTRL)),
    **dict.fromkeys((glfw.KEY_LEFT_ALT, glfw.KEY_RIGHT_ALT), (constants.ALT, imgui.Key.MOD_ALT)),
    **dict.fromkeys((glfw.KEY_ENTER, glfw.KEY_KP_ENTER), (constants.RETURN, imgui.Key.KEY_ENTER)),
    glfw.KEY_UP: (constants.UP, imgui.Key.KEY_UP_ARROW),
    glfw.KEY_DOWN: (constants.DOWN, imgui.Key.KEY_DOWN_ARROW),
    glfw.KEY_LEFT: (constants.LEFT, imgui.Key.KEY_LEFT_ARROW),
    glfw.KEY_RIGHT: (constants.RIGHT, imgui.Key.KEY_RIGHT_ARROW),
    glfw.KEY_ESCAPE: (constants.ESCAPE, imgui.Key.KEY_ESCAPE),
    glfw.KEY_TAB: (constants.TAB, imgui.Key.KEY_TAB),
    glfw.KEY_BACKSPACE: (constants.BACKSPACE, imgui.Key.KEY_BACKSPACE),
    glfw.KEY_DELETE: ("Delete", imgui.Key.KEY_DELETE),
    glfw.KEY_CAPS_LOCK: (constants.CAPSLOCK, None),
}


def _create_window(name: str, size: tuple[int, int]) -> Any:
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise OSError("there is no display")
    # Otherwise each becomes a warning, also that Wayland lets no program place its window.
    complaints: collections.deque[Any] = collections.deque([b"GLFW gives no reason"], maxlen=1)
    glfw.set_error_callback(lambda _, text: complaints.append(text))
    if glfw.init():
        glfw.window_hint(glfw.CONTEXT_VERSION_MAJOR, GL_VERSION // 100)
        glfw.window_hint(glfw.CONTEXT_VERSION_MINOR, GL_VERSION // 10 % 10)
        glfw.window_hint(glfw.OPENGL_PROFILE, glfw.OPENGL_CORE_PROFILE)
        glfw.window_hint(glfw.OPENGL_FORWARD_COMPAT, True)
        glfw.window_hint(glfw.VISIBLE, False)
        if window := glfw.create_window(*size, name.encode(errors="replace").decode(), None, None):
            return window
    raise OSError(complaints[0].decode(errors="replace"))


class _Loader:
    """Finds OpenGL's functions for moderngl, whether the window's context is of GLX or of EGL."""

    @staticmethod
    def load_opengl_function(name: str) -> Any:
        return glfw.get_proc_address(name) or 0


class Screen:
    def __init__(self, name: str, size: tuple[int, int], corner: list[float], vsync: bool, input: Input) -> None:
        """Raises OSError if there is no display, or no OpenGL on it."""
        self._window = window = _create_window(name, size)
        self._input = input
        glfw.set_window_pos(window, *map(int, corner))
        glfw.show_window(window)
        with LOCK, self._made_current():
            glfw.swap_interval(int(bool(vsync)))
            moderngl.init_context(_Loader())
            self._context: Any = moderngl.get_context()
            self._panels = Panels()
        self.surface = Surface(self._context, self._made_current, self._panels)
        glfw.set_key_callback(window, self._on_key)
        glfw.set_mouse_button_callback(window, self._on_button)
        glfw.set_cursor_pos_callback(window, self._on_motion)
        glfw.set_scroll_callback(window, lambda _, x, y: self._widgets().add_mouse_wheel_event(x, y))
        glfw.set_char_callback(window, lambda _, code: self._widgets().add_input_character(code))
        self._on_motion(window, *glfw.get_cursor_pos(window))

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        glfw.make_context_current(self._window)
        try:
            yield
        finally:
            glfw.make_context_current(None)  # type: ignore[arg-type]

    def _widgets(self) -> imgui.IO:
        self._panels.select()
        return self._panels.io

    def _on_key(self, window: Any, key: int, scancode: int, action: int, modifiers: int) -> None:
        if key in _KEYS and action != glfw.REPEAT:
            name, widget_key = _KEYS[key]
            self._input.post(name, action == glfw.PRESS)
            if widget_key is not None:
                self._widgets().add_key_event(widget_key, action == glfw.PRESS)

    def _on_button(self, window: Any, button: int, action: int, modifiers: int) -> None:
        if button < len(_BUTTONS):
            self._input.post(_BUTTONS[button], action == glfw.PRESS)
            self._widgets().add_mouse_button_event(button, action == glfw.PRESS)

    def _on_motion(self, window: Any, x: float, y: float) -> None:
        width, height = glfw.get_window_size(window)
        if width and height and (pixels := self.size()):
            self._input.cursor = x / width, 1 - y / height
            self._widgets().add_mouse_pos_event(x / width * pixels[0], y / height * pixels[1])

    def size(self) -> tuple[int, int] | None:
        """In pixels. None while it is minimised."""
        width, height = glfw.get_framebuffer_size(self._window)
        return (width, height) if width and height else None

    def poll(self) -> bool:
        """Takes in what the user did. Whether that was to close the window."""
        with LOCK:
            glfw.poll_events()
        closes = bool(glfw.window_should_close(self._window))
        glfw.set_window_should_close(self._window, False)
        return closes

    def show(self, drawing: Drawing) -> dict[WidgetKey, Any]:
        """Gives the new values of the widgets that the user has changed."""
        with self.surface.rendered(drawing) as target:
            self._context.copy_framebuffer(self._context.detect_framebuffer(0), target)
            glfw.swap_buffers(self._window)
        edits, self._panels.edits = self._panels.edits, {}
        return edits

    def close(self) -> None:
        with LOCK:
            glfw.destroy_window(self._window)
            self._panels.close()
