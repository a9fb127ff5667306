"""The fields and ndarrays of one axis that the algorithms work on."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from pullback._core import InvalidArgument
from pullback.taichi._base import _state
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray, ndarray
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._values._annotations import MatrixType, NdarrayType, Template
from pullback.taichi._values._dtypes import DataType, i32

if TYPE_CHECKING:
    Array: TypeAlias = Any
    Index: TypeAlias = int
else:
    # The annotations of kernels are values.
    Array, Index = NdarrayType(), i32


def require_sequence(label: str, value: Any, length: int = 0) -> Field:
    """Raises unless `value` has one axis, with at least `length` elements."""
    if _state.current.build is not None:
        raise TypeError("ti.algorithms launches kernels, so it cannot be used inside one")
    if not isinstance(value, Field):
        raise TypeError(f"{label} is of type {type(value).__name__} but must be a field or a ti.ndarray")
    if len(value.shape) != 1:
        raise InvalidArgument(f"{label} has shape {value.shape} but must have one axis")
    if value.shape[0] < length:
        raise InvalidArgument(f"{label} has {value.shape[0]} elements but must have at least {length}")
    value._take_name_from_call()
    return value


def scratch_like(sequence: Field, length: int, dtype: DataType | None = None) -> Ndarray:
    """For its elements. Gradients treat the two alike, and messages call them the same."""
    storage = sequence._storage
    dtype = dtype or storage.dtype
    element = MatrixType._of(storage.element_shape, dtype) if storage.element_shape else dtype
    scratch = ndarray(element, length, storage.needs_grad)
    scratch._storage.suggest_name(storage.name)
    return scratch


def sequence_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """A kernel whose first parameters are a field or an ndarray, and its first index, which callers leave out."""

    @functools.cache
    def kernel_for(is_ndarray: bool) -> Kernel:
        twin = types.FunctionType(function.__code__, function.__globals__)
        twin.__annotations__ = function.__annotations__ | {"sequence": Array if is_ndarray else Template}
        return Kernel(twin)

    def launch(sequence: Field, *args: Any) -> None:
        kernel_for(isinstance(sequence, Ndarray))(sequence, sequence._storage.offset[0], *args)

    return launch
