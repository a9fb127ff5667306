"""Images, films and meshes in files: `ti.tools`."""

import typing as _typing

from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors, _out_of_scope
from pullback.taichi._display._gui import imshow
from pullback.taichi._display._images import imread, imresize, imwrite
from pullback.taichi._display._ply import PLYWriter
from pullback.taichi._display._video import VideoManager

__all__ = ["PLYWriter", "VideoManager", "imread", "imresize", "imshow", "imwrite", "write_vtk"]

write_vtk = _out_of_scope.Refused("ti.tools.write_vtk", ("VTK files", "write to_numpy() with pyevtk or meshio"))


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.tools", name, __all__)


_inner_modules.attach(__name__)
