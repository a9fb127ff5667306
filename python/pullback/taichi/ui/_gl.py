"""An OpenGL context, with its programs and what one frame has put in it."""

from __future__ import annotations

from typing import Any, TypeVar

import moderngl
import numpy as np

from pullback.taichi._display._images import Pixels
from pullback.taichi.ui._shaders import PROGRAMS

_Resource = TypeVar("_Resource")


class Gl:
    """The context must be current for every call."""

    def __init__(self, context: moderngl.Context) -> None:
        # Its stubs lack much of what is used here.
        self.context: Any = context
        self._programs: dict[str, Any] = {}
        self._transient: list[Any] = []

    def program(self, name: str, **uniforms: Any) -> Any:
        """Those uniforms that it does not use are passed over."""
        if name not in self._programs:
            stages = zip(("vertex_shader", "fragment_shader", "geometry_shader"), PROGRAMS[name], strict=False)
            self._programs[name] = self.context.program(**dict(stages))
        program = self._programs[name]
        for key, value in uniforms.items():
            if (uniform := program.get(key, None)) is not None:
                uniform.value = tuple(value.T.flat) if isinstance(value, np.ndarray) else value
        return program

    def buffer(self, data: Any) -> Any:
        return self._for_this_frame(self.context.buffer(data))

    def texture(self, rows: Pixels, unit: int) -> None:
        """Of bytes or float32, with an axis of channels."""
        kind = "f1" if rows.dtype == np.uint8 else "f4"
        texture = self.context.texture(rows.shape[1::-1], rows.shape[2], np.ascontiguousarray(rows), dtype=kind)
        texture.repeat_x = texture.repeat_y = False
        self._for_this_frame(texture).use(unit)

    def vertex_array(self, program: Any, content: list[tuple[Any, ...]], **options: Any) -> Any:
        return self._for_this_frame(self.context.vertex_array(program, content, **options))

    def end_frame(self) -> None:
        while self._transient:
            self._transient.pop().release()

    def _for_this_frame(self, resource: _Resource) -> _Resource:
        self._transient.append(resource)
        return resource
