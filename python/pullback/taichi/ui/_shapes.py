"""What a frame is made of. Each thing owns its arrays, so it can be drawn at any later time, or never."""

from __future__ import annotations

import dataclasses

import numpy as np

from pullback.taichi._display._images import Pixels


@dataclasses.dataclass
class Discs:
    """Circles on a canvas, and spheres in a scene."""

    positions: Pixels
    colours: Pixels
    radii: Pixels


@dataclasses.dataclass
class Lines:
    positions: Pixels
    colours: Pixels
    elements: Pixels
    # In heights of the window on a canvas, and in pixels in a scene.
    width: float


@dataclasses.dataclass
class Triangles:
    positions: Pixels
    colours: Pixels
    elements: Pixels
    normals: Pixels | None = None
    transforms: Pixels = dataclasses.field(default_factory=lambda: np.eye(4, dtype=np.float32)[None])
    two_sided: bool = False
    wireframe: bool = False


Shape = Discs | Lines | Triangles


@dataclasses.dataclass
class Backdrop:
    """An image that is stretched over the window."""

    pixels: Pixels
    # Row by row, from the bottom.
    depths: Pixels | None = None


@dataclasses.dataclass
class Lens:
    is_orthogonal: bool = False
    fov: float = 45
    # The defaults are Taichi's, in which `top` is the lower edge.
    left: float = -1
    right: float = 1
    top: float = -1
    bottom: float = 1
    near: float = 0.1
    far: float = 1000

    def matrix(self, aspect: float) -> Pixels:
        """For column vectors. Depth runs from 1 at the near plane to 0 at the far one."""
        matrix, depth = np.zeros((4, 4)), self.far - self.near
        if self.is_orthogonal:
            for axis, (low, high) in enumerate([(self.left, self.right), (self.top, self.bottom)]):
                matrix[axis, [axis, 3]] = 2 / (high - low), (low + high) / (low - high)
            matrix[2:, 2:] = [1 / depth, self.far / depth], [0, 1]
        else:
            matrix[1, 1] = 1 / np.tan(np.radians(self.fov) / 2)
            matrix[0, 0] = matrix[1, 1] / aspect
            matrix[2:, 2:] = [self.near / depth, self.near * self.far / depth], [-1, 0]
        return matrix


@dataclasses.dataclass
class View:
    """A scene, as a camera saw it."""

    shapes: list[Shape]
    # From the world's coordinates to the camera's.
    matrix: Pixels
    lens: Lens
    ambient: list[float]
    # A position and a colour for each.
    lights: list[tuple[list[float], list[float]]]


Layer = Shape | Backdrop | View


def size_of(layer: Layer) -> int:
    """Roughly, in bytes."""
    own = 1000 + sum(value.nbytes for value in vars(layer).values() if isinstance(value, np.ndarray))
    return own + (sum(map(size_of, layer.shapes)) if isinstance(layer, View) else 0)


@dataclasses.dataclass
class Widget:
    # The name of the method that made it.
    kind: str
    label: str
    # How many alike came before it in its panel.
    ordinal: int
    arguments: tuple[object, ...]


# The panel's name, and the widget's kind, label and ordinal.
WidgetKey = tuple[str, str, str, int]


@dataclasses.dataclass
class Panel:
    name: str
    # Its left, top, width and height, as shares of the window. Without them it fits its widgets.
    place: list[float] | None
    widgets: list[Widget] = dataclasses.field(default_factory=list)

    def key_of(self, widget: Widget) -> WidgetKey:
        return self.name, widget.kind, widget.label, widget.ordinal


@dataclasses.dataclass
class Drawing:
    size: tuple[int, int]
    background: list[float]
    layers: list[Layer] = dataclasses.field(default_factory=list)
    panels: dict[str, Panel] = dataclasses.field(default_factory=dict)
