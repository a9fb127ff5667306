"""Fields: their elements from Python and from kernels, and copies to and from NumPy."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import MutableSequence, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback._core import Plane
from pullback.taichi import _matrix, _references, _scalars, _state
from pullback.taichi._dtypes import DataType
from pullback.taichi._errors import missing_attribute, unsupported

_UNNAMED = "a field"
_SUFFIXES = {"primal": "", "gradient": ".grad", "dual": ".dual"}


class Storage:
    """What a field, its gradient and its dual share."""

    def __init__(self, dtype: DataType, element_shape: tuple[int, ...], name: str, needs_grad: bool = False) -> None:
        self.context = _state.context()
        self.dtype = dtype
        self.element_shape = element_shape
        self.name = name or _UNNAMED
        self.needs_grad = needs_grad
        self.shape: tuple[int, ...] | None = None
        self.offset: tuple[int, ...] = ()
        self._core: _core.Field | None = None

    def allocate(self, shape: tuple[int, ...], offset: tuple[int, ...] = (), nesting: Sequence[int] = ()) -> None:
        if self.context is not _state.context():
            raise self._gone()
        if self.shape is not None:
            raise _core.InvalidArgument(f"{self.name} is already placed, with shape {self.shape}")
        offset, nesting = offset or (0,) * len(shape), nesting or list(range(len(shape)))
        components = math.prod(self.element_shape)
        core = self.context.runtime.make_field(self.name, self.dtype._core, shape, offset, nesting, components)
        if self.needs_grad:
            core.add_gradient()
        self.adopt(core, shape, offset)

    def adopt(self, core: _core.Field, shape: tuple[int, ...], offset: tuple[int, ...] = ()) -> None:
        self._core, self.shape, self.offset = core, shape, offset or (0,) * len(shape)
        self.context.storages.add(self)

    def place(self, shape: tuple[int, ...], offset: tuple[int, ...], nesting: Sequence[int] = ()) -> None:
        self.allocate(shape, offset, nesting)
        self.context.newly_placed.append(self)

    def add_gradient(self) -> None:
        if self._core is not None and not self._core.has_gradient:
            self._core.add_gradient()
            # Kernels that were compiled without the gradient would carry none to it.
            self.context.instances.clear()
        self.needs_grad = True

    def release(self) -> None:
        self._core = None

    def suggest_name(self, name: str) -> None:
        """Messages call a field what the user's code first called it."""
        if self.name == _UNNAMED:
            self.name = name
            if self._core is not None:
                self._core.name = name

    @property
    def core(self) -> _core.Field:
        if self._core is not None:
            return self._core
        if self.shape is None:
            raise _core.Error(f"{self.name} has no shape yet; give it shape=, or place it with ti.root first")
        raise self._gone()

    def _gone(self) -> Exception:
        return _core.Error(f"{self.name} was created before the last ti.init or ti.reset and is gone; create it again")

    def use(self) -> _core.Field:
        """The first use of any field ends the group of fields that `lazy_grad` applies to."""
        self.context.newly_placed.clear()
        return self.core


class _LiveEntries(MutableSequence[Any]):
    """The components of one element, read from and written to the field at each use."""

    def __init__(self, field: Field, cell: int) -> None:
        self._field = field
        self._cell = cell
        self.dtype = field.dtype._numpy

    def __len__(self) -> int:
        return math.prod(self._field._storage.element_shape)

    def __getitem__(self, component: Any) -> Any:
        if not 0 <= component < len(self):
            raise IndexError(component)
        build = _state.current.build
        if build is not None and not build.static_depth:
            build.warn(
                "an element that was looked up outside the kernel is a constant inside it, without a gradient; index "
                "the field in the kernel"
            )
        storage = self._field._storage
        return storage.context.runtime.read(storage.core, self._field._plane, self._cell, component)

    def __setitem__(self, component: Any, value: Any) -> None:
        storage = self._field._storage
        storage.context.runtime.write(storage.core, self._field._plane, self._cell, component, [value])

    def __delitem__(self, component: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")

    def insert(self, index: int, value: Any) -> NoReturn:
        raise TypeError("an element has a fixed number of components")


def _flatten_indices(key: Any) -> list[Any]:
    indices: list[Any] = []
    for part in key if isinstance(key, tuple | list) else () if key is None else (key,):
        if isinstance(part, slice):
            unsupported("slices of a field", "index one element, or use to_numpy()")
        if isinstance(part, (*_matrix.SEQUENCES, _matrix.Matrix)):
            indices.extend(part)
        else:
            indices.append(part)
    return indices


class Field:
    """A dense array that kernels read and write. It starts as zeros."""

    def __init__(self, storage: Storage, plane: Plane = Plane.primal) -> None:
        self._storage = storage
        self._plane = plane

    def _derivative(self, plane: Plane) -> Field:
        if self._plane is not Plane.primal:
            unsupported("the derivative of a derivative")
        return type(self)(self._storage, plane)

    @functools.cached_property
    def grad(self) -> Field:
        """The gradient, a field of the same shape."""
        return self._derivative(Plane.gradient)

    @functools.cached_property
    def dual(self) -> Field:
        """The tangent in forward mode, a field of the same shape. Every field with a gradient has one."""
        return self._derivative(Plane.dual)

    @property
    def dtype(self) -> DataType:
        return self._storage.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if self._storage.shape is None:
            self._storage.use()
        assert self._storage.shape is not None
        return self._storage.shape

    def __repr__(self) -> str:
        return self._storage.name + _SUFFIXES[self._plane.name]

    def __str__(self) -> str:
        return repr(self) if self._storage._core is None else str(self.to_numpy())

    def __iter__(self) -> NoReturn:
        raise TypeError("a field can be looped over only by a `for` in a kernel; in Python use to_numpy()")

    def __bool__(self) -> bool:
        if _state.current.build is not None and not _state.current.build.static_depth:
            raise TypeError(f"{self!r} is a whole field; index it, with [None] if it has no axes")
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise missing_attribute("field", name)

    def _in_kernel(self) -> None:
        """Raises if a kernel cannot use this."""
        self._storage.use().require_plane(self._plane)

    def _component(self, indices: list[_core.Value], component: int) -> _references.Element:
        place = _core.Place(_state.build().buffer(self._storage.core), component, self._plane)
        return _references.Element(place, indices, self.dtype._core)

    def _reference(self, key: Any) -> _references.Reference:
        self._in_kernel()
        indices = [_scalars.lower(index) for index in _flatten_indices(key)]
        shape = self._storage.element_shape
        entries: list[_references.Reference] = [self._component(indices, k) for k in range(math.prod(shape))]
        return _references.Tensor(shape, entries) if shape else entries[0]

    def _on_host(self, action: str) -> tuple[_core.Runtime, _core.Field]:
        if _state.current.build is not None:
            unsupported(f"{action} inside a kernel", "write a loop over the field")
        return self._storage.context.runtime, self._storage.use()

    def _locate(self, key: Any) -> int:
        runtime, core = self._on_host("assigning to a field from a plain Python function")
        try:
            indices = [max(-(2**62), min(operator.index(index), 2**62)) for index in _flatten_indices(key)]
        except TypeError:
            raise TypeError(f"the index of {self!r} is {key!r} but must be made of integers") from None
        return runtime.locate(core, indices)

    def __getitem__(self, key: Any) -> Any:
        if _state.current.build is not None:
            return self._reference(key).load()
        entries = _LiveEntries(self, self._locate(key))
        shape = self._storage.element_shape
        return _matrix.Matrix._of(shape, entries) if shape else entries[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        cell = self._locate(key)
        self._storage.context.runtime.write(self._storage.core, self._plane, cell, 0, self._components(value))

    def _components(self, value: Any) -> list[Any]:
        return list(_matrix.entries_for(self._storage.element_shape, value))

    def fill(self, val: Any) -> None:
        """Sets every element to `val`. A scalar sets every component."""
        runtime, core = self._on_host("fill")
        runtime.fill(core, self._plane, self._components(val))

    def _array_shape(self, keep_dims: bool) -> tuple[int, ...]:
        element = self._storage.element_shape
        return self.shape + (element[:1] if element[1:] == (1,) and not keep_dims else element)

    def to_numpy(self, dtype: npt.DTypeLike | DataType | None = None, *, keep_dims: bool = False) -> npt.NDArray[Any]:
        """A copy, with the field's axes and then the element's."""
        _, core = self._on_host("to_numpy")
        array = np.empty(self._array_shape(keep_dims), self.dtype._numpy)
        core.copy_out(self._plane, array)
        return array if dtype is None else array.astype(dtype._numpy if isinstance(dtype, DataType) else dtype)

    def from_numpy(self, arr: npt.ArrayLike) -> None:
        """Copies from an array of the shape that `to_numpy` gives, converting its type."""
        runtime, core = self._on_host("from_numpy")
        array = np.asarray(arr)
        if array.shape not in (self._array_shape(False), self._array_shape(True)):
            raise _core.InvalidArgument(
                f"from_numpy: the array has shape {array.shape} but {self!r} needs {self._array_shape(False)}"
            )
        if array.dtype.kind not in "biuf":
            raise TypeError(f"from_numpy: the array holds {array.dtype} but must hold real numbers")
        runtime.copy_in(core, self._plane, np.ascontiguousarray(array, self.dtype._numpy))


class ScalarField(Field):
    """A field of scalars. From Python, an element is a number."""


class MatrixField(Field):
    """A field of vectors or matrices. From Python, an element is a live view."""

    @property
    def n(self) -> int:
        return self._storage.element_shape[0]

    @property
    def m(self) -> int:
        return math.prod(self._storage.element_shape[1:])
