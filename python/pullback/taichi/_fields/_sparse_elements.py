"""The elements of a sparse field, as Python reads and writes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._core import Plane
from pullback.taichi._base import _state
from pullback.taichi._tracking._tracked import Tracked


class Cells:
    """One plane of a sparse field, with a row for each cell that has memory."""

    def __init__(self, runtime: _core.Runtime, field: _core.SparseField, plane: Plane) -> None:
        self._runtime, self._field, self._plane = runtime, field, plane
        self._memory = _core.Elements(runtime, field.memory, plane, -1)
        name = field.type_on(plane).name
        self._dtype = np.dtype(bool if name == "u1" else f"{name[0]}{int(name[1:]) // 8}")

    def _rows(self) -> npt.NDArray[Any]:
        rows = np.empty((self._field.rows, self._field.components), self._dtype)
        self._memory.copy_out(rows)
        return rows

    def _entry_type(self) -> np.dtype[Any]:
        value = self._dtype.newbyteorder("<")
        return np.dtype([("cell", "<i4", (self._field.rank,)), ("value", value, (self._field.components,))])

    def to_bytes(self) -> bytes:
        """The coordinates and then the value of each cell that has any bit set."""
        numbers, coordinates = self._field.list_cells(self._runtime, False)
        rows = self._rows()[numbers]
        kept = rows.view(np.uint8).any(axis=1)
        entries = np.empty(np.count_nonzero(kept), self._entry_type())
        entries["cell"], entries["value"] = coordinates[kept], rows[kept]
        return entries.tobytes()

    def from_bytes(self, data: bytes) -> None:
        """Activates nothing."""
        entries = np.frombuffer(data, self._entry_type())
        numbers = self._field.reserve(self._runtime, np.ascontiguousarray(entries["cell"], np.int32))
        rows = self._rows()
        rows[numbers] = entries["value"]
        self._memory.copy_in(rows)

    def set_listed(self, source: Any, component: int, only_active: bool) -> None:
        """`source` gives the values for an array of coordinates."""
        numbers, coordinates = self._field.list_cells(self._runtime, only_active)
        rows = self._rows()
        rows[numbers, slice(None) if component < 0 else slice(component, component + 1)] = source(coordinates)
        self._memory.copy_in(rows)

    def set_all(self, dense: npt.NDArray[Any], component: int) -> None:
        """Gives memory to the cells that need it, and activates nothing."""
        self._field.reserve(self._runtime, np.ascontiguousarray(np.argwhere(dense.any(axis=-1)), np.int32))
        self.set_listed(lambda cells: dense[tuple(cells.T)], component, only_active=False)


class SparseElements:
    """Takes the place of `_core.Elements`. A cell is numbered as if the field were dense."""

    def __init__(
        self,
        runtime: _core.Runtime,
        field: _core.SparseField,
        bounds: Sequence[tuple[int, int]],
        plane: Plane,
        component: int,
    ) -> None:
        """`bounds` has the first index and the length of each axis."""
        self._held: tuple[_core.Runtime, _core.SparseField] | None = runtime, field
        self._bounds, self._plane, self._component = bounds, plane, component
        self._memory = _core.Elements(runtime, field.memory, plane, -1)

    def release(self) -> None:
        self._held = None
        self._memory.release()

    def _hold(self) -> tuple[_core.Runtime, _core.SparseField]:
        if self._held is None:
            raise _core.InvalidArgument("the field is gone, since ti.init or ti.reset was called")
        return self._held

    def get(self, key: object) -> None:
        return None

    def set(self, key: object, value: object) -> bool:
        return False

    def locate(self, key: object) -> int | None:
        if self._held is None or _state.current.build is not None or not isinstance(key, tuple):
            return None
        if not all(type(index) is int for index in key):
            return None
        self._held[1].check([min(max(index, -(2**62)), 2**62) for index in key])
        cell = 0
        for index, (first, length) in zip(key, self._bounds, strict=True):
            cell = cell * length + index - first
        return cell

    def _indices(self, cell: int) -> list[int]:
        indices = []
        for first, length in reversed(self._bounds):
            cell, index = divmod(cell, length)
            indices.append(first + index)
        return indices[::-1]

    def _address(self, start: int, component: int) -> tuple[int, int]:
        component += max(self._component, 0)
        return (start + component, 0) if self._hold()[1].is_paged else (start, component)

    def read(self, cell: int, component: int) -> float | None:
        if self._held is None:
            return None
        runtime, field = self._held
        with runtime:
            start = field.locate(runtime, self._indices(cell), self._plane, False)
            return self._memory.read(*self._address(start, component))

    def write(self, cell: int, first: int, numbers: Sequence[float]) -> None:
        runtime, field = self._hold()
        self._memory.check([number for number in numbers if type(number) is not Tracked])
        with runtime:
            start = field.locate(runtime, self._indices(cell), self._plane, True)
            for component, number in enumerate(numbers, first):
                self._memory.write(*self._address(start, component), [number])
            field.activate(runtime, self._indices(cell))

    def note_copy(self) -> bool:
        return self._memory.note_copy()

    def copy_out(self, target: npt.NDArray[Any]) -> None:
        """Into zeros."""
        runtime, field = self._hold()
        field.copy_out(runtime, self._plane, self._component, target)

    # A kernel does these two to the values, so that modes can tell the cells that change from the others.
    def fill(self, numbers: Sequence[float]) -> None:
        """Zero also goes into the derivatives of inactive cells."""
        runtime, field = self._hold()
        if self._component < 0 and not any(numbers):
            return self._memory.fill(numbers[:1] if field.is_paged else numbers)
        with runtime:
            return Cells(runtime, field, self._plane).set_listed(lambda _: numbers, self._component, only_active=True)

    def copy_in(self, source: npt.NDArray[Any]) -> None:
        """Inactive cells have derivatives too, so a seed must reach them."""
        runtime, field = self._hold()
        shape = [length for _, length in self._bounds]
        dense = source.reshape(*shape, source.size // math.prod(shape))
        with runtime:
            Cells(runtime, field, self._plane).set_all(dense, self._component)
