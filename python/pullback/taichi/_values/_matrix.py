"""Small vectors and matrices. They are lists of scalars, in a kernel as in Python."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from pullback.taichi._base import _lengths, _state
from pullback.taichi._base._errors import missing_attribute
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._base._limits import MAX_ENTRIES
from pullback.taichi._tracking._tracked import is_live
from pullback.taichi._tracking._ufuncs import array_of
from pullback.taichi._values import _dtypes, _scalars, _scaling
from pullback.taichi._values._shapes import describe_shape, flat_index, require_small, slice_keys, swizzle

if TYPE_CHECKING:
    from pullback.taichi._fields._field import Field
    from pullback.taichi._values._annotations import MatrixType

SEQUENCES = (list, tuple, np.ndarray)
# What NumPy turns `array + matrix` and the like into, and the matrix's own method for each.
_REFLECTED = {
    getattr(np, pair.partition(":")[0]): f"__{pair.partition(':')[2]}__"
    for pair in """
    add:radd subtract:rsub multiply:rmul divide:rtruediv floor_divide:rfloordiv remainder:rmod power:rpow
    matmul:rmatmul bitwise_and:rand bitwise_or:ror bitwise_xor:rxor left_shift:rlshift right_shift:rrshift
    equal:eq not_equal:ne less:gt less_equal:ge greater:lt greater_equal:le
    """.split()
}


def _type_of(dtype: object, *shape: int) -> MatrixType:
    # Imported late, since types and fields are built on matrices.
    from pullback.taichi._values._annotations import MatrixType

    return MatrixType._of(shape, dtype)


def _numpy_type_of(array: Any) -> type[np.generic] | None:
    """Only where its entries would not give that type anyway."""
    dtype = _dtypes.BY_NUMPY.get(array.dtype) if isinstance(array, np.ndarray) else None
    return None if dtype is None or dtype in (_dtypes.f64, _dtypes.i64, _dtypes.u1) else dtype._numpy


def _result(shape: tuple[int, ...], entries: list[Any], *operands: Any) -> Matrix:
    """In Python it has the type of the vectors among `operands`, if they agree and its entries are of that kind."""
    numpy = None
    for operand in operands:
        if isinstance(operand, Matrix):
            if operand._numpy is None or numpy not in (None, operand._numpy):
                return Matrix._of(shape, entries)
            numpy = operand._numpy
    is_kept = numpy is not None and _state.current.build is None and type(entries[0]) is _dtypes.python_kind(numpy)
    return Matrix._of(shape, entries, numpy if is_kept else None)


_add = functools.partial(_scalars.binary, "add")
_multiply = functools.partial(_scalars.binary, "mul")


def _total(terms: Iterable[Any]) -> Any:
    return functools.reduce(_add, terms)


class Matrix(_scalars.Operators):
    """A matrix, from a list of rows. `*` is elementwise and `@` is the matrix product."""

    __slots__ = ("_entries", "_numpy", "_shape")
    _entries: MutableSequence[Any]
    # In Python, the type of its arrays, if it was made with one.
    _numpy: type[np.generic] | None
    _shape: tuple[int, ...]

    def __init__(self, arr: Any, dt: object = None) -> None:
        if not isinstance(arr, (*SEQUENCES, Matrix)) or len(arr) == 0:
            raise TypeError(f"a vector or matrix is made from a list of entries or rows, not {_scalars.describe(arr)}")
        if isinstance(arr[0] if not isinstance(arr, Matrix) else next(iter(arr)), (*SEQUENCES, Matrix)):
            require_small((len(arr), max(map(operator.length_hint, arr))))
            rows = [list(row) for row in arr]
            if len({len(row) for row in rows}) != 1:
                raise ValueError(f"the rows of a matrix have lengths {[len(row) for row in rows]} but must be alike")
            entries, self._shape = [entry for row in rows for entry in row], (len(rows), len(rows[0]))
        else:
            self._shape, entries = require_small((len(arr),)), list(arr)
        if dt is not None:
            entries = [_scalars.convert(entry, _dtypes.resolve(dt)) for entry in entries]
        self._entries = _scalars.unify(entries)
        self._numpy = _numpy_type_of(arr) if dt is None else _dtypes.resolve(dt)._numpy

    @staticmethod
    def _of(shape: tuple[int, ...], entries: MutableSequence[Any], numpy: type[np.generic] | None = None) -> Matrix:
        matrix = object.__new__(Vector if len(shape) == 1 else Matrix)
        _set_shape(matrix, shape)
        _set_entries(matrix, entries)
        _set_numpy(matrix, numpy)
        return matrix

    @staticmethod
    def _build(shape: tuple[int, ...], entry: Callable[..., Any]) -> Matrix:
        shape = require_small(tuple(map(operator.index, shape)))
        indices = itertools.product(*map(range, shape))
        return Matrix._of(shape, _scalars.unify([entry(*index) for index in indices]))

    @classmethod
    def field(
        cls,
        n: int,
        m: int,
        dtype: object,
        shape: Any = None,
        order: str | None = None,
        name: str = "",
        *others: Any,
        ndim: int | None = None,
        **options: Any,
    ) -> Field:
        """A field of n x m matrices, or with `ndim=1` of vectors. The other arguments are those of `ti.field`."""
        element = _type_of(dtype, n) if ndim == 1 and m == 1 else _type_of(dtype, n, m)
        made: Field = element.field(shape, order, name, *others, **options)
        return made

    @classmethod
    def ndarray(cls, n: int, m: int, dtype: object, shape: Any, needs_grad: bool | None = None) -> Field:
        """An ndarray of n x m matrices."""
        return _type_of(dtype, n, m).ndarray(shape, needs_grad)

    @staticmethod
    def rows(rows: Sequence[Any]) -> Matrix:
        return Matrix([list(row) for row in rows])

    @staticmethod
    def cols(cols: Sequence[Any]) -> Matrix:
        return Matrix.rows(cols).transpose()

    @staticmethod
    def zero(dt: object, n: int, m: int | None = None) -> Matrix:
        return Matrix._build((n,) if m is None else (n, m), lambda *_: 0).cast(dt)

    @staticmethod
    def one(dt: object, n: int, m: int | None = None) -> Matrix:
        return Matrix._build((n,) if m is None else (n, m), lambda *_: 1).cast(dt)

    @staticmethod
    def unit(n: int, i: Any, dt: object = None) -> Matrix:
        return Matrix._build((n,), lambda k: k == i).cast(int if dt is None else dt)

    @staticmethod
    def diag(dim: int, val: Any) -> Matrix:
        return Matrix._build((dim, dim), lambda i, j: val if i == j else 0)

    @staticmethod
    def identity(dt: object, n: int) -> Matrix:
        return Matrix.diag(n, 1).cast(dt)

    @property
    def n(self) -> int:
        return self._shape[0]

    @property
    def m(self) -> int:
        return self._shape[1] if len(self._shape) == 2 else 1

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def entries(self) -> npt.NDArray[Any]:
        return self.to_numpy()

    def get_shape(self) -> tuple[int, ...]:
        return self._shape

    def element_type(self) -> _dtypes.DataType:
        """The type of its entries."""
        if _state.current.build is None and self._numpy is not None:
            return _dtypes.BY_NUMPY[np.dtype(self._numpy)]
        return _dtypes.of(_scalars.type_of(_scalars.unify(self._entries)[0]))

    def fill(self, val: Any) -> None:
        """Sets every entry."""
        if _state.current.build is not None:
            raise TypeError("fill needs a local or a field element; for a new value write `ti.one(v) * value`")
        for position, entry in enumerate(entries_for(self._shape, val)):
            self._entries[position] = self._as_entry(entry)

    def _as_entry(self, value: Any) -> Any:
        if self._numpy is None or _state.current.build is not None:
            return value
        return _scalars.convert(value, _dtypes.BY_NUMPY[np.dtype(self._numpy)])

    def __len__(self) -> int:
        return self.n

    def __iter__(self) -> Iterator[Any]:
        if len(self._shape) == 1:
            return iter(list(self._entries))
        return iter([[self[i, j] for j in range(self.m)] for i in range(self.n)])

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not int and (sliced := slice_keys(self._shape, key)):
            return Matrix._of(sliced[0], [self[part] for part in sliced[1]], self._numpy)
        return self._entries[flat_index(self._shape, key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int and type(value) is float and self._numpy is None:
            self._entries[flat_index(self._shape, key)] = value
            return
        shape, keys = slice_keys(self._shape, key) or ((), [key])
        for part, entry in zip(keys, entries_for(shape, value), strict=True):
            self._entries[flat_index(self._shape, part)] = self._as_entry(entry)

    def __getattr__(self, name: str) -> Any:
        components = swizzle(name)
        if components is None:
            raise missing_attribute(type(self).__name__, name, dir(Matrix))
        if len(components) == 1:
            return self[components[0]]
        return _result((len(components),), _scalars.unify([self[k] for k in components]), self)

    def __setattr__(self, name: str, value: Any) -> None:
        components = swizzle(name)
        if components is None:
            return object.__setattr__(self, name, value)
        for k, entry in zip(components, [value] if len(components) == 1 else list(value), strict=True):
            self[k] = entry
        return None

    def __bool__(self) -> bool:
        # Taichi's are always true in Python. Where a comparison does not bear that out, it is refused instead.
        if _state.current.build is None and all(entry is not False for entry in self._entries):
            return True
        raise TypeError(f"{describe_shape(self._shape)} is not a condition; use .any() or .all()")

    def __repr__(self) -> str:
        if any(isinstance(entry, _scalars.Expr) for entry in self._entries):
            return describe_shape(self._shape)
        return str(self.to_numpy())

    def to_numpy(self) -> npt.NDArray[Any]:
        entries = list(self._entries if _state.current.build is None else map(_lengths.fix, self._entries))
        try:
            return np.array(entries, getattr(self._entries, "dtype", self._numpy)).reshape(self._shape)
        except OverflowError:
            # Python's arithmetic does not wrap.
            return np.array(entries).reshape(self._shape)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self.to_numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        """In Python, NumPy sees an array. In a kernel, and where the shape stays, operators keep their meaning here."""
        in_kernel = _state.current.build is not None
        is_operator = ufunc in _REFLECTED and method == "__call__" and not options and inputs[1] is self
        if is_operator and (in_kernel or np.shape(inputs[0]) in ((), self._shape)):
            return getattr(self, _REFLECTED[ufunc])(inputs[0])
        if in_kernel or any(isinstance(target, Matrix) for target in options.get("out", ())):
            return NotImplemented
        arrays = [operand._as_operand() if isinstance(operand, Matrix) else operand for operand in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def _as_operand(self) -> npt.NDArray[Any]:
        entries = list(self._entries)
        return array_of(entries, self._shape) if any(map(is_live, entries)) else self.to_numpy()

    def to_list(self) -> list[Any]:
        return list(self)

    def _unary(self, op: str) -> Any:
        return elementwise(functools.partial(_scalars.unary, op), self)

    def _binary(self, op: str, other: Any, reflected: bool) -> Any:
        if not (_scalars.is_scalar(other) or isinstance(other, (*SEQUENCES, Matrix))):
            return NotImplemented
        return elementwise(functools.partial(_scalars.binary, op), *((other, self) if reflected else (self, other)))

    def __matmul__(self, other: Any) -> Any:
        other = as_tensor(other)
        if not isinstance(other, Matrix) or self._shape[-1] != other.n:
            raise ValueError(f"cannot multiply {describe_shape(self._shape)} by {describe_shape(shape_of(other))}")
        require_small((self.n if self.ndim == 2 else 1, other.m))
        inner, left, right = other.n, list(self._entries), list(other._entries)
        rows = [left[k : k + inner] for k in range(0, len(left), inner)]
        columns = [right[k :: other.m] for k in range(other.m)]
        entries = [_total(map(_multiply, row, column)) for row in rows for column in columns]
        shape = self._shape[:-1] + other._shape[1:]
        return _result(shape, _scalars.unify(entries), self, other) if shape else entries[0]

    def __rmatmul__(self, other: Any) -> Any:
        return Matrix(other) @ self

    def cast(self, dtype: object) -> Matrix:
        target = _dtypes.resolve(dtype)
        return Matrix._of(self._shape, [_scalars.convert(entry, target) for entry in self._entries], target._numpy)

    # `np.sum` and the like call these with keywords of their own.

    def sum(self, **options: Any) -> Any:
        return np.sum(self._as_operand(), **options) if options else _total(self._entries)

    def min(self, **options: Any) -> Any:
        if options:
            return np.min(self._as_operand(), **options)
        return functools.reduce(functools.partial(_scalars.binary, "min"), self._entries)

    def max(self, **options: Any) -> Any:
        if options:
            return np.max(self._as_operand(), **options)
        return functools.reduce(functools.partial(_scalars.binary, "max"), self._entries)

    def any(self, **options: Any) -> Any:
        if options:
            return np.any(self._as_operand() != 0, **options)
        return functools.reduce(operator.or_, (entry != 0 for entry in self._entries))

    def all(self, **options: Any) -> Any:
        if options:
            return np.all(self._as_operand() != 0, **options)
        return functools.reduce(operator.and_, (entry != 0 for entry in self._entries))

    def dot(self, other: Any) -> Any:
        other = as_tensor(other)
        if shape_of(other) != self._shape:
            raise ValueError(f"dot of {describe_shape(self._shape)} and {describe_shape(shape_of(other))}")
        return (other * self).sum()

    def norm_sqr(self) -> Any:
        return self.dot(self)

    def norm(self, eps: Any = 0) -> Any:
        """sqrt(norm_sqr + eps). Its gradient at the zero vector is zero."""
        if not (_scalars.is_scalar(eps) and any(isinstance(entry, _scalars.Expr) for entry in self._entries)):
            return _scalars.unary("norm_root", self.norm_sqr() + eps)
        return _scalars.Expr(_state.builder().norm(list(map(_scalars.lower, self._entries)), _scalars.lower(eps)))

    def norm_inv(self, eps: Any = 0) -> Any:
        """1 / sqrt(norm_sqr + eps)."""
        return _scalars.binary("div", 1, self.norm(eps))

    def normalized(self, eps: Any = 0) -> Any:
        """self / (norm + eps)."""
        reciprocal, correction = _scaling.split_reciprocal(self.norm() + eps)
        return reciprocal * self * correction

    def cross(self, other: Any) -> Any:
        """A scalar for vectors of 2, a vector for vectors of 3."""
        other = as_tensor(other)
        if shape_of(other) != self._shape or self._shape not in ((2,), (3,)):
            raise ValueError(
                f"cross needs two vectors of 2 or of 3 but got {describe_shape(self._shape)} and "
                f"{describe_shape(shape_of(other))}"
            )

        def wedge(i: int, j: int) -> Any:
            return self[i] * other[j] - self[j] * other[i]

        if self.n == 2:
            return wedge(0, 1)
        return _result((3,), _scalars.unify([wedge(1, 2), wedge(2, 0), wedge(0, 1)]), self, other)

    def outer_product(self, other: Any) -> Matrix:
        other = as_tensor(other)
        if self.m != 1 or not isinstance(other, Matrix) or other.m != 1:
            raise ValueError(
                f"outer_product needs two vectors but got {describe_shape(self._shape)} and "
                f"{describe_shape(shape_of(other))}"
            )
        shape = require_small((self.n, other.n))
        return _result(
            shape, _scalars.unify([_multiply(a, b) for a in self._entries for b in other._entries]), self, other
        )

    def transpose(self) -> Matrix:
        if len(self._shape) == 1:
            raise ValueError("a vector cannot be transposed; use outer_product or dot")
        entries, (n, m) = list(self._entries), self._shape
        return Matrix._of((m, n), [entry for column in range(m) for entry in entries[column::m]], self._numpy)

    def _require_square(self, what: str, largest: float = math.inf) -> None:
        if self._shape != (self.n, self.n) or self.n > largest:
            limit = f" of at most {largest} rows" if largest < math.inf else ""
            raise ValueError(f"{what} needs a square matrix{limit} but got {describe_shape(self._shape)}")

    def trace(self) -> Any:
        self._require_square("trace")
        return _total(self[i, i] for i in range(self.n))

    def _cofactor(self, row: int, column: int) -> Any:
        if self.n == 1:
            return 1
        minor = Matrix._build((self.n - 1,) * 2, lambda i, j: self[i + (i >= row), j + (j >= column)]).determinant()
        return -minor if (row + column) % 2 else minor

    def determinant(self) -> Any:
        self._require_square("determinant", 4)
        if self.n == 2:
            a, b, c, d = self._entries
            return a * d - b * c
        return _total(self[0, j] * self._cofactor(0, j) for j in range(self.n))

    def inverse(self) -> Any:
        self._require_square("inverse", 4)
        # The determinant is a high power of the entries, so each row is brought near 1 first.
        factors = [_scaling.unit_scale(row) for row in self]
        scaled = Matrix._build(self._shape, lambda i, j: self[i, j] * factors[i])
        reciprocal = _scalars.binary("div", 1, scaled.determinant())
        return Matrix._build(self._shape, lambda i, j: reciprocal * scaled._cofactor(j, i) * factors[j])


# The slots' own setters, which are quicker than a `__setattr__` that looks for swizzles.
_set_shape, _set_entries, _set_numpy = (vars(Matrix)[slot].__set__ for slot in ("_shape", "_entries", "_numpy"))


class Vector(Matrix):
    """A vector, from a list of entries."""

    __slots__ = ()

    @classmethod
    def field(  # type: ignore[override]
        cls,
        n: int,
        dtype: object,
        shape: Any = None,
        order: str | None = None,
        name: str = "",
        *others: Any,
        **options: Any,
    ) -> Field:
        """A field of vectors of n. The other arguments are those of `ti.field`."""
        return Matrix.field(n, 1, dtype, shape, order, name, *others, ndim=1, **options)

    @classmethod
    def ndarray(cls, n: int, dtype: object, shape: Any, needs_grad: bool | None = None) -> Field:  # type: ignore[override]
        """An ndarray of vectors of n."""
        return _type_of(dtype, n).ndarray(shape, needs_grad)


def unpack(value: Any) -> Any:
    """An array without axes gives its number. In Python, a tensor gives its numbers."""
    if is_tensor(value) and _state.current.build is None:
        context = _state.context_if_any()
        return value.tolist() if context is None else context.lender.numbers_of("a vector's or a struct's value", value)
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def as_tensor(value: Any) -> Any:
    """Lists, tuples, ranges and arrays count as vectors and matrices."""
    if not isinstance(value, SEQUENCES):
        return Matrix(list(value)) if type(value) is range and len(value) <= MAX_ENTRIES else value
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else Matrix(value)


def shape_of(value: Any) -> tuple[int, ...]:
    return value._shape if isinstance(value, Matrix) else ()


def entries_for(shape: tuple[int, ...], value: Any) -> Sequence[Any]:
    """The entries of `value` as one of `shape`. A scalar is repeated, and a vector fits a one-column matrix."""
    value = as_tensor(value)
    if not isinstance(value, Matrix):
        if not _scalars.is_scalar(value):
            raise TypeError(f"expected {describe_shape(shape)} but got {_scalars.describe(value)}")
        return [value] * math.prod(shape)
    if shape != value._shape and shape != (*value._shape, 1) and value._shape != (*shape, 1):
        raise ValueError(f"expected {describe_shape(shape)} but got {describe_shape(value._shape)}")
    return list(value._entries)


def elementwise(function: Callable[..., Any], *arguments: Any) -> Any:
    tensors = [as_tensor(argument) for argument in arguments]
    matrices = [tensor for tensor in tensors if isinstance(tensor, Matrix)]
    if not matrices:
        return function(*tensors)
    shape = matrices[0]._shape
    entries = _scalars.unify(list(map(function, *[entries_for(shape, tensor) for tensor in tensors])))
    return Matrix._of(shape, entries) if matrices[0]._numpy is None else _result(shape, entries, *matrices)
