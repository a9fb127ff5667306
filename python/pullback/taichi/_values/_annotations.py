"""The types that annotate arguments, results and locals, beyond the scalar ones."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pullback.taichi._values import _dtypes, _intrinsics, _matrix, _scalars, _shapes, _structs
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct

if TYPE_CHECKING:
    from pullback.taichi._fields._field import Field
    from pullback.taichi._fields._struct_field import StructField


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
            raise ValueError(f"{_shapes.describe_shape(self._shape)} has {count} entries but got {len(entries)}")
        return Matrix._of(self._shape, entries).cast(self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return _matrix.shape_of(value) == self._shape

    def __repr__(self) -> str:
        return f"{_shapes.describe_shape(self._shape)} in {getattr(self.dtype, '__name__', self.dtype)}"

    def get_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def n(self) -> int:
        return self._shape[0]

    @property
    def m(self) -> int:
        return math.prod(self._shape[1:])

    def field(self, shape: Any = None, **options: Any) -> Field:
        """A field of this type. The options are those of `ti.field`."""
        from pullback.taichi._fields._creation import field

        made: Field = field(self, shape, **options)
        return made

    def ndarray(self, shape: Any, needs_grad: bool | None = None) -> Field:
        """An ndarray of this type."""
        from pullback.taichi._fields._ndarray import ndarray

        return ndarray(self, shape, needs_grad)


@dataclasses.dataclass(frozen=True)
class MatrixPattern:
    """Annotates a vector or a matrix. What is None is taken from the value."""

    lengths: tuple[int | None, ...]
    dtype: object

    def apply(self, value: Any) -> Any:
        value = _matrix.as_tensor(value)
        shape = _matrix.shape_of(value)
        if len(shape) != len(self.lengths) or any(n not in (None, m) for n, m in zip(self.lengths, shape, strict=True)):
            expected = _shapes.describe_shape(tuple("n" if n is None else n for n in self.lengths))
            raise ValueError(f"expected {expected} but got {_shapes.describe_shape(shape)}")
        return value if self.dtype is None else value.cast(self.dtype)


class StructType:
    """The type of a struct. Calling it makes one, from members by position or by name; the others are zero."""

    def __init__(self, members: Mapping[str, Any], methods: Mapping[str, Any]) -> None:
        if not isinstance(members, Mapping) or not members:
            raise TypeError(f"a struct type needs at least one member, by name, but got {members!r}")
        for name, member in members.items():
            if not is_value_type(member):
                raise TypeError(f"member {name} has the type {member!r} but must be a scalar, vector, matrix or struct")
        self.members = dict(members)
        # For a dataclass, all that its body defines: a value under a member's name is that member's default.
        self.methods = {name: value for name, value in methods.items() if name not in members}
        self._defaults = {name: value for name, value in methods.items() if name in members}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Struct:
        if len(args) > len(self.members):
            raise TypeError(f"{self!r} has {len(self.members)} members but got {len(args)} values")
        given = dict(zip(self.members, args, strict=False))
        for name in kwargs:
            if name in given or name not in self.members:
                raise TypeError(f"{self!r} got two values for {name}" if name in given else f"{self!r} has no {name}")
        given = self._defaults | given | kwargs
        members = {}
        for name, member in self.members.items():
            value = given.get(name, 0)
            try:
                if isinstance(member, StructType) and _scalars.is_scalar(value):
                    value = member.filled_with_scalar(value) if name in given else member()
                members[name] = assemble(member, map(_scalars.convert, scalars_of(member, value), scalar_types(member)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"member {name}: {error}") from None
        return Struct._of(members, self.methods)

    def filled_with_scalar(self, value: Any) -> Struct:
        return self(*[value] * len(self.members))

    def cast(self, struct: Any) -> Struct:
        """Converts a struct or a dict with the same member names."""
        return self(*_structs.members_of(struct, self.members))

    def field(self, shape: Any = None, **options: Any) -> StructField:
        """A field of this type. The options are those of `ti.field`; members that hold integers get no gradient."""
        from pullback.taichi._fields._creation import field

        made: StructField = field(self, shape, **options)
        return made

    def __getattr__(self, name: str) -> Any:
        methods = self.__dict__.get("methods", {})
        if name not in methods:
            raise AttributeError(f"a struct type has no attribute {name!r}")
        return _structs.bind_method(methods, name, None)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Struct) and list(value._members) == list(self.members)

    def __repr__(self) -> str:
        return f"a struct of {', '.join(self.members)}"


def dataclass(cls: type) -> StructType:
    """Makes a struct type from a class: its annotations are the members, and its functions the methods."""
    members: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        members |= inspect.get_annotations(base, eval_str=True)
        methods |= {name: value for name, value in vars(base).items() if not name.startswith("__")}
    return StructType(members, methods)


def split_element_type(dtype: object) -> tuple[tuple[int, ...], _dtypes.DataType]:
    """The shape of an element and the type of its components."""
    if isinstance(dtype, MatrixType):
        return dtype._shape, _dtypes.resolve(dtype.dtype)
    if isinstance(dtype, StructType):
        raise TypeError(f"dtype is {dtype!r}, which only a field can hold; make one with the type's own .field(shape)")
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
    return _dtypes.is_dtype(annotation) or isinstance(annotation, MatrixType | StructType)


def scalar_types(annotation: Any) -> list[_dtypes.DataType]:
    """The types of the scalars that make up a value of this type."""
    if isinstance(annotation, StructType):
        return [dtype for member in annotation.members.values() for dtype in scalar_types(member)]
    shape, dtype = split_element_type(annotation)
    return [dtype] * math.prod(shape)


def scalars_of(annotation: Any, value: Any) -> list[Any]:
    """The scalars of `value`, which must have the type's structure. They are not converted."""
    if isinstance(annotation, StructType):
        pairs = zip(annotation.members.values(), _structs.members_of(value, annotation.members), strict=True)
        return [scalar for member, part in pairs for scalar in scalars_of(member, part)]
    return list(_matrix.entries_for(annotation._shape if isinstance(annotation, MatrixType) else (), value))


def assemble(annotation: Any, scalars: Iterator[Any]) -> Any:
    """Undoes `scalars_of`."""
    if isinstance(annotation, StructType):
        members = {name: assemble(member, scalars) for name, member in annotation.members.items()}
        return Struct._of(members, annotation.methods)
    if isinstance(annotation, MatrixType):
        return Matrix._of(annotation._shape, [next(scalars) for _ in range(math.prod(annotation._shape))])
    return next(scalars)


def conform(value: Any, annotation: Any) -> Any:
    """Converts a value as an annotation asks."""
    if _dtypes.is_dtype(annotation):
        return _intrinsics.cast(value, annotation)
    if isinstance(annotation, MatrixType):
        return annotation(scalars_of(annotation, value))
    if isinstance(annotation, MatrixPattern):
        return annotation.apply(value)
    if isinstance(annotation, StructType):
        return annotation.cast(value)
    if is_template(annotation) or annotation in (_matrix.Vector, Matrix, Struct, Any):
        return value
    members = getattr(annotation, "__args__", annotation)
    if not isinstance(members, tuple):
        raise TypeError(
            f"the annotation {annotation!r} must be a type such as ti.f32 or ti.types.vector(3, ti.f32), or a tuple "
            "of them"
        )
    if not isinstance(value, tuple | list) or len(value) != len(members):
        raise ValueError(f"expected {len(members)} values but got {_scalars.describe(value)}")
    return tuple(map(conform, value, members))
