"""Points and meshes as PLY files."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._display._images import FileName, Pixels, as_array, require_size

_TYPES = {
    "char": "i1", "uchar": "u1", "short": "<i2", "ushort": "<u2", "int": "<i4", "uint": "<u4", "float": "<f4",
    "double": "<f8",
}  # fmt: skip
_CORNERS = {"tri": 3, "quad": 4}

# The PLY type and the values of each property, by its name.
_Properties = dict[str, tuple[str, Pixels]]


def _add(properties: _Properties, count: int, key: str, data_type: str, data: Any) -> None:
    if data_type not in _TYPES:
        raise InvalidArgument(f"data_type is {data_type!r} but must be one of {', '.join(_TYPES)}")
    if key.split() != [key]:
        raise InvalidArgument(f"key is {key!r} but must be one word")
    values = as_array(data).astype(_TYPES[data_type])
    if not (count and values.size and values.size % count == 0):
        raise InvalidArgument(f"{key} has {values.size} values but must have one or more for each of {count} elements")
    columns = values.reshape(count, -1).T
    for k, column in enumerate(columns, start=1):
        properties[key if len(columns) == 1 else f"{key}_{k}"] = data_type, column


class PLYWriter:
    """Collects the properties of vertices, and of faces that are all "tri" or all "quad"."""

    def __init__(
        self, num_vertices: int, num_faces: int = 0, face_type: str = "tri", comment: str = "created by PLYWriter"
    ) -> None:
        if face_type not in _CORNERS:
            raise InvalidArgument(f"face_type is {face_type!r} but must be 'tri' or 'quad'")
        self.num_vertices = require_size("num_vertices", num_vertices)
        self.num_faces = num_faces and require_size("num_faces", num_faces)
        self.face_type, self.comment = face_type, comment
        self._vertices: _Properties = {}
        self._faces: _Properties = {}
        self._indices: Pixels | None = None

    def add_vertex_channel(self, key: str, data_type: str, data: Any) -> None:
        """Several values for each vertex become the properties `key`_1, `key`_2 and so on."""
        _add(self._vertices, self.num_vertices, key, data_type, data)

    def add_face_channel(self, key: str, data_type: str, data: Any) -> None:
        _add(self._faces, self.num_faces, key, data_type, data)

    def _add_floats(self, **channels: Any) -> None:
        for key, data in channels.items():
            self.add_vertex_channel(key, "float", data)

    def add_vertex_pos(self, x: Any, y: Any, z: Any) -> None:
        self._add_floats(x=x, y=y, z=z)

    def add_vertex_normal(self, nx: Any, ny: Any, nz: Any) -> None:
        self._add_floats(nx=nx, ny=ny, nz=nz)

    def add_vertex_vel(self, vx: Any, vy: Any, vz: Any) -> None:
        self._add_floats(vx=vx, vy=vy, vz=vz)

    def add_vertex_color(self, r: Any, g: Any, b: Any) -> None:
        self._add_floats(red=r, green=g, blue=b)

    def add_vertex_alpha(self, alpha: Any) -> None:
        self._add_floats(Alpha=alpha)

    def add_vertex_rgba(self, r: Any, g: Any, b: Any, a: Any) -> None:
        self._add_floats(red=r, green=g, blue=b, Alpha=a)

    def add_vertex_id(self) -> None:
        self.add_vertex_channel("id", "int", np.arange(self.num_vertices))

    def add_vertex_piece(self, piece: Any) -> None:
        self.add_vertex_channel("piece", "int", piece)

    def add_face_id(self) -> None:
        self.add_face_channel("id", "int", np.arange(self.num_faces))

    def add_face_piece(self, piece: Any) -> None:
        self.add_face_channel("piece", "int", piece)

    def add_faces(self, indices: Any) -> None:
        values, shape = as_array(indices).astype("<i4"), (self.num_faces, _CORNERS[self.face_type])
        if values.size != shape[0] * shape[1]:
            raise InvalidArgument(f"indices has {values.size} values but must have {shape[0]} x {shape[1]}")
        self._indices = values.reshape(shape)

    def export(self, path: FileName) -> None:
        self._write(path, "binary_little_endian")

    def export_ascii(self, path: FileName) -> None:
        self._write(path, "ascii")

    def export_frame(self, series_num: int, path: FileName) -> None:
        """Writes to `path` with the number before its suffix."""
        self.export(self._numbered(series_num, path))

    def export_frame_ascii(self, series_num: int, path: FileName) -> None:
        self.export_ascii(self._numbered(series_num, path))

    @staticmethod
    def _numbered(number: int, path: FileName) -> str:
        return f"{os.fspath(path).removesuffix('.ply')}_{number:06}.ply"

    def _write(self, path: FileName, encoding: str) -> None:
        if not self._vertices.keys() >= {"x", "y", "z"}:
            raise InvalidArgument("the vertices have no positions; call add_vertex_pos first")
        header = ["ply", f"format {encoding} 1.0", *(f"comment {line}" for line in self.comment.splitlines())]
        header += [f"element vertex {self.num_vertices}"]
        header += [f"property {kind} {key}" for key, (kind, _) in self._vertices.items()]
        tables = [[column for _, column in self._vertices.values()]]
        if self.num_faces:
            if self._indices is None:
                raise InvalidArgument(f"the {self.num_faces} faces have no corners; call add_faces first")
            header += [f"element face {self.num_faces}", "property list uchar int vertex_indices"]
            header += [f"property {kind} {key}" for key, (kind, _) in self._faces.items()]
            counts = np.full(self.num_faces, _CORNERS[self.face_type], np.uint8)
            tables += [[counts, *self._indices.T, *(column for _, column in self._faces.values())]]
        with open(path, "wb") as file:
            file.write("\n".join([*header, "end_header\n"]).encode())
            for columns in tables:
                if encoding == "ascii":
                    np.savetxt(file, np.stack([column.astype(str) for column in columns], 1), "%s")
                else:
                    file.write(np.rec.fromarrays(columns).tobytes())
