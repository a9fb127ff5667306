"""What `ti.GUI` and `ti.ui.Window` share: a window where there is a display, and otherwise frames in files."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pullback import _warnings
from pullback._core import InvalidArgument
from pullback.taichi._display import _frames

MAX_SIDE = 8192
# How many more frames a program may show after its window was closed, to finish its loop.
_FRAMES_OF_GRACE = 5

_Window = TypeVar("_Window")


def require_resolution(res: Any) -> tuple[int, int]:
    sides = (res, res) if np.ndim(res) == 0 else tuple(res)
    if len(sides) != 2 or not all(hasattr(side, "__index__") and 1 <= side <= MAX_SIDE for side in sides):
        raise InvalidArgument(f"res is {res!r} but must be an integer from 1 to {MAX_SIDE}, or two of them")
    return int(sides[0]), int(sides[1])


def _frame_limit() -> float:
    text = os.environ.get("PULLBACK_GUI_FRAMES")
    if text and not (text.isdecimal() and int(text) > 0):
        raise InvalidArgument(f"PULLBACK_GUI_FRAMES is {text!r} but must be a positive integer")
    return int(text) if text else math.inf


class Showing:
    """The course of a run of frames. Whoever owns the window draws them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.running = True
        self._limit = _frame_limit()
        self._count = 0
        self._closed_at: int | None = None
        self._shown_at = 0.0
        self._recorder: _frames.Recorder | None = None
        self._notice = ""

    def open(self, make_window: Callable[[], _Window]) -> _Window | None:
        """`make_window` raises ImportError or OSError if there can be none."""
        if os.environ.get("TI_GUI_SHOW") == "0":
            return None
        folder = os.environ.get("PULLBACK_GUI_DIR")
        if folder is not None:
            self._recorder = _frames.recorder_for(folder, self.name) if folder else None
            return None
        try:
            return make_window()
        except (ImportError, OSError) as error:
            self._recorder = _frames.recorder_for("pullback-frames", self.name)
            self._notice = (
                f"there is no window ({error}), so up to {_frames.MOST_FRAMES} frames go to "
                f"{self._recorder.folder}; PULLBACK_GUI_FRAMES=N ends the run after N frames"
            )
            return None

    def exit_if_closed(self) -> None:
        if self.running:
            self._closed_at = None
        elif self._closed_at is not None and self._count >= self._closed_at + _FRAMES_OF_GRACE:
            print(f"The window {self.name!r} was closed, so the program ends.", file=sys.stderr)
            raise SystemExit

    def record(self, frame: _frames.Frame) -> None:
        """The frame must not change afterwards."""
        if self._recorder:
            if notice := self._notice:
                self._notice = ""
                _warnings.warn(notice)
            self._recorder.record(frame)

    def pace(self, fps_limit: float | None) -> None:
        if fps_limit and (wait := self._shown_at + 1 / fps_limit - time.monotonic()) > 0:
            time.sleep(wait)
        self._shown_at = time.monotonic()

    def count_frame(self) -> bool:
        """Whether it is time to close."""
        self._count += 1
        return self._count >= self._limit and self._closed_at is None

    def close(self) -> None:
        """Gives the program a few frames to notice."""
        self.running, self._closed_at = False, self._count

    def finish(self) -> None:
        recorder, self._recorder, self.running = self._recorder, None, False
        if recorder:
            recorder.flush()
