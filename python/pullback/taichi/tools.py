"""Images, films and meshes in files: `ti.tools`."""

import typing as _typing

from pullback.taichi import _errors
from pullback.taichi._gui import imshow
from pullback.taichi._images import imread, imresize, imwrite
from pullback.taichi._ply import PLYWriter
from pullback.taichi._video import VideoManager

__all__ = ["PLYWriter", "VideoManager", "imread", "imresize", "imshow", "imwrite"]


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.tools", name)
