"""The part of a Tk window that shows the picture."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import tkinter
from ctypes import c_char_p, c_int, c_ulong, c_void_p

import numpy as np
from PIL import ImageTk

from pullback.taichi._display._canvas import Canvas

_Z_PIXMAP, _LSB_FIRST = 2, 0


class PhotoView:
    """It works wherever Tk does."""

    def __init__(self, root: tkinter.Tk, size: tuple[int, int]) -> None:
        self._size = size
        self._photo = ImageTk.PhotoImage("RGB", size, master=root)
        self.widget: tkinter.Widget = tkinter.Label(root, image=self._photo, borderwidth=0, highlightthickness=0)

    def show(self, canvas: Canvas) -> None:
        self._photo.paste(canvas.picture().resize(self._size))


class _Visual(ctypes.Structure):
    _fields_ = (("extension", c_void_p), ("id", c_ulong), ("kind", c_int), ("masks", c_ulong * 3))


@functools.cache
def _xlib() -> ctypes.CDLL:
    xlib = ctypes.CDLL("libX11.so.6")
    for name, result, arguments in [
        ("XOpenDisplay", c_void_p, [c_char_p]),
        ("XCloseDisplay", c_int, [c_void_p]),
        ("XDefaultScreen", c_int, [c_void_p]),
        ("XImageByteOrder", c_int, [c_void_p]),
        ("XDefaultVisual", ctypes.POINTER(_Visual), [c_void_p, c_int]),
        ("XDefaultGC", c_void_p, [c_void_p, c_int]),
        ("XCreateImage", c_void_p, [c_void_p, c_void_p, *[c_int] * 3, c_void_p, *[c_int] * 4]),
        ("XPutImage", c_int, [c_void_p, c_ulong, c_void_p, c_void_p, *[c_int] * 6]),
        ("XSync", c_int, [c_void_p, c_int]),
        ("XFree", c_int, [c_void_p]),
    ]:
        function = getattr(xlib, name)
        function.restype, function.argtypes = result, arguments
    return xlib


class XView:
    """Hands the canvas's rows to the X server as they are. Tk's own way takes longer than drawing them does."""

    def __init__(self, root: tkinter.Tk, size: tuple[int, int]) -> None:
        """Raises OSError unless the server's pixels are like ours."""
        xlib = _xlib()
        self._display = display = xlib.XOpenDisplay(root.winfo_screen().encode())
        if not display:
            raise OSError("the X server takes no more connections")
        screen = xlib.XDefaultScreen(display)
        visual = xlib.XDefaultVisual(display, screen)
        is_alike = xlib.XImageByteOrder(display) == _LSB_FIRST and sys.byteorder == "little"
        if not (is_alike and root.winfo_depth() == 24 and list(visual.contents.masks) == [0xFF0000, 0xFF00, 0xFF]):
            xlib.XCloseDisplay(display)
            raise OSError("the X server has pixels of another kind")
        self._size, self._rows = size, np.zeros(size[::-1], np.uint32)
        self._image = xlib.XCreateImage(display, visual, 24, _Z_PIXMAP, 0, self._rows.ctypes.data, *size, 32, 0)
        self._context = xlib.XDefaultGC(display, screen)
        # The server's name for the widget. Only an exposure proves that it has made it.
        self._target: int | None = None
        self.widget: tkinter.Widget = tkinter.Frame(root, width=size[0], height=size[1], background="")
        self.widget.bind("<Expose>", self._on_expose)
        self.widget.bind("<Destroy>", self._on_destroy)

    def show(self, canvas: Canvas) -> None:
        canvas.read_rows(self._rows)
        self._put()

    def _put(self) -> None:
        if self._target is not None:
            _xlib().XPutImage(self._display, self._target, self._context, self._image, 0, 0, 0, 0, *self._size)
            _xlib().XSync(self._display, False)

    def _on_expose(self, event: object) -> None:
        self._target = self.widget.winfo_id()
        self._put()

    def _on_destroy(self, event: object) -> None:
        self._target = None
        _xlib().XFree(self._image)
        _xlib().XCloseDisplay(self._display)


def view_in(root: tkinter.Tk, size: tuple[int, int], is_stretched: bool) -> PhotoView | XView:
    if not is_stretched and root.tk.call("tk", "windowingsystem") == "x11":
        with contextlib.suppress(OSError):
            return XView(root, size)
    return PhotoView(root, size)
