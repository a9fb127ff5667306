"""Arrays as kernel arguments: `ti.ndarray`, and NumPy arrays, PyTorch tensors and CUDA arrays used in place.

A kernel is compiled against stand-ins, and bound to the actual arrays at each launch. So its instances serve all arrays
of one `Form`, and keep none of them alive.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pullback import _core
from pullback._core import InvalidArgument, Plane
from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import Loan
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._tracking._ufuncs import TrackedArray
from pullback.taichi._values import _dtypes, _scalars, _shapes
from pullback.taichi._values._annotations import NdarrayType, split_element_type


class Form(NamedTuple):
    """All that compiled code knows of an array argument, but for its lengths."""

    dtype: _dtypes.DataType
    rank: int
    element_shape: tuple[int, ...]
    plane: Plane = Plane.primal
    has_gradient: bool = False
    # Who owns its memory, if a `ti.ndarray` does not.
    owner: str = ""
    exclusive: bool = False
    writable: bool = True
    order: Literal["C", "F"] = "C"
    # Annotated with needs_grad=False, or passed under `torch.no_grad()` on a tape.
    constant: bool = False
    # Whether the core sees scalars, and an element's axes as more axes.
    is_flat: bool = False
    clamps: bool = False
    # Whether it is annotated to hold f16, and its memory is an f32 copy of that.
    is_widened: bool = False


def _describe_element(shape: tuple[int, ...], dtype: _dtypes.DataType) -> str:
    return f"{_shapes.describe_shape(shape)} in {dtype}" if shape else str(dtype)


def _loan_form(label: str, annotation: NdarrayType, loan: Loan) -> Form:
    array = loan.values
    if isinstance(array, TrackedArray):
        raise _core.GradientError(
            f"{label} is a NumPy array of numbers with derivatives, which a kernel cannot use in place. Store it in a "
            "field or a ti.ndarray with from_numpy, or pass ti.ad.constant(array)"
        )
    dtype = _dtypes.BY_NUMPY.get(array.dtype)
    if dtype is None:
        raise TypeError(f"{label} holds {array.dtype} but must hold native integers, bool, float16, float32 or float64")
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
    owner = "tensor" if loan.tensor is not None else "NumPy array" if loan.exporter is None else "CUDA array"
    return Form(
        dtype,
        rank,
        array.shape[rank:],
        Plane.primal,
        loan.has_gradient,
        owner,
        loan.exclusive,
        flags.writeable,
        "C" if flags.c_contiguous else "F",
        loan.constant,
        is_flat=True,
    )


def _field_form(field: Field) -> Form:
    storage = field._storage
    storage.core.require_plane(field._plane)
    return Form(storage.dtype, len(storage.offset), storage.element_shape, field._plane, storage.core.has_gradient)


def _require_match(label: str, annotation: NdarrayType, form: Form, array: Loan | Field) -> None:
    own = _dtypes.f16 if form.is_widened else form.dtype

    def held() -> str:
        return f"{label} holds {_describe_element(form.element_shape, own)}"

    if annotation.dtype is not None:
        shape, dtype = split_element_type(annotation.dtype)
        if annotation.element_dim and not shape:
            shape = form.element_shape
        is_derivative = form.plane is not Plane.primal and dtype is _dtypes.of_derivative(own)
        if shape != form.element_shape or not (dtype is own or is_derivative):
            raise InvalidArgument(f"{held()} but is annotated to hold {_describe_element(shape, dtype)}")
    if annotation.element_dim not in (None, len(form.element_shape)):
        raise InvalidArgument(f"{held()} but is annotated with element_dim={annotation.element_dim}")
    if annotation.ndim not in (None, form.rank):
        given = array.values.shape[: form.rank] if isinstance(array, Loan) else array.shape
        raise InvalidArgument(f"{label} has shape {given} but is annotated with ndim={annotation.ndim}")
    if annotation.needs_grad and not form.has_gradient:
        raise InvalidArgument(
            f"{label} has no gradient but is annotated with needs_grad=True; pass a ti.ndarray(..., needs_grad=True) "
            "or a tensor that requires one"
        )


def _form_of(label: str, annotation: NdarrayType, array: object) -> Form:
    """Checks a kernel's argument against its annotation."""
    if isinstance(array, Loan):
        form = _loan_form(label, annotation, array)
        if array.is_widened and annotation.dtype is not None:
            form = form._replace(is_widened=split_element_type(annotation.dtype)[1] is _dtypes.f16)
    elif isinstance(array, Ndarray):
        form = _field_form(array)
        if array._is_flat and 0 <= (rank := form.rank - (annotation.element_dim or 0)):
            form = form._replace(rank=rank, element_shape=array.shape[rank:], is_flat=True)
    else:
        cure = "; annotate a field with ti.template()" if isinstance(array, Field) else ""
        raise TypeError(
            f"{label} is of type {type(array).__name__} but must be a tensor, a NumPy array or a ti.ndarray{cure}"
        )
    _require_match(label, annotation, form, array)
    if annotation.boundary == "clamp":
        form = form._replace(clamps=True)
    return form._replace(constant=True) if annotation.needs_grad is False else form


class Parameter:
    """An array parameter of a kernel. It remembers the kinds of borrowed array that have passed its checks."""

    def __init__(self, label: str, annotation: NdarrayType) -> None:
        self._label, self._annotation = label, annotation
        self._forms: dict[object, Form] = {}

    def accept(self, array: Any) -> tuple[Form, tuple[int, ...]]:
        """The array's form and its shape."""
        if not isinstance(array, Loan):
            whole = _form_of(self._label, self._annotation, array)
            return whole, array.shape[: whole.rank]
        values, shape = array.values, array.values.shape
        rank = len(shape) - (self._annotation.element_dim or 0)
        loan = array.tensor is None, array.has_gradient, array.exclusive, array.constant, array.is_widened
        kind = type(values), values.dtype, values.flags.num, rank, shape[rank:], loan
        if (form := self._forms.get(kind)) is None:
            form = self._forms[kind] = _form_of(self._label, self._annotation, array)
        return form, shape[:rank]


def check_func_argument(label: str, annotation: NdarrayType, array: object) -> None:
    if not isinstance(array, Field):
        raise TypeError(f"{label} is {_scalars.describe(array)} but must be an array")
    _require_match(label, annotation, _field_form(array), array)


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
        elif first.may_share_memory(second):
            owner = arrays[owners[a]]
            if first.identity != second.identity:
                overlaps.append((a, b))
            elif second.values.flags.writeable and isinstance(owner, Loan) and not owner.values.flags.writeable:
                owners = [b if each == owners[a] else each for each in owners]
            else:
                owners[b] = owners[a]
    return tuple(owners), overlaps


def core_field(name: str, form: Form, array: Loan | Ndarray, written: bool) -> _core.Field:
    """The field that a launch runs on in place of a stand-in."""
    if isinstance(array, Loan):
        return _state.context().lender.lend(name, form.dtype._core, array, written)
    array._storage.suggest_name(name)
    return array._storage.core
