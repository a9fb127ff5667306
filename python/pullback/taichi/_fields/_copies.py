"""The numbers of a field on their way into its copy, and the fields that share that copy's memory."""

from __future__ import annotations

import dataclasses
import math
import zlib
from typing import Any

import numpy as np

from pullback._core import GradientError, InvalidArgument, Plane
from pullback.taichi._base import _state
from pullback.taichi._fields._field import Field, MatrixField, OfMatrices, ScalarField
from pullback.taichi._fields._ndarray import NDARRAYS
from pullback.taichi._fields._sparse_elements import Cells
from pullback.taichi._fields._storage import Storage
from pullback.taichi._tracking import _sites

# What a record calls each plane, and each list of `gradient_marks`.
PLANES = {"values": Plane.primal, "grad": Plane.gradient, "dual": Plane.dual}
_MARKS = ("computed", "seeded", "mixed")
_Marks = tuple[list[list[tuple[int, int]]], ...]


def _in_mode(context: _state.Context) -> bool:
    return context.runtime.region != 0 or context.lender.differentiates_copies or _state.current.in_jax_function


def _field_of(storage: Storage, plane: Plane = Plane.primal, is_ndarray: bool = False) -> Field:
    kinds = NDARRAYS if is_ndarray else (ScalarField, MatrixField, MatrixField)
    return kinds[len(storage.element_shape)](storage, plane)


def _stored_type(field: Field) -> np.dtype[Any]:
    return np.dtype(field.dtype._numpy).newbyteorder("<")


def _cells_of(field: Field) -> Cells:
    storage = field._storage
    assert storage.sparse is not None
    return Cells(storage.context.runtime, storage.sparse, field._plane)


def _bytes_of(field: Field) -> bytes:
    if field._storage.sparse is not None:
        return _cells_of(field).to_bytes()
    return field._copy_out().astype(_stored_type(field), copy=False).tobytes()


def _mark_gradient(storage: Storage, marks: _Marks) -> None:
    """The cells of a sparse field may lie elsewhere in its copy, so there a mark goes to all of them."""
    computed, seeded, _ = marks
    if storage.sparse is None:
        storage.core.gradient_marks = marks
    elif computed or seeded:
        storage.core.mark_gradient(not computed)


def sealed(data: bytes) -> dict[str, Any]:
    return {"bytes": data, "crc32": zlib.crc32(data)}


def unsealed(record: dict[str, Any], key: str) -> bytes:
    data: bytes = record[key]["bytes"]
    if zlib.crc32(data) != record[key]["crc32"]:
        raise InvalidArgument(f"its {key} do not match their checksum")
    return data


class Original:
    """The contents of a field that is being copied or pickled."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.marks = storage.core.gradient_marks
        # A gradient without marks is all zeros, and a dual has no memory until it is used.
        in_use = True, storage.core.has_gradient and any(self.marks), storage.core.has_dual
        self.planes = [plane for plane, is_used in zip(PLANES.values(), in_use, strict=True) if is_used]

    def __deepcopy__(self, memo: object) -> Original:
        return self

    def require_fit(self, storage: Storage, shape: tuple[int, ...]) -> None:
        """It is the model for both."""

    def store(self, plane: Plane, target: Field) -> None:
        source = _field_of(self._storage, plane, is_ndarray=self._storage.node is None)
        if _in_mode(self._storage.context):
            target.copy_from(source)
        elif self._storage.sparse is not None:
            _cells_of(target).from_bytes(_cells_of(source).to_bytes())
        else:
            target._on_host("a copy").copy_from(source._on_host("a copy"))

    def to_record(self) -> dict[str, Any]:
        storage, planes = self._storage, {}
        for key, plane in PLANES.items():
            if plane in self.planes:
                source = _field_of(storage, plane)
                planes[key] = sealed(_bytes_of(source))
                if _in_mode(storage.context) and source._on_host("a pickle").note_copy():
                    storage.context.pickled[planes[key]["crc32"]] = storage.context.runtime.region, _sites.show()
        return planes | dict(zip(_MARKS, self.marks, strict=True))


@dataclasses.dataclass
class Saved:
    """The contents of a field, from a pickle."""

    planes: dict[Plane, bytes]
    marks: _Marks

    @staticmethod
    def from_record(record: dict[str, Any]) -> Saved:
        planes, context = {}, _state.context()
        for key in [key for key in PLANES if key == "values" or key in record]:
            planes[PLANES[key]] = unsealed(record, key)
            region, place = context.pickled.get(record[key]["crc32"], (None, ""))
            if region == context.runtime.region:
                raise GradientError(
                    "a field with a derivative was pickled and is loaded again while it is being differentiated, which "
                    "would lose that derivative. copy.deepcopy keeps it, and ti.ad.constant(field) gives the values "
                    f"alone. It was pickled here:\n{place}"
                )
        return Saved(planes, tuple(record[key] for key in _MARKS))

    def require_fit(self, storage: Storage, shape: tuple[int, ...]) -> None:
        """Comes before the allocation, so that a damaged shape takes no memory."""
        for plane, data in self.planes.items():
            needed = math.prod(shape + storage.element_shape) * _stored_type(_field_of(storage, plane)).itemsize
            if len(data) != needed:
                raise InvalidArgument(f"it has {len(data)} bytes but shape {shape} needs {needed}")

    def store(self, plane: Plane, target: Field) -> None:
        if target._storage.sparse is not None:
            return _cells_of(target).from_bytes(self.planes[plane])
        numbers = np.frombuffer(self.planes[plane], _stored_type(target))
        return target._on_host("a copy").copy_in(numbers.astype(target.dtype._numpy, copy=False))


class Copy:
    """The copy of a storage, which gives one field for all the references to each part of the original.

    A gradient or a dual that is copied without its field is a field of its own, or the next tape would clear it.
    Which case it is shows only if the field itself comes later.
    """

    def __init__(self, storage: Storage, contents: Original | Saved | None) -> None:
        self._storage, self._contents = storage, contents
        self._field: Field | None = None
        self._loose: dict[Plane, Field] = {}

    def part(self, plane: Plane, component: int, is_ndarray: bool) -> Field:
        if self._field is None and plane is not Plane.primal and component < 0 and self._contents is not None:
            if plane not in self._loose:
                self._loose[plane] = self._make_loose(self._contents, plane, is_ndarray)
            return self._loose[plane]
        if self._field is None:
            self._field = self._make_field(is_ndarray)
        part = (
            self._field
            if plane is Plane.primal
            else self._field._own_grad
            if plane is Plane.gradient
            else self._field.dual
        )
        if component < 0:
            return part
        if not isinstance(part, OfMatrices):
            raise InvalidArgument(f"it names component {component} of a scalar field")
        return part.get_scalar_field(*divmod(component, part.m))

    def _make_loose(self, contents: Original | Saved, plane: Plane, is_ndarray: bool) -> Field:
        model = self._storage
        storage = Storage(_field_of(model, plane).dtype, model.element_shape, "")
        if model.node is None:
            storage.allocate(model.lengths, model.offset)
        else:
            storage.place(model.node, model.offset)
        field = _field_of(storage, is_ndarray=is_ndarray)
        if plane in contents.planes:
            contents.store(plane, field)
        return field

    def _make_field(self, is_ndarray: bool) -> Field:
        storage, contents = self._storage, self._contents
        field = _field_of(storage, is_ndarray=is_ndarray)
        if contents is None:
            return field
        contents.store(Plane.primal, field)
        # A mode would take a write to a derivative for a seed. It works out those of the copy by itself.
        if not _in_mode(storage.context):
            for plane in set(contents.planes) - {Plane.primal}:
                contents.store(plane, _field_of(storage, plane))
            _mark_gradient(storage, contents.marks)
        for plane, loose in self._loose.items():
            type(loose).__init__(loose, storage, plane)
            vars(field)["_own_grad" if plane is Plane.gradient else "_own_dual"] = loose
        return field
