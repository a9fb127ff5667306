"""Where frames are rendered: the OpenGL context of a window, or one without a window that the whole process shares."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import moderngl
import numpy as np

from pullback._core import Error
from pullback.taichi._display._images import Pixels
from pullback.taichi.ui._gl import Gl
from pullback.taichi.ui._layers import draw_layers
from pullback.taichi.ui._panels import Panels
from pullback.taichi.ui._shapes import Drawing

GL_VERSION = 330
# EGL also lists devices that cannot draw, such as a GPU whose driver a container lacks. Mesa's software comes last.
_MOST_DEVICES = 20
# Dear ImGui's current context is one for the whole process.
LOCK = threading.RLock()


class Surface:
    """Arrays have the window's rows for their first axis, from the bottom up."""

    def __init__(
        self, context: moderngl.Context, made_current: Callable[[], AbstractContextManager[Any]], panels: Panels | None
    ) -> None:
        """Only a window has `panels` that last from frame to frame."""
        self._gl, self._made_current, self._panels = Gl(context), made_current, panels
        self._target: Any = None
        self._laid_out_at = time.monotonic()

    def colours(self, drawing: Drawing) -> Pixels:
        """Opaque RGBA bytes."""
        rows = np.empty((*drawing.size[::-1], 4), np.uint8)
        with self.rendered(drawing) as target:
            target.read_into(rows, components=4)
        return rows

    def depths(self, drawing: Drawing) -> Pixels:
        rows = np.empty(drawing.size[::-1], np.float32)
        with self.rendered(drawing) as target:
            target.read_into(rows, components=1, attachment=-1, dtype="f4")
        return rows

    @contextlib.contextmanager
    def rendered(self, drawing: Drawing) -> Iterator[Any]:
        """The framebuffer that holds it, while the context is current."""
        with LOCK, self._made_current():
            context = self._gl.context
            self._resize(drawing.size)
            self._target.use()
            self._target.clear(*drawing.background, 1.0, depth=0.0)
            context.blend_func = moderngl.SRC_ALPHA, moderngl.ONE_MINUS_SRC_ALPHA, moderngl.ZERO, moderngl.ONE
            draw_layers(self._gl, drawing)
            self._draw_panels(drawing)
            yield self._target

    def _resize(self, size: tuple[int, int]) -> None:
        if self._target and self._target.size == size:
            return
        old, self._target, context = self._target, None, self._gl.context
        for part in (*old.color_attachments, old.depth_attachment, old) if old else ():
            part.release()
        self._target = context.framebuffer(context.renderbuffer(size), context.depth_renderbuffer(size))

    def _draw_panels(self, drawing: Drawing) -> None:
        if self._panels:
            before, self._laid_out_at = self._laid_out_at, time.monotonic()
            self._panels.lay_out(drawing, self._laid_out_at - before)
            if drawing.panels:
                self._panels.draw(self._gl, drawing.size)
        elif drawing.panels:
            with contextlib.closing(Panels()) as panels:
                # The first time only finds their sizes.
                panels.lay_out(drawing)
                panels.lay_out(drawing)
                panels.draw(self._gl, drawing.size)


def off_screen() -> Surface:
    surface, process = _first_off_screen()
    if process != os.getpid():
        # The driver would wait for ever for threads that the fork left behind.
        raise Error("ti.ui cannot draw in a fork of a process that has drawn; start workers with the method 'spawn'")
    return surface


@functools.cache
def _first_off_screen() -> tuple[Surface, int]:
    on_linux = sys.platform == "linux"
    attempts: list[dict[str, Any]] = [{"backend": "egl", "device_index": k} for k in range(_MOST_DEVICES * on_linux)]
    failures = []
    for options in [*attempts, {}]:
        try:
            context: Any = moderngl.create_context(GL_VERSION, standalone=True, **options)
        except Exception as error:  # glcontext raises nothing more specific.
            failures.append(error)
            continue
        # A thread can have only one context, of EGL or of GLX, so none stays current between frames.
        context.__exit__(None, None, None)
        return Surface(context, lambda: context, None), os.getpid()  # noqa: B023
    raise Error(
        f"ti.ui cannot draw without OpenGL 3.3 ({failures[0]}). Mesa's software driver will do; on Debian and Ubuntu: "
        "apt-get install libegl1 libgl1 libgl1-mesa-dri"
    )
