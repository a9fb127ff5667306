"""Scalar types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from pullback._core import Error, Type
from pullback.taichi._base import _state
from pullback.taichi._base._out_of_scope import QUANTISED, Refused


class DataType:
    """A scalar type. Calling it converts, as in `ti.f64(0.1)`."""

    def __init__(self, core: Type, numpy: type[np.generic]) -> None:
        self._core = core
        self._numpy = numpy

    def __call__(self, value: Any) -> Any:
        from pullback.taichi._values._intrinsics import cast

        return cast(value, self)

    def __repr__(self) -> str:
        return self._core.name

    def to_string(self) -> str:
        return self._core.name


u1 = DataType(Type.u1, np.bool_)
i8 = DataType(Type.i8, np.int8)
i16 = DataType(Type.i16, np.int16)
i32 = DataType(Type.i32, np.int32)
i64 = DataType(Type.i64, np.int64)
u8 = DataType(Type.u8, np.uint8)
u16 = DataType(Type.u16, np.uint16)
u32 = DataType(Type.u32, np.uint32)
u64 = DataType(Type.u64, np.uint64)
f16 = DataType(Type.f16, np.float16)
f32 = DataType(Type.f32, np.float32)
f64 = DataType(Type.f64, np.float64)

_ALL = (u1, i8, i16, i32, i64, u8, u16, u32, u64, f16, f32, f64)
_BY_CORE = {dtype._core: dtype for dtype in _ALL}
BY_NUMPY = {np.dtype(dtype._numpy): dtype for dtype in _ALL}


def is_float(core: Type) -> bool:
    return core is f32._core or core is f64._core or core is f16._core


def of_derivative(dtype: DataType) -> DataType:
    return f32 if dtype is f16 else dtype


def python_kind(numpy: type[np.generic]) -> type:
    return bool if numpy is np.bool_ else float if issubclass(numpy, np.floating) else int


def of(core: Type) -> DataType:
    return _BY_CORE[core]


class Default(enum.Enum):
    """Follows `ti.init`, as `float` and `int` do."""

    unsigned = enum.auto()

    def __str__(self) -> str:
        return self.name


def is_dtype(annotation: object) -> bool:
    if isinstance(annotation, Refused):
        return annotation.feature is QUANTISED
    return isinstance(annotation, DataType | Default) or annotation is float or annotation is int or annotation is bool


def require_dtype(dtype: object) -> object:
    if not is_dtype(dtype):
        raise TypeError(f"dtype is {dtype!r} but must be a scalar type such as ti.f32, ti.i32, float or int")
    return dtype


def resolve(dtype: object) -> DataType:
    """`float` and `int` stand for the defaults given to `ti.init`."""
    if isinstance(dtype, DataType):
        return dtype
    if require_dtype(dtype) is bool:
        return u1
    if isinstance(dtype, Refused):
        dtype.refuse()
    if dtype is Default.unsigned:
        return u64 if resolve(int) is i64 else u32
    try:
        context = _state.context()
    except Error:
        # Scripts make vectors and structs before they call ti.init.
        return f32 if dtype is float else i32
    return _BY_CORE[context.default_float if dtype is float else context.default_integer]
