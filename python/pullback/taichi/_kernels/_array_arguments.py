"""Arrays as kernel arguments: `ti.ndarray`, and NumPy arrays and PyTorch tensors used in place.

A kernel is compiled against stand-ins, and bound to the actual arrays at each launch. So one instance serves all
arrays of one `Form`, and keeps none of them alive.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pullback import _core
from pullback._core import InvalidArgument, Plane
from pullback.taichi._base import _state
from pullback.taichi._base._errors import unsupported
from pullback.taichi._base._external_arrays import Loan
from pullback.taichi._fields._field import Field, MatrixField
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._values import _dtypes, _references, _scalars, _shapes
from pullback.taichi._values._annotations import NdarrayType, split_element_type


class Form(NamedTuple):
    """All that compiled code knows of an array argument."""

    dtype: _dtypes.DataType
    shape: tuple[int, ...]
    element_shape: tuple[int, ...]
    plane: Plane = Plane.primal
    has_gradient: bool = False
    # Who owns its memory, if a `ti.ndarray` does not.
    owner: str = ""
    exclusive: bool = False
    writable: bool = True
    order: Literal["C", "F"] = "C"
    # Annotated with needs_grad=False.
    constant: bool = False


class _StandIn(Field):
    """An array argument in a kernel. Of borrowed memory the core sees scalars, and an element's axes as more axes."""

    def __init__(self, storage: Storage, form: Form) -> None:
        super().__init__(storage, form.plane)
        self._form = form

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self._form.element_shape

    def _derivative(self, plane: Plane) -> Field:
        if self._form.owner and not self._form.has_gradient:
            cure = "requires_grad=True" if self._form.owner == "tensor" else "ti.ndarray(..., needs_grad=True)"
            raise TypeError(f"{self!r} is a {self._form.owner}, which has no gradient; use {cure}")
        if self._plane is not Plane.primal:
            unsupported("the derivative of a derivative")
        return type(self)(self._storage, self._form._replace(plane=plane))

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        if self._form.owner:
            if len(indices) != len(self.shape):
                raise IndexError(f"{self!r} has {len(self.shape)} axes but got {len(indices)} indices")
            within = np.unravel_index(component, self._storage.element_shape)
            indices, component = [*indices, *map(_scalars.lower, within)], 0
        element = super()._component(indices, component)
        if self._form.constant:
            element = _references.Constant(element.place, element.indices, element.type)
        element.refusal = "" if self._form.writable else f"{self!r} is a read-only NumPy array; pass a writable one"
        return element


class _MatrixStandIn(_StandIn, MatrixField):
    """One whose elements are vectors or matrices."""


def _describe_element(shape: tuple[int, ...], dtype: _dtypes.DataType) -> str:
    return f"{_shapes.describe_shape(shape)} in {dtype}" if shape else str(dtype)


def _loan_form(label: str, annotation: NdarrayType, loan: Loan) -> Form:
    array = loan.values
    dtype = _dtypes.BY_NUMPY.get(array.dtype)
    if dtype is None:
        raise TypeError(f"{label} holds {array.dtype} but must hold native integers, bool, float32 or float64")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{label} is a masked array, and a kernel would not see the mask; pass .filled()")
    flags = array.flags
    if not (flags.forc and flags.aligned):
        raise InvalidArgument(
            f"{label} has shape {array.shape} and strides {array.strides} but must be contiguous and aligned, since "
            "it is used in place; pass .copy()"
        )
    rank = array.ndim - (annotation.element_dim or 0)
    if rank < 0 or 0 in array.shape[rank:]:
        raise InvalidArgument(
            f"{label} has shape {array.shape} but its last {annotation.element_dim} axes must form an element"
        )
    owner = "NumPy array" if loan.tensor is None else "tensor"
    shape, element_shape = array.shape[:rank], array.shape[rank:]
    return Form(
        dtype,
        shape,
        element_shape,
        Plane.primal,
        loan.has_gradient,
        owner,
        loan.exclusive,
        flags.writeable,
        "C" if flags.c_contiguous else "F",
    )


def _field_form(field: Field) -> Form:
    storage = field._storage
    storage.core.require_plane(field._plane)
    return Form(storage.dtype, field.shape, storage.element_shape, field._plane, storage.core.has_gradient)


def _require_match(label: str, annotation: NdarrayType, form: Form) -> None:
    def held() -> str:
        return f"{label} holds {_describe_element(form.element_shape, form.dtype)}"

    if annotation.dtype is not None:
        shape, dtype = split_element_type(annotation.dtype)
        if annotation.element_dim and not shape:
            shape = form.element_shape
        if (shape, dtype) != (form.element_shape, form.dtype):
            raise InvalidArgument(f"{held()} but is annotated to hold {_describe_element(shape, dtype)}")
    if annotation.element_dim not in (None, len(form.element_shape)):
        raise InvalidArgument(f"{held()} but is annotated with element_dim={annotation.element_dim}")
    if annotation.ndim not in (None, len(form.shape)):
        raise InvalidArgument(f"{label} has shape {form.shape} but is annotated with ndim={annotation.ndim}")
    if annotation.needs_grad and not form.has_gradient:
        raise InvalidArgument(
            f"{label} has no gradient but is annotated with needs_grad=True; pass a ti.ndarray(..., needs_grad=True) "
            "or a tensor that requires one"
        )


def form_of(label: str, annotation: NdarrayType, array: object) -> Form:
    """Checks a kernel's argument against its annotation."""
    if isinstance(array, Loan):
        form = _loan_form(label, annotation, array)
    elif isinstance(array, Ndarray):
        form = _field_form(array)
    else:
        cure = "; annotate a field with ti.template()" if isinstance(array, Field) else ""
        raise TypeError(
            f"{label} is of type {type(array).__name__} but must be a tensor, a NumPy array or a ti.ndarray{cure}"
        )
    _require_match(label, annotation, form)
    return form._replace(constant=True) if annotation.needs_grad is False else form


def check_func_argument(label: str, annotation: NdarrayType, array: object) -> None:
    if not isinstance(array, Field):
        raise TypeError(f"{label} is {_scalars.describe(array)} but must be an array")
    _require_match(label, annotation, _field_form(array))


def alias_pattern(arrays: Sequence[Loan | Ndarray]) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """For each array, the position of the one that stands for it: the first writable one that is the same array.

    Also the pairs that are not the same array and yet share memory.
    """
    owners = list(range(len(arrays)))
    overlaps = []
    for a, b in itertools.combinations(owners, 2):
        first, second = arrays[a], arrays[b]
        if isinstance(first, Ndarray) or isinstance(second, Ndarray):
            if isinstance(first, Ndarray) and isinstance(second, Ndarray) and first._storage is second._storage:
                owners[b] = owners[a]
        elif np.may_share_memory(first.values, second.values):
            owner = arrays[owners[a]]
            if first.identity != second.identity:
                overlaps.append((a, b))
            elif second.values.flags.writeable and isinstance(owner, Loan) and not owner.values.flags.writeable:
                owners = [b if each == owners[a] else each for each in owners]
            else:
                owners[b] = owners[a]
    return tuple(owners), overlaps


def stand_ins(names: Sequence[str], forms: Sequence[Form], owners: Sequence[int]) -> list[Field]:
    """What the kernel's body sees of its array arguments. Their memory is never touched, so it takes no pages."""
    storages = [Storage(form.dtype, form.element_shape, name) for name, form in zip(names, forms, strict=True)]
    for position in set(owners):
        form, storage = forms[position], storages[position]
        if form.owner:
            zeros = np.zeros(form.shape + form.element_shape, form.dtype._numpy, form.order)
            storage.adopt(Loan(zeros, exclusive=form.exclusive).borrow(storage.name, form.dtype._core), form.shape)
        else:
            storage.allocate(form.shape)
        if form.has_gradient:
            storage.core.add_gradient()
    for form, storage, owner in zip(forms, storages, owners, strict=True):
        if storage is not storages[owner]:
            storage.adopt(storages[owner].core, form.shape)
    pairs = zip(storages, forms, strict=True)
    return [(_MatrixStandIn if form.element_shape else _StandIn)(storage, form) for storage, form in pairs]


def core_field(name: str, form: Form, array: Loan | Ndarray, written: bool) -> _core.Field:
    """The field that a launch runs on in place of a stand-in."""
    if isinstance(array, Loan):
        return _state.context().lender.lend(name, form.dtype._core, array, written)
    array._storage.suggest_name(name)
    return array._storage.core
