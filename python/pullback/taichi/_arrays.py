"""Arrays as kernel arguments: `ti.ndarray`, and NumPy arrays used in place.

A kernel is compiled against stand-ins, and bound to the actual arrays at each launch. So one instance serves all
arrays of one `Form`, and keeps none of them alive.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._core import InvalidArgument, Plane
from pullback.taichi import _dtypes, _layout, _matrix, _references, _scalars, _state
from pullback.taichi._annotations import NdarrayType, split_element_type
from pullback.taichi._field import Field, MatrixField, ScalarField, Storage


class Ndarray(Field):
    """An array that is passed to kernels as an argument. From Python it is used like a field."""

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self._storage.element_shape

    def _in_kernel(self) -> NoReturn:
        raise TypeError("an ndarray can reach a kernel only as an argument annotated with ti.types.ndarray()")


class ScalarNdarray(Ndarray):
    """An ndarray of scalars."""


class MatrixNdarray(Ndarray, MatrixField):
    """An ndarray of matrices."""


class VectorNdarray(Ndarray, MatrixField):
    """An ndarray of vectors."""


def ndarray(dtype: object, shape: Any, needs_grad: bool = False) -> Ndarray:
    """An array of zeros, to pass to kernels. `dtype` may be a vector or matrix type."""
    storage = _layout.declare(dtype, needs_grad=needs_grad)
    storage.allocate(_layout.integers("shape", shape))
    return (ScalarNdarray, VectorNdarray, MatrixNdarray)[len(storage.element_shape)](storage)


class Form(NamedTuple):
    """All that compiled code knows of an array argument."""

    dtype: _dtypes.DataType
    shape: tuple[int, ...]
    element_shape: tuple[int, ...]
    plane: Plane = Plane.primal
    has_gradient: bool = False
    borrowed: bool = False
    writable: bool = True


class _BorrowedArray(Field):
    """A NumPy array in a kernel. The core sees scalars, and the element's axes as more of the array's."""

    def __init__(self, storage: Storage, writable: bool) -> None:
        super().__init__(storage)
        self._writable = writable

    @property
    def grad(self) -> NoReturn:
        raise TypeError(f"{self!r} is a NumPy array, which has no gradient; use ti.ndarray(..., needs_grad=True)")

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        if len(indices) != len(self.shape):
            raise IndexError(f"{self!r} has {len(self.shape)} axes but got {len(indices)} indices")
        within = np.unravel_index(component, self._storage.element_shape)
        element = super()._component([*indices, *map(_scalars.lower, within)], 0)
        element.refusal = "" if self._writable else f"{self!r} is a read-only NumPy array; pass a writable one"
        return element


def _describe_element(shape: tuple[int, ...], dtype: _dtypes.DataType) -> str:
    return f"{_matrix.describe_shape(shape)} in {dtype}" if shape else str(dtype)


def _numpy_form(label: str, annotation: NdarrayType, array: npt.NDArray[Any]) -> Form:
    dtype = _dtypes.BY_NUMPY.get(array.dtype)
    if dtype is None:
        raise TypeError(f"{label} holds {array.dtype} but must hold native integers, bool, float32 or float64")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{label} is a masked array, and a kernel would not see the mask; pass .filled()")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise InvalidArgument(
            f"{label} has shape {array.shape} and strides {array.strides} but must be C-contiguous and aligned, since "
            "it is used in place; pass .copy()"
        )
    rank = array.ndim - (annotation.element_dim or 0)
    if rank < 0 or 0 in array.shape[rank:]:
        raise InvalidArgument(
            f"{label} has shape {array.shape} but its last {annotation.element_dim} axes must form an element"
        )
    return Form(dtype, array.shape[:rank], array.shape[rank:], borrowed=True, writable=array.flags.writeable)


def _field_form(field: Field) -> Form:
    storage = field._storage
    storage.core.require_plane(field._plane)
    return Form(storage.dtype, field.shape, storage.element_shape, field._plane, storage.core.has_gradient)


def _require_match(label: str, annotation: NdarrayType, form: Form) -> None:
    held = f"{label} holds {_describe_element(form.element_shape, form.dtype)}"
    if annotation.dtype is not None:
        shape, dtype = split_element_type(annotation.dtype)
        if annotation.element_dim and not shape:
            shape = form.element_shape
        if (shape, dtype) != (form.element_shape, form.dtype):
            raise InvalidArgument(f"{held} but is annotated to hold {_describe_element(shape, dtype)}")
    if annotation.element_dim not in (None, len(form.element_shape)):
        raise InvalidArgument(f"{held} but is annotated with element_dim={annotation.element_dim}")
    if annotation.ndim not in (None, len(form.shape)):
        raise InvalidArgument(f"{label} has shape {form.shape} but is annotated with ndim={annotation.ndim}")
    if annotation.needs_grad and not form.has_gradient:
        raise InvalidArgument(
            f"{label} has no gradient but is annotated with needs_grad=True; pass a ti.ndarray(..., needs_grad=True)"
        )


def form_of(label: str, annotation: NdarrayType, array: object) -> Form:
    """Checks a kernel's argument against its annotation."""
    if isinstance(array, np.ndarray):
        form = _numpy_form(label, annotation, array)
    elif isinstance(array, Ndarray):
        form = _field_form(array)
    else:
        cure = "; annotate a field with ti.template()" if isinstance(array, Field) else ""
        raise TypeError(f"{label} is of type {type(array).__name__} but must be a NumPy array or a ti.ndarray{cure}")
    _require_match(label, annotation, form)
    return form


def check_func_argument(label: str, annotation: NdarrayType, array: object) -> None:
    if not isinstance(array, Field):
        raise TypeError(f"{label} is {_scalars.describe(array)} but must be an array")
    _require_match(label, annotation, _field_form(array))


def _identity(array: Any) -> object:
    if isinstance(array, Ndarray):
        return array._storage
    return array.__array_interface__["data"][0], array.shape, array.dtype


def alias_pattern(labels: Sequence[str], arrays: Sequence[Any]) -> tuple[int, ...]:
    """For each array, the position of the one that stands for it: the first writable one with the same memory."""
    owners = list(range(len(arrays)))
    for a, b in itertools.combinations(owners, 2):
        first, second = arrays[a], arrays[b]
        if isinstance(first, Ndarray) or isinstance(second, Ndarray):
            if _identity(first) is _identity(second):
                owners[b] = owners[a]
        elif np.may_share_memory(first, second):
            if _identity(first) != _identity(second):
                raise InvalidArgument(
                    f"{labels[a]} and {labels[b]} overlap in memory but are not the same array; pass a copy of one, "
                    "or pass the whole array and offsets into it"
                )
            if second.flags.writeable and not arrays[owners[a]].flags.writeable:
                owners = [b if owner == owners[a] else owner for owner in owners]
            else:
                owners[b] = owners[a]
    return tuple(owners)


def stand_ins(names: Sequence[str], forms: Sequence[Form], owners: Sequence[int]) -> list[Field]:
    """What the kernel's body sees of its array arguments. Their memory is never touched, so it takes no pages."""
    storages = [Storage(form.dtype, form.element_shape, name) for name, form in zip(names, forms, strict=True)]
    for position in set(owners):
        form, storage = forms[position], storages[position]
        if form.borrowed:
            zeros = np.zeros(form.shape + form.element_shape, form.dtype._numpy)
            storage.adopt(storage.context.runtime.borrow(storage.name, form.dtype._core, zeros), form.shape)
        else:
            storage.needs_grad = form.has_gradient
            storage.allocate(form.shape)
    fields: list[Field] = []
    for form, storage, owner in zip(forms, storages, owners, strict=True):
        if storage is not storages[owner]:
            storage.adopt(storages[owner].core, form.shape)
        plain = MatrixField if form.element_shape else ScalarField
        fields.append(_BorrowedArray(storage, form.writable) if form.borrowed else plain(storage, form.plane))
    return fields


def core_field(name: str, array: Any) -> _core.Field:
    """The field that a launch runs on in place of a stand-in."""
    if isinstance(array, Ndarray):
        array._storage.suggest_name(name)
        return array._storage.core
    context = _state.context()
    scalar_type = _dtypes.BY_NUMPY[array.dtype]._core
    if not context.runtime.recording:
        context.borrowed.clear()
        return context.runtime.borrow(name, scalar_type, array)
    identity = _identity(array)
    if identity not in context.borrowed:
        context.borrowed[identity] = context.runtime.borrow(name, scalar_type, array)
    return context.borrowed[identity]
