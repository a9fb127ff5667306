"""Types for annotations, dtypes and constructors: `ti.types`."""

import operator as _operator
import typing as _typing

from pullback import _core
from pullback.taichi import _annotations, _dtypes, _errors
from pullback.taichi._annotations import Template as template

__all__ = ["matrix", "ndarray", "template", "vector"]


def _count(name: str, value: _typing.Any, least: int) -> int:
    if not hasattr(value, "__index__") or _operator.index(value) < least:
        raise _core.InvalidArgument(f"{name} is {value!r} but must be an integer of at least {least}")
    return _operator.index(value)


def vector(n: int, dtype: object) -> _annotations.MatrixType:
    """The type of vectors of n."""
    return _annotations.MatrixType((_count("n", n, 1),), _dtypes.require_dtype(dtype))


def matrix(n: int, m: int, dtype: object) -> _annotations.MatrixType:
    """The type of n x m matrices."""
    return _annotations.MatrixType((_count("n", n, 1), _count("m", m, 1)), _dtypes.require_dtype(dtype))


def ndarray(
    dtype: object = None, ndim: int | None = None, element_dim: int | None = None, *, needs_grad: bool | None = None
) -> _annotations.NdarrayType:
    """Annotates an argument that is a `ti.ndarray`, or a NumPy array that is used in place.

    dtype: the type of an element, which may be a vector or matrix type.
    ndim: the number of axes, without the element's.
    element_dim: how many of a NumPy array's last axes form an element: 1 for vectors, 2 for matrices.
    needs_grad: if True, refuse an array without a gradient.
    """
    if dtype is not None and not isinstance(dtype, _annotations.MatrixType):
        _dtypes.require_dtype(dtype)
    if element_dim not in (None, 0, 1, 2):
        raise _core.InvalidArgument(f"element_dim is {element_dim!r} but must be 0, 1 or 2")
    if isinstance(dtype, _annotations.MatrixType):
        if element_dim not in (None, len(dtype._shape)):
            raise _core.InvalidArgument(f"element_dim is {element_dim} but dtype has {len(dtype._shape)} axes")
        element_dim = len(dtype._shape)
    return _annotations.NdarrayType(dtype, None if ndim is None else _count("ndim", ndim, 0), element_dim, needs_grad)


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.types", name)
