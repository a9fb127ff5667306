"""Solves with a sparse matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._fields._ndarray import Ndarray
from pullback.taichi._values._dtypes import f32
from pullback.taichi.linalg import _calls, _vectors
from pullback.taichi.linalg._sparse_matrix import SparseMatrix, is_varied

_ORDERINGS = ("AMD", "COLAMD")


def _require_matrix(caller: str, matrix: object) -> None:
    if not isinstance(matrix, SparseMatrix):
        raise _core.InvalidArgument(
            f"{caller}: the matrix is of type {type(matrix).__name__} but must be a SparseMatrix"
        )


class SparseSolver:
    """Solves A x = b by factorizing A.

    solver_type: "LLT" for a symmetric and positive definite matrix, "LDLT" for other symmetric ones that need no
        pivots, and "LU" for any. The first two read only the lower triangle.
    ordering: "AMD" or "COLAMD". It is ignored, since each type has one that suits it.
    """

    def __init__(self, dtype: object = f32, solver_type: str = "LLT", ordering: str = "AMD") -> None:
        kinds = _core.Factoring.__members__
        for name, value, choices in ("solver_type", solver_type, tuple(kinds)), ("ordering", ordering, _ORDERINGS):
            if value not in choices:
                raise _core.InvalidArgument(f"{name} is {value!r} but must be one of {', '.join(choices)}")
        self.dtype = _calls.float_type("dtype", dtype)
        self._context, self._span = _state.context(), _state.Span()
        with _calls.turn() as solvers:
            self._core = solvers.make_solver(kinds[solver_type])

    def _require_own(self, matrix: SparseMatrix) -> None:
        _require_matrix("SparseSolver", matrix)
        if matrix.dtype is not self.dtype:
            raise _core.InvalidArgument(f"SparseSolver: its dtype is {self.dtype} but the matrix's is {matrix.dtype}")

    def analyze_pattern(self, sparse_matrix: SparseMatrix) -> None:
        """Orders the unknowns. That serves all later matrices whose entries are in the same places."""
        self._require_own(sparse_matrix)
        with _calls.turn(self._context, sparse_matrix._context) as solvers:
            solvers.analyse(self._core, sparse_matrix._core)

    def factorize(self, sparse_matrix: SparseMatrix) -> None:
        """Factorizes the matrix as it is now. It analyses the pattern first, if that is new."""
        self._require_own(sparse_matrix)
        with _calls.turn(self._context, sparse_matrix._context) as solvers:
            solvers.factorize(self._core, sparse_matrix._core)
            self._span = self._context.span

    def compute(self, sparse_matrix: SparseMatrix) -> None:
        """The same as `factorize`."""
        self.factorize(sparse_matrix)

    def solve(self, b: Any) -> Any:
        """The solution: a `ti.ndarray` or a tensor if `b` is one, and otherwise a NumPy array.

        Unless `info()` is true it warns, and inside a tape or forward mode it raises `pullback.GradientError`.
        """
        b = _vectors.ravelled(b)
        with _calls.turn(self._context) as solvers:
            _calls.require_kept(self._span, "this SparseSolver got its factors")
            if (matrix := self._core.matrix) is None:
                raise _core.Error("SparseSolver: there are no factors yet; call compute() or factorize() first")
            length = matrix.shape[0]
            load = _calls.view_of(_vectors.vector_of(solvers, "SparseSolver: b", b, self.dtype, length))
            x = _vectors.new_vector(self.dtype, length, solvers.is_varied(load) or is_varied(solvers, matrix))
            solvers.solve_directly(self._core, load, _calls.view_of(x))
        return _vectors.like(x, b)

    def info(self) -> bool:
        """False if the last matrix was singular, or did not suit the `solver_type`."""
        return self._core.is_sound


class SparseCG:
    """Solves A x = b by conjugate gradients, with A's diagonal as the preconditioner.

    x0: the first guess. The default is zero.
    atol: the norm of the residual at which to stop, relative to that of `b`.
    """

    def __init__(self, A: SparseMatrix, b: Any, x0: Any = None, max_iter: int = 50, atol: float = 1e-6) -> None:
        _require_matrix("SparseCG", A)
        self.dtype, self.matrix, self.b = A.dtype, A, b.copy() if isinstance(b, np.ndarray) else b
        self._guess = x0.copy() if isinstance(x0, np.ndarray) else x0
        self._limits = _calls.tolerance("SparseCG: atol", atol), _calls.iteration_limit("SparseCG: max_iter", max_iter)

    def solve(self) -> tuple[Any, bool]:
        """The solution and whether it converged. A second call goes on from there.

        The solution is a tensor if `b` is one, a `ti.ndarray` if `b` is one and kernels run on a GPU, and otherwise a
        NumPy array. A failure warns or raises as for `MatrixFreeCG`.
        """
        matrix, b, start = self.matrix, _vectors.ravelled(self.b), _vectors.ravelled(self._guess)
        with _calls.turn(matrix._context) as solvers:
            load = _calls.view_of(_vectors.vector_of(solvers, "SparseCG: b", b, self.dtype, matrix.n))
            x = _vectors.new_vector(self.dtype, matrix.m, solvers.is_varied(load) or is_varied(solvers, matrix._core))
            guess = x if start is None else _vectors.vector_of(solvers, "SparseCG: x0", start, self.dtype, matrix.m)
            views = load, _calls.view_of(guess), _calls.view_of(x)
            converged = solvers.solve_by_cg(matrix._core, *views, *self._limits).converged
        self._guess = x
        stays = isinstance(self.b, Ndarray) and matrix._context.runtime.uses_cuda
        return (_vectors.like if stays else _vectors.as_array)(x, self.b), converged
