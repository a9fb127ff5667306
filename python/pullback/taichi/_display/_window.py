"""A GUI's window, on Tk."""

from __future__ import annotations

import contextlib
import functools
import tkinter
from collections.abc import Callable
from typing import Any

from pullback.taichi._display import _views
from pullback.taichi._display._canvas import Canvas
from pullback.taichi._display._events import MOUSE_BUTTONS, MOVE, WHEEL, EventType, Input, WidgetValue

# Before Tk 8.7, X reports the wheel as two more buttons.
_WHEEL_BUTTONS = {4: 120, 5: -120}


class Window:
    def __init__(
        self, name: str, size: tuple[int, int], fullscreen: bool, input: Input, on_close: Callable[[], None]
    ) -> None:
        """Raises OSError if there is no display."""
        try:
            self._root = root = tkinter.Tk()
        except tkinter.TclError as error:
            raise OSError(str(error)) from None
        self._input = input
        self._size = (root.winfo_screenwidth(), root.winfo_screenheight()) if fullscreen else size
        self._refreshers: list[Callable[[], None]] = []
        self._interrupt: BaseException | None = None
        # Tk would print a Ctrl-C that arrives during a callback, and carry on.
        root.report_callback_exception = lambda _, error, __: setattr(self, "_interrupt", error)
        root.title(name)
        root.attributes("-fullscreen", fullscreen)
        root.resizable(fullscreen, fullscreen)
        self._panel = tkinter.Frame(root)
        self._panel.pack(side="right", fill="y")
        self._view = _views.view_in(root, self._size, is_stretched=self._size != size)
        view = self._view.widget
        view.pack(side="left")

        root.protocol("WM_DELETE_WINDOW", on_close)
        root.bind("<KeyPress>", functools.partial(self._on_key, EventType.Press))
        root.bind("<KeyRelease>", functools.partial(self._on_key, EventType.Release))
        root.bind("<MouseWheel>", lambda event: input.post(EventType.Move, WHEEL, (0, event.delta)))
        view.bind("<ButtonPress>", functools.partial(self._on_mouse, EventType.Press))
        view.bind("<ButtonRelease>", functools.partial(self._on_mouse, EventType.Release))
        view.bind("<Motion>", functools.partial(self._on_mouse, EventType.Move))
        self.poll()

    def _on_key(self, type: EventType, event: Any) -> None:
        key = " " if event.keysym == "space" else event.keysym
        self._input.post(type, key.lower() if len(key) == 1 else key)

    def _on_mouse(self, type: EventType, event: Any) -> None:
        self._input.cursor = event.x / self._size[0], 1 - (event.y + 1) / self._size[1]
        if type is EventType.Move:
            self._input.post(type, MOVE)
        elif 1 <= event.num <= len(MOUSE_BUTTONS):
            self._input.post(type, MOUSE_BUTTONS[event.num - 1])
        elif type is EventType.Press and event.num in _WHEEL_BUTTONS:
            self._input.post(EventType.Move, WHEEL, (0, _WHEEL_BUTTONS[event.num]))

    def add_slider(self, text: str, widget: WidgetValue, minimum: float, maximum: float, step: float) -> None:
        scale = tkinter.Scale(
            self._panel, label=text, from_=minimum, to=maximum, resolution=step, orient="horizontal", length=160
        )
        scale.pack()
        shown = widget.value

        def refresh() -> None:
            nonlocal shown
            if scale.get() != shown:
                widget.value = float(scale.get())
            # Tk rounds what the program sets to a step, and that must not count as the user's doing.
            scale.set(widget.value)
            shown = scale.get()

        self._refreshers.append(refresh)

    def add_label(self, text: str, widget: WidgetValue) -> None:
        label = tkinter.Label(self._panel, anchor="w", width=max(22, len(text) + 12))
        label.pack(fill="x")

        def refresh() -> None:
            label["text"] = f"{text}: {widget.value:.5g}"

        self._refreshers.append(refresh)

    def add_button(self, text: str, key: str) -> None:
        tkinter.Button(self._panel, text=text, command=lambda: self._input.post(EventType.Press, key)).pack(fill="x")

    def poll(self) -> None:
        self._root.update()
        for refresh in self._refreshers:
            refresh()
        if interrupt := self._interrupt:
            self._interrupt = None
            raise interrupt

    def show(self, canvas: Canvas) -> None:
        self._view.show(canvas)

    def close(self) -> None:
        # It may be closed already. If another thread collects the GUI, Tk refuses, and the window stays.
        with contextlib.suppress(tkinter.TclError, RuntimeError):
            self._root.destroy()
