"""Draws the layers of a frame."""

from __future__ import annotations

from typing import Any

import moderngl
import numpy as np

from pullback.taichi._display._canvas import Canvas
from pullback.taichi._display._images import Pixels
from pullback.taichi.ui._arguments import floats
from pullback.taichi.ui._gl import Gl
from pullback.taichi.ui._shapes import Backdrop, Discs, Drawing, Lines, Shape, Triangles, View

# From the unit square, whatever the z, to the window.
_CANVAS = {
    "view": np.eye(4),
    "projection": np.array([[2, 0, 0, -1], [0, 2, 0, -1], [0, 0, 0, 0.5], [0, 0, 0, 1]]),
    "is_lit": False,
}


def draw_layers(gl: Gl, drawing: Drawing) -> None:
    for layer in drawing.layers:
        if isinstance(layer, Backdrop):
            _draw_backdrop(gl, layer)
        elif isinstance(layer, View):
            _draw_view(gl, layer, drawing.size)
        else:
            gl.context.enable_only(moderngl.NOTHING)
            _draw_shape(gl, layer, _CANVAS | {"window": drawing.size})
        gl.end_frame()


def _draw_backdrop(gl: Gl, backdrop: Backdrop) -> None:
    largest = gl.context.info["GL_MAX_TEXTURE_SIZE"]
    across, up = (-(-side // largest) for side in backdrop.pixels.shape[:2])
    canvas = Canvas.of_image(backdrop.pixels[::across, ::up])
    gl.texture(canvas.rows().view(np.uint8).reshape(*canvas.size[::-1], 4), 0)
    gl.texture(np.zeros((1, 1, 1), np.float32) if backdrop.depths is None else backdrop.depths[..., None], 1)
    gl.context.enable_only(moderngl.DEPTH_TEST)
    gl.context.depth_func = "1"
    gl.vertex_array(gl.program("backdrop", image=0, depths=1), []).render(vertices=3)


def _draw_view(gl: Gl, view: View, size: tuple[int, int]) -> None:
    lights = np.array(view.lights or np.zeros((1, 2, 3)))
    lights[:, 0] = lights[:, 0] @ view.matrix[:3, :3].T + view.matrix[:3, 3]
    gl.texture(floats(lights), 0)
    gl.context.enable_only(moderngl.DEPTH_TEST | moderngl.BLEND)
    gl.context.depth_func = ">="
    uniforms = {
        "window": size,
        "view": view.matrix,
        "projection": view.lens.matrix(size[0] / size[1]),
        "is_orthogonal": view.lens.is_orthogonal,
        "is_lit": True,
        "ambient": tuple(view.ambient),
        "light_count": len(view.lights),
        "lights": 0,
    }
    for shape in view.shapes:
        _draw_shape(gl, shape, uniforms)


def _draw_shape(gl: Gl, shape: Shape, uniforms: dict[str, Any]) -> None:
    if not (shape.positions if isinstance(shape, Discs) else shape.elements).size:
        return
    in_scene = uniforms["is_lit"]
    content = [_attribute(gl, "position", shape.positions), _attribute(gl, "colour", shape.colours)]
    if isinstance(shape, Discs):
        program = gl.program("spheres" if in_scene else "circles", **uniforms)
        content.append(_attribute(gl, "radius", shape.radii))
        gl.vertex_array(program, content).render(moderngl.POINTS, len(shape.positions))
    elif isinstance(shape, Lines):
        radius = shape.width / 2 * (1 if in_scene else uniforms["window"][1])
        content.append(_attribute(gl, "radius", np.broadcast_to(radius, len(shape.positions))))
        lines = gl.vertex_array(gl.program("lines", **uniforms), content, index_buffer=gl.buffer(shape.elements))
        lines.render(moderngl.LINES)
    elif shape.transforms.size:
        normals = shape.positions if not in_scene else _normals(shape) if shape.normals is None else shape.normals
        content.append(_attribute(gl, "normal", normals))
        content.append((gl.buffer(floats(shape.transforms.swapaxes(1, 2))), "16f/i", "transform"))
        program = gl.program("mesh", is_two_sided=shape.two_sided, **uniforms)
        gl.context.wireframe = shape.wireframe
        mesh = gl.vertex_array(program, content, index_buffer=gl.buffer(shape.elements))
        mesh.render(moderngl.TRIANGLES, instances=len(shape.transforms))
        gl.context.wireframe = False


def _attribute(gl: Gl, name: str, values: Pixels) -> tuple[Any, str, str]:
    """A value that is the same for all vertices is sent once."""
    is_shared = values.strides[0] == 0
    layout = f"{values[0].size}f{'/r' if is_shared else ''}"
    return gl.buffer(floats(values[:1] if is_shared else values)), layout, name


def _normals(mesh: Triangles) -> Pixels:
    """At each vertex, the mean direction of the triangles around it."""
    with np.errstate(all="ignore"):
        a, b, c = mesh.positions[mesh.elements.T].astype(float)
        faces = _unit(np.cross(b - a, c - a))
        sums = [np.bincount(mesh.elements.ravel(), axis.repeat(3), len(mesh.positions)) for axis in faces.T]
        return _unit(np.stack(sums, 1))


def _unit(vectors: Pixels) -> Pixels:
    return np.asarray(np.nan_to_num(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)))
