"""Linear solvers and sparse matrices. A solve is differentiated at its solution, never through its iterations."""

import typing as _typing

from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors
from pullback.taichi.linalg._builder import SparseMatrixBuilder
from pullback.taichi.linalg._matrix_free import LinearOperator, MatrixFreeBICGSTAB, MatrixFreeCG, custom_root
from pullback.taichi.linalg._sparse_matrix import SparseMatrix
from pullback.taichi.linalg._sparse_solvers import SparseCG, SparseSolver

__all__ = [
    "LinearOperator",
    "MatrixFreeBICGSTAB",
    "MatrixFreeCG",
    "SparseCG",
    "SparseMatrix",
    "SparseMatrixBuilder",
    "SparseSolver",
    "custom_root",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.linalg", name, __all__)


_inner_modules.attach(__name__)
