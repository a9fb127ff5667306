"""`ti.linalg.SparseMatrix`."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._fields._field import Field, ScalarField
from pullback.taichi._fields._ndarray import Ndarray, ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._values._annotations import MatrixType, NdarrayType
from pullback.taichi._values._dtypes import DataType, f32, i32
from pullback.taichi._values._intrinsics import cast
from pullback.taichi.linalg import _calls, _vectors

_Matrix = _core.SparseMatrix
_STORAGE_FORMATS = ("col_major", "row_major")


@Kernel
def _split_triplets(indices: NdarrayType(), values: NdarrayType(), triplets: NdarrayType()) -> None:  # type: ignore[valid-type]
    for k in values:
        indices[k] = [cast(triplets[3 * k], i32), cast(triplets[3 * k + 1], i32)]
        values[k] = cast(triplets[3 * k + 2], values.dtype)


def checked_shape(names: tuple[str, str], height: Any, width: Any) -> tuple[int, int]:
    """Without a width it is square."""
    return _calls.count(names[0], height, 1), _calls.count(names[1], width or height, 1)


def checked_format(storage_format: str) -> str:
    if storage_format not in _STORAGE_FORMATS:
        raise _core.InvalidArgument(f"storage_format is {storage_format!r} but must be 'col_major' or 'row_major'")
    return storage_format


def _position(indices: Any) -> tuple[int, int]:
    try:
        row, column = map(operator.index, indices)
    except (TypeError, ValueError):
        raise TypeError(f"the index of a sparse matrix is {indices!r} but must be two integers") from None
    if max(abs(row), abs(column)) >= 2**63:
        raise _core.OutOfRange(f"entry [{row}, {column}] is outside the sparse matrix")
    return row, column


class SparseMatrix:
    """An n x m matrix of zeros; `SparseMatrixBuilder.build` gives one with entries.

    One that is made inside a tape or forward mode has the derivatives of what it was made from. `storage_format` only
    sets the order in which `mmwrite` lists the entries.
    """

    # NumPy's scalars then leave a product to `__rmul__`.
    __array_ufunc__ = None

    def __init__(
        self,
        n: int | None = None,
        m: int | None = None,
        sm: _core.SparseMatrix | None = None,
        dtype: object = f32,
        storage_format: str = "col_major",
    ) -> None:
        self.dtype: DataType = _calls.float_type("dtype", dtype)
        self._format = checked_format(storage_format)
        self._context = _state.context()
        if sm is None:
            with _calls.turn() as solvers:
                sm = solvers.zeros(self.dtype._core, *checked_shape(("n", "m"), n, m))
        self._core = sm
        self.n, self.m = sm.shape

    @property
    def _core(self) -> _Matrix:
        _calls.require_kept(self._span, "this sparse matrix was built or changed")
        return self._matrix

    @_core.setter
    def _core(self, matrix: _Matrix) -> None:
        self._matrix, self._span = matrix, self._context.span

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.m

    def _derive(self, make: Callable[..., _Matrix], *arguments: Any) -> SparseMatrix:
        """`make` is a method of the core's solvers."""
        matrices = [self, *(each for each in arguments if isinstance(each, SparseMatrix))]
        with _calls.turn(*(matrix._context for matrix in matrices)) as solvers:
            core = make(solvers, self._core, *(a._core if isinstance(a, SparseMatrix) else a for a in arguments))
        return SparseMatrix(sm=core, dtype=self.dtype, storage_format=self._format)

    def __add__(self, other: SparseMatrix) -> SparseMatrix:
        return self._derive(_core.Solvers.add, other, 1) if isinstance(other, SparseMatrix) else NotImplemented

    def __sub__(self, other: SparseMatrix) -> SparseMatrix:
        return self._derive(_core.Solvers.add, other, -1) if isinstance(other, SparseMatrix) else NotImplemented

    def __iadd__(self, other: SparseMatrix) -> SparseMatrix:
        self._core = (self + other)._core
        return self

    def __isub__(self, other: SparseMatrix) -> SparseMatrix:
        self._core = (self - other)._core
        return self

    def __mul__(self, other: SparseMatrix | float) -> SparseMatrix:
        """By a number, or entry by entry."""
        if isinstance(other, SparseMatrix):
            return self._derive(_core.Solvers.multiply_entries, other)
        if not isinstance(other, numbers.Real):
            return NotImplemented
        return self._derive(_core.Solvers.scale, other)

    __rmul__ = __mul__

    def __neg__(self) -> SparseMatrix:
        return self * -1

    def transpose(self) -> SparseMatrix:
        return self._derive(_core.Solvers.transpose)

    def __matmul__(self, other: Any) -> Any:
        """With a sparse matrix or a vector. A `ti.ndarray` or a tensor gives its like, and the rest a NumPy array."""
        if isinstance(other, SparseMatrix):
            return self._derive(_core.Solvers.multiply, other)
        other = _vectors.ravelled(other)
        with _calls.turn(self._context) as solvers:
            x = _calls.view_of(_vectors.vector_of(solvers, "A @ x: x", other, self.dtype, self.m))
            y = _vectors.new_vector(self.dtype, self.n, solvers.is_varied(x) or is_varied(solvers, self._core))
            solvers.apply(self._core, x, _calls.view_of(y))
        return _vectors.like(y, other)

    def _values(self) -> Field:
        storage = Storage(self.dtype, (), self._core.values.name)
        storage.adopt(self._core.values, (max(self._core.entries, 1),))
        return ScalarField(storage)

    def __getitem__(self, indices: tuple[int, int]) -> Any:
        with _calls.turn(self._context):
            entry = self._core.find(*_position(indices))
            return 0.0 if entry is None else self._values()[entry]

    def __setitem__(self, indices: tuple[int, int], value: float) -> None:
        with _calls.turn(self._context) as solvers:
            solvers.set(self._core, *_position(indices), value)
            self._span = self._context.span

    def build_from_ndarray(self, ndarray: Ndarray) -> None:
        """Replaces the entries. The numbers of `ndarray` are triplets: a row, a column and a value to add there."""
        if not isinstance(ndarray, Ndarray):
            raise TypeError(
                f"build_from_ndarray: the argument is of type {type(ndarray).__name__} but must be a ti.ndarray"
            )
        with _calls.turn(self._context) as solvers:
            self._core = _from_triplets(solvers, self.shape, self.dtype, ndarray)

    def _entries(self) -> tuple[list[int], list[int], npt.NDArray[Any]]:
        """For showing, which strips no derivative."""
        with _calls.turn(self._context):
            return self._core.rows, self._core.columns, self._values()._copy_out()[: self._core.entries]

    def mmwrite(self, filename: str | os.PathLike[str]) -> None:
        """Writes a file in the Matrix Market format."""
        entries = list(zip(*self._entries(), strict=True))
        if self._format == "col_major":
            entries.sort(key=operator.itemgetter(1))
        lines = ["%%MatrixMarket matrix coordinate real general", "%", f"{self.n} {self.m} {len(entries)}"]
        lines += [f"{row + 1} {column + 1} {value!s}" for row, column, value in entries]
        with open(filename, "w", encoding="ascii") as file:
            file.write("\n".join(lines) + "\n")

    def __repr__(self) -> str:
        if self._context is not _state.context_if_any() or self._span.is_undone or _state.current.build is not None:
            return f"a sparse matrix of {self.n} x {self.m}"
        rows, columns, values = self._entries()
        dense = np.zeros(self.shape)
        dense[rows, columns] = values
        width = max((len(f"{value:.4g}") for value in values), default=1)
        return "\n".join("[" + ", ".join(f"{value:{width}.4g}" for value in row) + "]" for row in dense)


def is_varied(solvers: _core.Solvers, matrix: _core.SparseMatrix) -> bool:
    return solvers.is_varied(_core.View(matrix.values, _core.Plane.primal, -1))


def _from_triplets(
    solvers: _core.Solvers, shape: tuple[int, int], dtype: DataType, array: Ndarray
) -> _core.SparseMatrix:
    count, rest = divmod(_vectors.size_of(array), 3)
    if rest:
        raise _core.InvalidArgument(
            f"build_from_ndarray: the array has {3 * count + rest} numbers, which are no triplets"
        )
    triplets = _vectors.flat(solvers, array, array.dtype)
    indices = ndarray(MatrixType._of((2,), i32), count)
    values = _vectors.new_vector(dtype, count, solvers.is_varied(_calls.view_of(triplets)))
    _split_triplets(indices, values, triplets)
    return solvers.assemble(*shape, indices._storage.core, values._storage.core, count)
