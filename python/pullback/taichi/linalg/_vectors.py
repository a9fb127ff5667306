"""The vectors that sparse matrices take and give."""

import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray, ScalarNdarray, ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import grouped, static
from pullback.taichi._tracking._ufuncs import TrackedArray, array_of
from pullback.taichi._values._annotations import NdarrayType, Template
from pullback.taichi._values._dtypes import BY_NUMPY, DataType
from pullback.taichi._values._intrinsics import cast
from pullback.taichi.linalg import _calls


class Solution(np.lib.mixins.NDArrayOperatorsMixin, ScalarNdarray):
    """Stands in for a NumPy array, which could not hold a derivative. To kernels and `from_numpy` it is a `ti.ndarray`,
    and to NumPy's arithmetic an array of tracked numbers."""

    __hash__ = ScalarNdarray.__hash__

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        # What its views look at.
        self._shown: list[weakref.ref[npt.NDArray[Any]]] = []

    def _numbers(self) -> npt.NDArray[Any]:
        return array_of(self, self.shape) if self._storage.context.runtime.tracks else self.to_numpy()

    def _view(self) -> npt.NDArray[Any]:
        """Read-only, since a write would not reach the solution."""
        numbers = self._numbers()
        memory = np.asarray(numbers).copy()
        self._shown = [*(each for each in self._shown if each() is not None), weakref.ref(memory)]
        view = memory.view(type(numbers))
        view.flags.writeable = False
        return view

    def from_numpy(self, arr: npt.ArrayLike) -> None:
        ScalarNdarray(self._storage).from_numpy(arr)
        for shown in self._shown:
            if (memory := shown()) is not None:
                memory[...] = self._numbers()

    def astype(self, dtype: npt.DTypeLike, **options: Any) -> Any:
        if np.dtype(dtype) not in (np.float32, np.float64):
            return self.to_numpy().astype(dtype, **options)
        copy = new_vector(BY_NUMPY[np.dtype(dtype)], len(self), is_varied=True)
        copy.copy_from(self)
        return as_array(copy, None)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return self.to_numpy(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.pop("out", None) if isinstance(options.get("out", [None])[0], Solution) else None
        operands = [each._numbers() if isinstance(each, Solution) else each for each in inputs]
        result = getattr(ufunc, method)(*operands, **options)
        if targets is None:
            return result
        targets[0].from_numpy(result)
        return targets[0]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(super().__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, int) and 0 <= key < len(self) else self._view()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, int) and 0 <= key < len(self) and not self._shown:
            super().__setitem__(key, value)
            return
        numbers = self._numbers()
        numbers[key] = value._numbers() if isinstance(value, Solution) else value
        self.from_numpy(numbers)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else getattr(self._view(), name)


@functools.cache
def _flattener(annotation: Any, offset: tuple[int, ...], element: tuple[int, ...]) -> Kernel:
    entries = list(np.ndindex(element))

    def flatten(target: NdarrayType(), source: annotation) -> None:  # type: ignore[valid-type]
        for index in grouped(source):
            cell = 0
            for axis in static(range(len(offset))):
                cell = cell * source.shape[axis] + index[axis] - offset[axis]
            for k, entry in static(enumerate(entries)):
                number = source[index][entry] if static(element) else source[index]
                target[cell * len(entries) + k] = cast(number, target.dtype)

    return Kernel(flatten)


def size_of(field: Field) -> int:
    return math.prod(field.shape + field._storage.element_shape)


def flat(solvers: _core.Solvers, field: Field, dtype: DataType) -> Field:
    """The field itself if it has one axis of scalars, and otherwise its numbers in the order of `to_numpy`."""
    storage = field._storage
    if len(field.shape) == 1 and not storage.element_shape:
        return field
    target = new_vector(dtype, size_of(field), solvers.is_varied(_calls.view_of(field)))
    _flattener(NdarrayType() if isinstance(field, Ndarray) else Template, storage.offset, storage.element_shape)(
        target, field
    )
    return target


def new_vector(dtype: DataType, length: int, is_varied: bool) -> Ndarray:
    return ndarray(dtype, length, needs_grad=is_varied or None)


def ravelled(value: Any) -> Any:
    """A tensor with one axis. Call it before the turn, in which `differentiable` would not see PyTorch's operators."""
    return value.reshape(-1) if is_tensor(value) else value


def vector_of(solvers: _core.Solvers, label: str, value: Any, dtype: DataType, length: int) -> Field:
    """A field of one axis with the numbers of a field, an array or a `ravelled` tensor, and with their derivatives."""
    if not (isinstance(value, Field | np.ndarray) or is_tensor(value)):
        raise TypeError(f"{label} is of type {type(value).__name__} but must be a field, an array or a tensor")
    size = size_of(value) if isinstance(value, Field) else math.prod(value.shape)
    if size != length:
        raise _core.InvalidArgument(f"{label} has {size} numbers but the matrix needs {length}")
    if isinstance(value, Field):
        return flat(solvers, value, dtype)
    is_varied = value.requires_grad if is_tensor(value) else isinstance(value, TrackedArray)
    vector = new_vector(dtype, length, is_varied and _state.context().runtime.tracks)
    if is_tensor(value):
        vector.from_torch(value)
    else:
        vector.from_numpy(value.reshape(length))
    return vector


def as_array(vector: Ndarray, given: object) -> Any:
    """A result in the place of a NumPy array, or a tensor if it was `given` one."""
    if is_tensor(given):
        return vector.to_torch(given.device)  # type: ignore[attr-defined]
    return Solution(vector._storage) if vector._is_differentiable() else vector.to_numpy()


def like(vector: Ndarray, given: object) -> Any:
    """A `ti.ndarray` for one of those, and otherwise as `as_array`."""
    return vector if isinstance(given, Ndarray) and not isinstance(given, Solution) else as_array(vector, given)
