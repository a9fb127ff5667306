"""The types that annotate arguments, results and locals, beyond the scalar ones."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from pullback.taichi import _dtypes, _functions, _matrix, _scalars
from pullback.taichi._matrix import Matrix

if TYPE_CHECKING:
    from pullback.taichi._field import Field


class Template:
    """Annotates an argument that is fixed when the kernel compiles: a field, a constant or any Python object."""


@dataclasses.dataclass(frozen=True)
class MatrixType:
    """The type of a vector or a matrix. Calling it makes one, from one scalar for all entries or from the entries."""

    _shape: tuple[int, ...]
    dtype: object

    def __call__(self, *args: Any) -> Matrix:
        def flatten(value: Any) -> list[Any]:
            nested = isinstance(value, (*_matrix.SEQUENCES, Matrix))
            return [entry for part in value for entry in flatten(part)] if nested else [value]

        count = math.prod(self._shape)
        entries = list(args) * count if len(args) == 1 and _scalars.is_scalar(args[0]) else flatten(args)
        if len(entries) != count:
            raise ValueError(f"{_matrix.describe_shape(self._shape)} has {count} entries but got {len(entries)}")
        return Matrix._of(self._shape, entries).cast(self.dtype)

    @property
    def n(self) -> int:
        return self._shape[0]

    @property
    def m(self) -> int:
        return math.prod(self._shape[1:])

    def field(self, shape: Any = None, **options: Any) -> Field:
        """A field of this type. The options are those of `ti.field`."""
        from pullback.taichi._layout import field

        return field(self, shape, **options)

    def ndarray(self, shape: Any, needs_grad: bool = False) -> Field:
        """An ndarray of this type."""
        from pullback.taichi._arrays import ndarray

        return ndarray(self, shape, needs_grad)


def split_element_type(dtype: object) -> tuple[tuple[int, ...], _dtypes.DataType]:
    """The shape of an element and the type of its components."""
    if isinstance(dtype, MatrixType):
        return dtype._shape, _dtypes.resolve(dtype.dtype)
    return (), _dtypes.resolve(dtype)


@dataclasses.dataclass(frozen=True)
class NdarrayType:
    """Annotates an array argument. What is None is taken from the array."""

    dtype: object = None
    ndim: int | None = None
    element_dim: int | None = None
    needs_grad: bool | None = None


def is_template(annotation: object) -> bool:
    return annotation is Template or isinstance(annotation, Template)


def is_value_type(annotation: object) -> bool:
    return _dtypes.is_dtype(annotation) or isinstance(annotation, MatrixType)


def conform(value: Any, annotation: Any) -> Any:
    """Converts a value as an annotation asks."""
    if _dtypes.is_dtype(annotation):
        return _functions.cast(value, annotation)
    if isinstance(annotation, MatrixType):
        return annotation(_matrix.entries_for(annotation._shape, value))
    members = getattr(annotation, "__args__", annotation)
    if not isinstance(members, tuple):
        raise TypeError(
            f"the annotation {annotation!r} must be a type such as ti.f32 or ti.types.vector(3, ti.f32), or a tuple "
            "of them"
        )
    if not isinstance(value, tuple | list) or len(value) != len(members):
        raise ValueError(f"expected {len(members)} values but got {_scalars.describe(value)}")
    return tuple(map(conform, value, members))
