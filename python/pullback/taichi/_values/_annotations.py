"""The types that annotate arguments, results and locals, beyond the scalar ones."""

from __future__ import annotations

import dataclasses
import inspect
import math
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pullback._core import InvalidArgument
from pullback.taichi._values import _dtypes, _matrix, _scalars, _shapes, _structs
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct

if TYPE_CHECKING:
    from pullback.taichi._fields._field import Field


class Template:
    """Annotates an argument that is fixed when the kernel compiles: a field, a constant or any Python object."""


class CompoundType:
    """The base of vector, matrix and struct types."""

    def field(self, shape: Any = None, *others: Any, **options: Any) -> Any:
        """A field of this type. The arguments are those of `ti.field`; a struct's integers get no gradient."""
        from pullback.taichi._fields._creation import field

        return field(self, shape, *others, **options)

    def __deepcopy__(self, memo: object) -> CompoundType:
        return self


def length_of(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise InvalidArgument(f"{name} is {value!r} but must be an integer of at least {least}")
    return operator.index(value)


class MatrixType(CompoundType):
    """The type of a vector or a matrix. Calling it makes one, from one scalar for all entries or from the entries."""

    def __init__(self, n: int, m: int, ndim: int, dtype: object) -> None:
        if ndim != 2 and (ndim, m) != (1, 1):
            raise InvalidArgument(f"ndim is {ndim!r} but must be 2, or 1 if m is 1")
        self._shape = _shapes.require_small((length_of("n", n), length_of("m", m))[:ndim])
        # As it was written, so that `float` and `int` follow `ti.init`.
        self._dtype = _dtypes.require_dtype(dtype)

    @staticmethod
    def _of(shape: tuple[int, ...], dtype: object) -> MatrixType:
        return VectorType(shape[0], dtype) if len(shape) == 1 else MatrixType(shape[0], shape[1], 2, dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixType) and (self._shape, self._dtype) == (other._shape, other._dtype)

    def __hash__(self) -> int:
        return hash((self._shape, self._dtype))

    def __call__(self, *args: Any) -> Matrix:
        def flatten(value: Any) -> list[Any]:
            nested = isinstance(value := _matrix.unpack(value), (*_matrix.SEQUENCES, Matrix))
            return [entry for part in value for entry in flatten(part)] if nested else [value]

        count, entries = math.prod(self._shape), flatten(args)
        if len(args) == 1 and _scalars.is_scalar(_matrix.unpack(args[0])):
            entries *= count
        if len(entries) != count:
            raise ValueError(f"{_shapes.describe_shape(self._shape)} has {count} entries but got {len(entries)}")
        return Matrix._of(self._shape, entries).cast(self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return _matrix.shape_of(value) == self._shape

    def __repr__(self) -> str:
        return f"{_shapes.describe_shape(self._shape)} in {getattr(self._dtype, '__name__', self._dtype)}"

    def to_string(self) -> str:
        return f"{type(self).__name__}[{','.join(map(str, self._shape))}, {self.dtype}]"

    @property
    def dtype(self) -> _dtypes.DataType:
        return _dtypes.resolve(self._dtype)

    def element_type(self) -> _dtypes.DataType:
        return self.dtype

    def shape(self) -> list[int]:
        return list(self._shape)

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

    def ndarray(self, shape: Any, needs_grad: bool | None = None) -> Field:
        """An ndarray of this type."""
        from pullback.taichi._fields._ndarray import ndarray

        return ndarray(self, shape, needs_grad)


class VectorType(MatrixType):
    """The type of vectors of n."""

    def __init__(self, n: int, dtype: object) -> None:
        super().__init__(n, 1, 1, dtype)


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


class Methods(dict[str, Any]):
    """What a dataclass defines besides its members. Its structs and fields share this, which a pickle only names."""

    def __init__(self, methods: Mapping[str, Any], owner: StructType) -> None:
        super().__init__(methods)
        self.owner = owner

    def __deepcopy__(self, memo: object) -> Methods:
        return self


class StructType(CompoundType):
    """The type of a struct. Calling it makes one, from members by position or by name; the others are zero."""

    def __init__(self, members: Mapping[str, Any], methods: Mapping[str, Any], origin: type | None = None) -> None:
        if not isinstance(members, Mapping):
            raise TypeError(f"a struct type needs its members by name but got {members!r}")
        for name, member in members.items():
            if not is_value_type(member):
                raise TypeError(f"member {name} has the type {member!r} but must be a scalar, vector, matrix or struct")
        self._members = dict(members)
        # For a dataclass, all that its body defines: a value under a member's name is that member's default.
        self.methods = Methods({name: value for name, value in methods.items() if name not in members}, self)
        self._defaults = {name: value for name, value in methods.items() if name in members}
        self._is_named = origin is not None
        if origin is not None:
            self.__module__, self.__name__, self.__qualname__ = origin.__module__, origin.__name__, origin.__qualname__

    @property
    def members(self) -> dict[str, Any]:
        """Their types, by name."""
        return {name: _dtypes.resolve(kind) if _dtypes.is_dtype(kind) else kind for name, kind in self._members.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Struct:
        if len(args) > len(self._members):
            raise TypeError(f"{self!r} has {len(self._members)} members but got {len(args)} values")
        given = dict(zip(self._members, args, strict=False))
        for name in kwargs:
            if name in given or name not in self._members:
                raise TypeError(f"{self!r} got two values for {name}" if name in given else f"{self!r} has no {name}")
        given = self._defaults | given | kwargs
        members = {}
        for name, member in self._members.items():
            value = _matrix.unpack(given.get(name, 0))
            try:
                if isinstance(member, StructType) and _scalars.is_scalar(value):
                    value = member(value) if name in given and member._members else member()
                members[name] = assemble(member, map(_scalars.convert, scalars_of(member, value), scalar_types(member)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"member {name}: {error}") from None
        return Struct._of(members, self.methods)

    def filled_with_scalar(self, value: Any) -> Struct:
        kinds = self._members.values()
        return self(*(kind.filled_with_scalar(value) if isinstance(kind, StructType) else value for kind in kinds))

    def cast(self, struct: Any) -> Struct:
        """Converts a struct or a dict with the same member names."""
        return self(*_structs.members_of(struct, self._members))

    def __getattr__(self, name: str) -> Any:
        methods = self.__dict__.get("methods", {})
        if name not in methods:
            raise AttributeError(f"a struct type has no attribute {name!r}")
        return _structs.bind_method(methods, name, None)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Struct) and list(value._members) == list(self._members)

    def __repr__(self) -> str:
        return f"a struct of {', '.join(self._members) or 'nothing'}"


def dataclass(cls: type) -> StructType:
    """Makes a struct type from a class: its annotations are the members, and its functions the methods."""
    members: dict[str, Any] = {}
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        members |= inspect.get_annotations(base, eval_str=True)
        methods |= {name: value for name, value in vars(base).items() if not name.startswith("__")}
    return StructType(members, methods, cls)


def split_element_type(dtype: object) -> tuple[tuple[int, ...], _dtypes.DataType]:
    """The shape of an element and the type of its components."""
    if isinstance(dtype, MatrixType):
        return dtype._shape, dtype.dtype
    if isinstance(dtype, StructType):
        raise TypeError(f"dtype is {dtype!r}, which only a field can hold; make one with the type's own .field(shape)")
    return (), _dtypes.resolve(dtype)


def tensor_type(dtype: object, **lengths: int | None) -> Any:
    """A pattern if something is left out."""
    shape = tuple(length_of(name, length) for name, length in lengths.items() if length is not None)
    if dtype is not None:
        _dtypes.require_dtype(dtype)
    if dtype is None or len(shape) < len(lengths):
        return MatrixPattern(tuple(lengths.values()), dtype)
    return MatrixType._of(shape, dtype)


@dataclasses.dataclass(init=False, unsafe_hash=True)
class NdarrayType:
    """Annotates an argument that is a `ti.ndarray`, or a NumPy array that is used in place.

    What is None is taken from the array.

    dtype: the type of an element, which may be a vector or matrix type.
    ndim: the number of axes, without the element's.
    element_dim: how many of a NumPy array's last axes form an element: 1 for vectors, 2 for matrices.
    element_shape, field_dim: older ways to give the element's axes and `ndim`.
    needs_grad: if True, refuse an array without a gradient.
    boundary: with "clamp", an index beyond either end of an axis means that end.
    """

    dtype: object
    ndim: int | None
    element_dim: int | None
    needs_grad: bool | None
    boundary: str

    def __init__(
        self,
        dtype: object = None,
        ndim: int | None = None,
        element_dim: int | None = None,
        element_shape: tuple[int, ...] | None = None,
        field_dim: int | None = None,
        needs_grad: bool | None = None,
        boundary: str = "unsafe",
    ) -> None:
        if boundary not in ("unsafe", "clamp"):
            raise InvalidArgument(f"boundary is {boundary!r} but must be 'unsafe' or 'clamp'")
        if element_shape and not isinstance(dtype, MatrixType):
            dtype = tensor_type(dtype, **{f"element_shape[{k}]": length for k, length in enumerate(element_shape)})
        if isinstance(dtype, MatrixPattern):
            element_dim, dtype = len(dtype.lengths), dtype.dtype
        if dtype is not None and not isinstance(dtype, CompoundType):
            _dtypes.require_dtype(dtype)
        if element_dim not in (None, 0, 1, 2):
            raise InvalidArgument(f"element_dim is {element_dim!r} but must be 0, 1 or 2")
        if isinstance(dtype, MatrixType):
            if element_dim not in (None, dtype.ndim):
                raise InvalidArgument(f"element_dim is {element_dim} but dtype has {dtype.ndim} axes")
            element_dim = dtype.ndim
        ndim = field_dim if ndim is None else ndim
        self.ndim = None if ndim is None else length_of("ndim", ndim, 0)
        self.dtype, self.element_dim, self.needs_grad, self.boundary = dtype, element_dim, needs_grad, boundary


def is_template(annotation: object) -> bool:
    return annotation is Template or isinstance(annotation, Template)


def is_value_type(annotation: object) -> bool:
    return _dtypes.is_dtype(annotation) or isinstance(annotation, CompoundType)


def scalar_types(annotation: Any) -> list[_dtypes.DataType]:
    """The types of the scalars that make up a value of this type."""
    if isinstance(annotation, StructType):
        return [dtype for member in annotation._members.values() for dtype in scalar_types(member)]
    shape, dtype = split_element_type(annotation)
    return [dtype] * math.prod(shape)


def scalars_of(annotation: Any, value: Any) -> list[Any]:
    """The scalars of `value`, which must have the type's structure. They are not converted."""
    if isinstance(annotation, StructType):
        pairs = zip(annotation._members.values(), _structs.members_of(value, annotation._members), strict=True)
        return [scalar for member, part in pairs for scalar in scalars_of(member, part)]
    return list(_matrix.entries_for(annotation._shape if isinstance(annotation, MatrixType) else (), value))


def assemble(annotation: Any, scalars: Iterator[Any]) -> Any:
    """Undoes `scalars_of`."""
    if isinstance(annotation, StructType):
        members = {name: assemble(member, scalars) for name, member in annotation._members.items()}
        return Struct._of(members, annotation.methods)
    if isinstance(annotation, MatrixType):
        entries = [next(scalars) for _ in range(math.prod(annotation._shape))]
        return Matrix._of(annotation._shape, entries, annotation.dtype._numpy)
    return next(scalars)
