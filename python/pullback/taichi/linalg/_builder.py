"""`ti.linalg.SparseMatrixBuilder`, to which kernels add entries."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError
from pullback.taichi._fields._field import Field, MatrixField, ScalarField, flatten_indices
from pullback.taichi._fields._storage import declare
from pullback.taichi._kernels import _printing
from pullback.taichi._values import _dtypes, _references, _scalars
from pullback.taichi._values._annotations import MatrixType
from pullback.taichi._values._dtypes import f32, i32
from pullback.taichi._values._scalars import binary, lower
from pullback.taichi.linalg import _calls
from pullback.taichi.linalg._sparse_matrix import SparseMatrix, checked_format, checked_shape


def _field(dtype: object, name: str, shape: tuple[int, ...], needs_grad: bool | None = None) -> Field:
    storage = declare(dtype, f"the {name} of a sparse matrix builder", needs_grad)
    storage.allocate(shape)
    return (MatrixField if storage.element_shape else ScalarField)(storage)


class SparseMatrixBuilder(_references.Table):
    """Collects the triplets of a sparse matrix.

    A kernel takes it as an argument annotated with `ti.types.sparse_matrix_builder()`, and each `A[i, j] += value` or
    `-= value` there adds one triplet. It is an error to add more than `max_num_triplets` before the next `build`.
    """

    def __init__(
        self,
        num_rows: int | None = None,
        num_cols: int | None = None,
        max_num_triplets: int = 0,
        dtype: object = f32,
        storage_format: str = "col_major",
    ) -> None:
        self.num_rows, self.num_cols = checked_shape(("num_rows", "num_cols"), num_rows, num_cols)
        self.dtype = _calls.float_type("dtype", dtype)
        self._format = checked_format(storage_format)
        self._capacity = _calls.count("max_num_triplets", max_num_triplets)
        room = (max(self._capacity, 1),)
        self._count = _field(i32, "count", ())
        self._indices = _field(MatrixType._of((2,), i32), "indices", room)
        self._values = _field(self.dtype, "values", room, needs_grad=True)

    def _reference(self, key: Any) -> _references.Reference:
        indices = flatten_indices(key)
        if len(indices) != 2 or any(_dtypes.is_float(_scalars.type_of(index)) for index in indices):
            raise TypeError("a sparse matrix builder takes two integers as its index")
        return _Entry(self, *indices)

    def build(self, dtype: object = f32, _format: str = "CSR") -> SparseMatrix:
        """The sum of the triplets, in the builder's own dtype. The builder is then empty. The arguments are ignored."""
        with _calls.turn(self._count._storage.context) as solvers:
            count, self._count[None] = self._count[None], 0
            if not 0 <= count <= self._capacity:
                raise _core.OutOfRange(f"{self._overflow()}; it has dropped them all")
            fields = self._indices._storage.core, self._values._storage.core
            core = solvers.assemble(self.num_rows, self.num_cols, *fields, count)
        return SparseMatrix(sm=core, dtype=self.dtype, storage_format=self._format)

    def _overflow(self) -> str:
        return f"a sparse matrix builder was given more triplets than its max_num_triplets, which is {self._capacity}"

    def print_triplets(self) -> None:
        count = self._count[None]
        print(f"n={self.num_rows}, m={self.num_cols}, num_triplets={count} (max={self._capacity})")
        for (row, column), value in zip(self._indices._copy_out()[:count], self._values._copy_out(), strict=False):
            print(f"[{row}, {column}] = {value:g}")


@dataclasses.dataclass
class _Entry(_references.Reference):
    owner: SparseMatrixBuilder
    row: Any
    column: Any

    def _refuse(self) -> NoReturn:
        raise TaichiSyntaxError("an entry of a sparse matrix builder can only be added to, with += or -=")

    def load(self) -> NoReturn:
        self._refuse()

    def store(self, value: Any) -> NoReturn:
        self._refuse()

    def update(self, op: str, value: Any) -> None:
        if op not in ("add", "sub"):
            self._refuse()
        owner, builder = self.owner, _state.builder()
        pairs = (self.row, owner.num_rows), (self.column, owner.num_cols)
        tests = [lower(test) for index, end in pairs for test in (binary("le", 0, index), binary("lt", index, end))]
        builder.begin_if(lower(functools.reduce(functools.partial(binary, "and"), map(_scalars.Expr, tests))))
        slot = owner._count._reference(None).update("add", 1)
        builder.begin_if(lower(binary("lt", slot, owner._capacity)))
        owner._indices._reference(slot).store([self.row, self.column])
        amount = _scalars.convert(value, owner.dtype) if _scalars.is_scalar(value) else value
        owner._values._reference(slot).store(amount if op == "add" else -amount)
        builder.begin_else()
        _printing.fail(f"{owner._overflow()}; raise that")
        builder.end_if([], [])
        builder.begin_else()
        shape = f"{owner.num_rows} x {owner.num_cols}"
        _printing.fail(
            _printing.join(["entry [", self.row, ", ", self.column, f"] is outside a sparse matrix of {shape}"], "")
        )
        builder.end_if([], [])
