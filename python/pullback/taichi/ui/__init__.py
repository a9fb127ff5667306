"""Taichi's GGUI: windows with a canvas, a 3-D scene and widgets. Drawing them takes the extra `pullback[ui]`."""

import typing as _typing

from pullback.taichi._base import _errors
from pullback.taichi.ui import constants as _constants
from pullback.taichi.ui._extra import check_ggui_availability
from pullback.taichi.ui.camera import Camera, ProjectionMode, make_camera
from pullback.taichi.ui.canvas import Canvas
from pullback.taichi.ui.constants import *  # noqa: F403
from pullback.taichi.ui.gui import GUI, hex_to_rgb, rgb_to_hex
from pullback.taichi.ui.imgui import Gui
from pullback.taichi.ui.scene import Scene
from pullback.taichi.ui.window import Window

__all__ = [
    "GUI",
    "Camera",
    "Canvas",
    "Gui",
    "ProjectionMode",
    "Scene",
    "Window",
    "check_ggui_availability",
    "hex_to_rgb",
    "make_camera",
    "rgb_to_hex",
]
__all__ += [name for name in vars(_constants) if name.isupper()]


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.ui", name, __all__)
