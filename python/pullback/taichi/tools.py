"""Images, films and meshes in files: `ti.tools`."""

import typing as _typing

from pullback.taichi._base import _errors
from pullback.taichi._display._gui import imshow
from pullback.taichi._display._images import imread, imresize, imwrite
from pullback.taichi._display._ply import PLYWriter
from pullback.taichi._display._video import VideoManager

__all__ = ["PLYWriter", "VideoManager", "imread", "imresize", "imshow", "imwrite"]


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.tools", name, __all__)
