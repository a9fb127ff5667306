"""What an annotation does to the value of a local, an argument or a result."""

from __future__ import annotations

from typing import Any

from pullback._core import promote
from pullback.taichi._base._out_of_scope import Refused
from pullback.taichi._values import _dtypes, _intrinsics, _matrix, _scalars
from pullback.taichi._values._annotations import MatrixPattern, MatrixType, StructType, is_template, scalars_of
from pullback.taichi._values._argument_packs import ArgPackType
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct


def _parts_of(annotation: Any, value: Any) -> tuple[Any, ...] | None:
    """The types in the annotation of a tuple, which `value` must fit."""
    parts = getattr(annotation, "__args__", annotation)
    if not isinstance(parts, tuple | list):
        return None
    if not isinstance(value, tuple | list) or len(value) != len(parts):
        raise ValueError(f"expected {len(parts)} values but got {_scalars.describe(value)}")
    return tuple(parts)


def conform(value: Any, annotation: Any) -> Any:
    """Converts a value as an annotation asks. A scalar type converts each entry of a vector."""
    if _dtypes.is_dtype(annotation):
        return _intrinsics.cast(value, annotation)
    if isinstance(annotation, MatrixType):
        return annotation(scalars_of(annotation, value))
    if isinstance(annotation, MatrixPattern):
        return annotation.apply(value)
    if isinstance(annotation, StructType):
        return annotation.cast(value)
    if isinstance(annotation, Refused):
        annotation.refuse()
    if (
        is_template(annotation)
        or isinstance(annotation, ArgPackType)
        or annotation in (_matrix.Vector, Matrix, Struct, Any)
    ):
        return value
    if (parts := _parts_of(annotation, value)) is None:
        raise TypeError(
            f"the annotation {annotation!r} must be a type such as ti.f32 or ti.types.vector(3, ti.f32), or a tuple "
            "of them"
        )
    return tuple(map(conform, value, parts))


def conform_exactly(value: Any, annotation: Any) -> Any:
    """For the result of a kernel, where a scalar type stands for a scalar."""
    if _dtypes.is_dtype(annotation):
        return _intrinsics.cast(_matrix.entries_for((), value)[0], annotation)
    if (parts := _parts_of(annotation, value) if not isinstance(annotation, StructType) else None) is not None:
        return tuple(map(conform_exactly, value, parts))
    return conform(value, annotation)


def _widen(matrix: Matrix, dtype: _dtypes.DataType) -> Matrix:
    """Converts only where nothing is lost, and leaves run-time integers fit to be indices."""
    own = matrix.element_type()._core
    is_constant = not any(isinstance(entry, _scalars.Expr) for entry in matrix._entries)
    keeps_kind = is_constant or _dtypes.is_float(own) == _dtypes.is_float(dtype._core)
    return matrix.cast(dtype) if keeps_kind and promote(own, dtype._core) is dtype._core else matrix


def conform_loosely(value: Any, annotation: Any, is_result: bool = False) -> Any:
    """For an argument or the result of a func. Taichi applies only scalar types there, and checks an argument's shape.

    Its programs therefore pass f64 vectors for `vec3`, and annotate results with whatever comes to mind.
    """
    if isinstance(annotation, MatrixType):
        if is_result and not _scalars.is_scalar(value):
            if _matrix.shape_of(value) != annotation._shape:
                fits = isinstance(value, list) and len(value) == annotation.n and all(map(_scalars.is_scalar, value))
                return conform_loosely(value, annotation) if fits and annotation.ndim == 1 else value
        elif is_result and isinstance(value, _scalars.Expr):
            return value
        return _widen(Matrix._of(annotation._shape, scalars_of(annotation, value)), annotation.dtype)
    if isinstance(annotation, StructType):
        is_other = isinstance(value, Struct) and value._members.keys() != annotation._members.keys()
        is_other = is_other or (is_result and not isinstance(value, Struct | dict))
        return value if is_other else annotation.cast(value)
    if not is_result or _dtypes.is_dtype(annotation):
        return conform(value, annotation)
    if isinstance(value, tuple | list) and Ellipsis not in getattr(annotation, "__args__", ()):
        if (parts := _parts_of(annotation, value)) is not None:
            return tuple(conform_loosely(member, part, is_result) for member, part in zip(value, parts, strict=True))
    return value
