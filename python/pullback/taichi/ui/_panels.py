"""Lays out and draws the widgets of a frame, with Dear ImGui."""

from __future__ import annotations

import ctypes
from typing import Any

import moderngl
import numpy as np
from slimgui import imgui

from pullback.taichi.ui._gl import Gl
from pullback.taichi.ui._shapes import Drawing, Panel, Widget, WidgetKey

_EDITORS: dict[str, Any] = {
    "checkbox": imgui.checkbox,
    "slider_int": imgui.slider_int,
    "slider_float": imgui.slider_float,
    "color_edit_3": imgui.color_edit3,
    "button": lambda label, _: (imgui.button(label), True),
}


class Panels:
    """It remembers where the user has dragged them, and what is being edited."""

    def __init__(self) -> None:
        self._context = imgui.create_context()
        self.select()
        self.io = imgui.get_io()
        self.io.ini_filename = None
        self.io.backend_flags |= imgui.BackendFlags.RENDERER_HAS_TEXTURES
        # What the user has changed, until the window takes it.
        self.edits: dict[WidgetKey, Any] = {}

    def select(self) -> None:
        imgui.set_current_context(self._context)

    def close(self) -> None:
        imgui.destroy_context(self._context)

    def lay_out(self, drawing: Drawing, seconds: float = 1 / 60) -> None:
        self.select()
        self.io.display_size, self.io.delta_time = drawing.size, max(seconds, 1e-6)
        imgui.new_frame()  # type: ignore[no-untyped-call]
        for panel in drawing.panels.values():
            self._lay_out_panel(panel, drawing.size)
        imgui.render()
        for number, atlas in enumerate(imgui.get_draw_data().textures or (), 1):
            # `draw` sends the whole of a texture each time, which for a font is little.
            is_spent = atlas.status in (imgui.TextureStatus.WANT_DESTROY, imgui.TextureStatus.DESTROYED)
            atlas.set_tex_id(0 if is_spent else number)
            atlas.set_status(imgui.TextureStatus.DESTROYED if is_spent else imgui.TextureStatus.OK)

    def _lay_out_panel(self, panel: Panel, size: tuple[int, int]) -> None:
        if panel.place:
            x, y, width, height = np.multiply(panel.place, size * 2).tolist()
            imgui.set_next_window_pos((x, y), imgui.Cond.ONCE)
            imgui.set_next_window_size((width, height), imgui.Cond.ONCE)
        imgui.begin(panel.name or "##")
        for widget in panel.widgets:
            imgui.push_id(f"{widget.kind} {widget.ordinal}")
            self._lay_out_widget(panel, widget)
            imgui.pop_id()
        imgui.end()

    def _lay_out_widget(self, panel: Panel, widget: Widget) -> None:
        if widget.kind == "text":
            colour: Any = widget.arguments[1]
            imgui.text_colored(colour or (1, 1, 1, 1), widget.label)
            return
        key, (value, *options) = panel.key_of(widget), widget.arguments
        is_changed, value = _EDITORS[widget.kind](widget.label or "##", self.edits.get(key, value), *options)
        if is_changed:
            self.edits[key] = value

    def draw(self, gl: Gl, size: tuple[int, int]) -> None:
        """What was last laid out."""
        data = imgui.get_draw_data()
        atlases = {atlas.get_tex_id(): atlas for atlas in data.textures or ()}
        program, bound = gl.program("widgets", window=size, image=0), None
        gl.context.enable_only(moderngl.BLEND)
        for part in data.commands_lists:
            vertices = gl.buffer(ctypes.string_at(part.vtx_buffer_data, part.vtx_buffer_size * imgui.VERTEX_SIZE))
            indices = gl.buffer(ctypes.string_at(part.idx_buffer_data, part.idx_buffer_size * imgui.INDEX_SIZE))
            content = [(vertices, "2f 2f 4f1", "position", "place", "colour")]
            triangles = gl.vertex_array(program, content, index_buffer=indices, index_element_size=imgui.INDEX_SIZE)
            for command in part.commands:
                if (atlas := atlases[command.tex_ref.get_tex_id()]) is not bound:
                    gl.texture(atlas.get_pixels().reshape(atlas.height, atlas.width, 4), 0)
                    bound = atlas
                left, top, right, bottom = map(int, command.clip_rect)
                gl.context.scissor = left, size[1] - bottom, max(right - left, 0), max(bottom - top, 0)
                triangles.render(moderngl.TRIANGLES, command.elem_count, first=command.idx_offset)
        gl.context.scissor = None
        gl.end_frame()
