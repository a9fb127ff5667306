"""Where a window's frames go when there is no display."""

from __future__ import annotations

import atexit
import functools
import re
from pathlib import Path
from typing import Protocol

from PIL import Image

from pullback import _warnings
from pullback._core import Error
from pullback.taichi._display import _images

MOST_FRAMES = 128


class Frame(Protocol):
    def picture(self) -> Image.Image: ...


class Recorder:
    """Keeps an even sample of a run, and its last frame: when the folder is full, every second frame goes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._count = 0
        self._stride = 1
        self._written: set[int] = set()
        self._last: Frame | None = None
        self._failed = False
        atexit.register(self.flush)

    def record(self, frame: Frame) -> None:
        self._last = frame
        self._count += 1
        if (self._count - 1) % self._stride == 0:
            self.flush()

    def flush(self) -> None:
        frame, self._last = self._last, None
        if frame is None or self._failed:
            return
        try:
            picture = frame.picture()
            self._make_room()
            _images.save(picture, self._path(self._count - 1))
            self._written.add(self._count - 1)
        except (OSError, Error) as error:
            self._failed = True
            _warnings.warn(f"frames cannot be written to {self.folder}, so they are dropped: {error}")

    def _path(self, frame: int) -> Path:
        return self.folder / f"frame-{frame:08}.png"

    def _make_room(self) -> None:
        if not self._written:
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in self.folder.glob(f"frame-{'[0-9]' * 8}.png"):
                stale.unlink(missing_ok=True)
        if len(self._written) == MOST_FRAMES:
            self._stride *= 2
            for frame in [frame for frame in self._written if frame % self._stride]:
                self._path(frame).unlink(missing_ok=True)
                self._written.remove(frame)


# GUIs of one name share a folder and its limit, since some programs make a new one for each picture.
_recorder = functools.cache(Recorder)


def recorder_for(parent: str, name: str) -> Recorder:
    return _recorder(Path(parent).absolute() / (re.sub(r"\W+", "-", name)[:60].strip("-") or "untitled"))
