"""Things in space, and the light on them."""

from __future__ import annotations

from typing import Any

from pullback._core import Error, InvalidArgument
from pullback.taichi._display._images import Pixels
from pullback.taichi.ui import _arguments as arguments
from pullback.taichi.ui._shapes import Discs, Lens, Lines, Shape, Triangles, View
from pullback.taichi.ui.camera import Camera

__all__ = ["Scene", "SceneV2"]

GREY = 0.5, 0.5, 0.5


class Scene:
    """`canvas.scene(scene)` takes its shapes and point lights. The camera and the ambient light stay.

    Vertices, and whatever is given for each, are fields, ndarrays, NumPy arrays or tensors, and are read at the call.
    An offset and a count choose a part of them.
    """

    def __init__(self) -> None:
        self._camera: tuple[Pixels, Lens] | None = None
        self._ambient = [0.0, 0.0, 0.0]
        self._clear()

    def set_camera(self, camera: Camera) -> None:
        """As it is now."""
        if not isinstance(camera, Camera):
            raise InvalidArgument(f"camera is of type {type(camera).__name__} but must be a ti.ui.Camera")
        self._camera = camera._snapshot()

    def ambient_light(self, color: Any) -> None:
        self._ambient = arguments.colour("color", color)[:3]

    def point_light(self, pos: Any, color: Any) -> None:
        """It does not fade with distance, and casts no shadow."""
        self._lights.append((arguments.numbers("pos", pos), arguments.colour("color", color)[:3]))

    def particles(
        self,
        centers: Any,
        radius: float,
        color: Any = GREY,
        per_vertex_color: Any = None,
        per_vertex_radius: Any = None,
        index_offset: int = 0,
        index_count: int | None = None,
    ) -> None:
        """Spheres, with radii in the units of the scene."""
        positions, part = arguments.points("centers", centers), arguments.span("index", index_offset, index_count)
        colours = arguments.colours(color, per_vertex_color, len(positions))
        radii = arguments.radii(radius, per_vertex_radius, len(positions))
        self._shapes.append(Discs(positions[part], colours[part], radii[part]))

    def lines(
        self,
        vertices: Any,
        width: float,
        indices: Any = None,
        color: Any = GREY,
        per_vertex_color: Any = None,
        vertex_offset: int = 0,
        vertex_count: int | None = None,
        index_offset: int = 0,
        index_count: int | None = None,
    ) -> None:
        """One for each pair of indices, or else of vertices. The width is in pixels, and light changes nothing."""
        positions = arguments.points("vertices", vertices)
        spans = (
            arguments.span("vertex", vertex_offset, vertex_count),
            arguments.span("index", index_offset, index_count),
        )
        colours = arguments.colours(color, per_vertex_color, len(positions))
        ends = arguments.elements(indices, 2, len(positions), *spans)
        self._shapes.append(Lines(positions, colours, ends, arguments.number("width", width)))

    def mesh(
        self,
        vertices: Any,
        indices: Any = None,
        normals: Any = None,
        color: Any = GREY,
        per_vertex_color: Any = None,
        two_sided: bool = False,
        vertex_offset: int = 0,
        vertex_count: int | None = None,
        index_offset: int = 0,
        index_count: int | None = None,
        show_wireframe: bool = False,
    ) -> None:
        """A triangle for each three indices, or else vertices. Seen from its front, they run anticlockwise."""
        self.mesh_instance(
            *(vertices, indices, normals, color, per_vertex_color, two_sided),
            vertex_offset=vertex_offset,
            vertex_count=vertex_count,
            index_offset=index_offset,
            index_count=index_count,
            show_wireframe=show_wireframe,
        )

    def mesh_instance(
        self,
        vertices: Any,
        indices: Any = None,
        normals: Any = None,
        color: Any = GREY,
        per_vertex_color: Any = None,
        two_sided: bool = False,
        transforms: Any = None,
        instance_offset: int = 0,
        instance_count: int | None = None,
        vertex_offset: int = 0,
        vertex_count: int | None = None,
        index_offset: int = 0,
        index_count: int | None = None,
        show_wireframe: bool = False,
    ) -> None:
        """A mesh, once for each 4 x 4 matrix of `transforms`."""
        positions = arguments.points("vertices", vertices)
        spans = (
            arguments.span("vertex", vertex_offset, vertex_count),
            arguments.span("index", index_offset, index_count),
        )
        colours = arguments.colours(color, per_vertex_color, len(positions))
        corners = arguments.elements(indices, 3, len(positions), *spans)
        mesh = Triangles(positions, colours, corners, two_sided=bool(two_sided), wireframe=bool(show_wireframe))
        if normals is not None:
            mesh.normals = arguments.floats(arguments.per_vertex("normals", normals, len(positions), (3,)))
        if transforms is not None:
            part = arguments.span("instance", instance_offset, instance_count)
            mesh.transforms = arguments.floats(arguments.rows("transforms", transforms, (4, 4))[part])
        self._shapes.append(mesh)

    def _clear(self) -> None:
        self._shapes: list[Shape] = []
        self._lights: list[tuple[list[float], list[float]]] = []

    def _take_view(self) -> View:
        if self._camera is None and self._shapes:
            raise Error("the scene has no camera; call scene.set_camera(camera) before canvas.scene(scene)")
        view = View(self._shapes, *(self._camera or Camera()._snapshot()), self._ambient, self._lights)
        self._clear()
        return view


# Taichi's name for the class of `window.get_scene()`.
SceneV2 = Scene
