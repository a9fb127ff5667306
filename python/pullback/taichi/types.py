"""Types for annotations, dtypes and constructors: `ti.types`."""

import typing as _typing

from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors, _out_of_scope
from pullback.taichi._values import _annotations, _argument_packs, _dtypes
from pullback.taichi._values._annotations import Template as template
from pullback.taichi._values._dtypes import f16, f32, f64, i8, i16, i32, i64, u1, u8, u16, u32, u64

float16, float32, float64 = f16, f32, f64
int8, int16, int32, int64 = i8, i16, i32, i64
uint1, uint8, uint16, uint32, uint64 = u1, u8, u16, u32, u64


def vector(n: int | None = None, dtype: object = None) -> _typing.Any:
    """The type of vectors of n. Without `n` or `dtype` it only annotates a func's argument or an array's element."""
    return _annotations.tensor_type(dtype, n=n)


def matrix(n: int | None = None, m: int | None = None, dtype: object = None) -> _typing.Any:
    """The type of n x m matrices. As for `vector`, an annotation may leave parts out."""
    return _annotations.tensor_type(dtype, n=n, m=m)


def struct(**members: object) -> _annotations.StructType:
    """The type of structs with these members, each a scalar, vector, matrix or struct type."""
    return _annotations.StructType(members, {})


def ref(tp: object) -> template:
    """Annotates an argument of a func that is passed by reference."""
    return template()


def sparse_matrix_builder() -> template:
    """Annotates an argument that is a `ti.linalg.SparseMatrixBuilder`."""
    return template()


def is_real(dtype: object) -> bool:
    return _dtypes.is_float(_dtypes.resolve(dtype)._core)


def is_integral(dtype: object) -> bool:
    return not is_real(dtype)


def is_signed(dtype: object) -> bool:
    return _dtypes.resolve(dtype) not in (u1, u8, u16, u32, u64)


def is_tensor(dtype: object) -> bool:
    return isinstance(dtype, _annotations.MatrixType)


def argpack(**members: object) -> _argument_packs.ArgPackType:
    """The type of argument packs with these members, each a value type, an array annotation or such a type."""
    return _argument_packs.ArgPackType(**members)


ndarray = _annotations.NdarrayType
texture = _out_of_scope.maker("ti.types.texture", _out_of_scope.TEXTURES)
rw_texture = _out_of_scope.maker("ti.types.rw_texture", _out_of_scope.TEXTURES)
_inner_modules.attach(__name__)


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.types", name, globals())
