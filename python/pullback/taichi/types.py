"""Types for annotations, dtypes and constructors: `ti.types`."""

import typing as _typing

from pullback import _core
from pullback.taichi._base import _errors
from pullback.taichi._values import _annotations, _dtypes
from pullback.taichi._values._annotations import Template as template
from pullback.taichi._values._dtypes import f32, f64, i8, i16, i32, i64, u1, u8, u16, u32, u64

float32, float64 = f32, f64
int8, int16, int32, int64 = i8, i16, i32, i64
uint1, uint8, uint16, uint32, uint64 = u1, u8, u16, u32, u64


def _tensor(dtype: object, **lengths: int | None) -> _typing.Any:
    shape = tuple(_annotations.length_of(name, length) for name, length in lengths.items() if length is not None)
    if dtype is not None:
        _dtypes.require_dtype(dtype)
    if dtype is None or len(shape) < len(lengths):
        return _annotations.MatrixPattern(tuple(lengths.values()), dtype)
    return _annotations.MatrixType._of(shape, dtype)


def vector(n: int | None = None, dtype: object = None) -> _typing.Any:
    """The type of vectors of n. Without `n` or `dtype` it only annotates a func's argument or an array's element."""
    return _tensor(dtype, n=n)


def matrix(n: int | None = None, m: int | None = None, dtype: object = None) -> _typing.Any:
    """The type of n x m matrices. As for `vector`, an annotation may leave parts out."""
    return _tensor(dtype, n=n, m=m)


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


def ndarray(
    dtype: object = None,
    ndim: int | None = None,
    element_dim: int | None = None,
    element_shape: tuple[int, ...] | None = None,
    field_dim: int | None = None,
    needs_grad: bool | None = None,
    boundary: str = "unsafe",
) -> _annotations.NdarrayType:
    """Annotates an argument that is a `ti.ndarray`, or a NumPy array that is used in place.

    dtype: the type of an element, which may be a vector or matrix type.
    ndim: the number of axes, without the element's.
    element_dim: how many of a NumPy array's last axes form an element: 1 for vectors, 2 for matrices.
    element_shape, field_dim: older ways to give the element's axes and `ndim`.
    needs_grad: if True, refuse an array without a gradient.
    """
    if boundary != "unsafe":
        _errors.unsupported(f"boundary={boundary!r}", "clamp the index with ti.min and ti.max")
    if ndim is None:
        ndim = field_dim
    if element_shape and not isinstance(dtype, _annotations.MatrixType):
        dtype = _tensor(dtype, **{f"element_shape[{k}]": length for k, length in enumerate(element_shape)})
    if isinstance(dtype, _annotations.MatrixPattern):
        element_dim, dtype = len(dtype.lengths), dtype.dtype
    if dtype is not None and not isinstance(dtype, _annotations.MatrixType):
        _dtypes.require_dtype(dtype)
    if element_dim not in (None, 0, 1, 2):
        raise _core.InvalidArgument(f"element_dim is {element_dim!r} but must be 0, 1 or 2")
    if isinstance(dtype, _annotations.MatrixType):
        if element_dim not in (None, len(dtype._shape)):
            raise _core.InvalidArgument(f"element_dim is {element_dim} but dtype has {len(dtype._shape)} axes")
        element_dim = len(dtype._shape)
    return _annotations.NdarrayType(
        dtype, None if ndim is None else _annotations.length_of("ndim", ndim, 0), element_dim, needs_grad
    )


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.types", name, globals())
