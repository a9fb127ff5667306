"""Decompositions of small matrices, and `ti.solve`. The compiler's library does the work."""

from __future__ import annotations

from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError
from pullback.taichi._values import _dtypes
from pullback.taichi._values._matrix import Matrix, Vector, as_tensor, shape_of
from pullback.taichi._values._scalars import Expr, lower
from pullback.taichi._values._shapes import describe_shape


def _square(function: str, matrix: Any, sizes: tuple[int, ...] | None) -> Any:
    if _state.current.build is None:
        raise TaichiSyntaxError(f"ti.{function} can only be called in a kernel or a ti.func; use NumPy's in Python")
    matrix = as_tensor(matrix)
    shape = shape_of(matrix)
    if len(shape) != 2 or shape[0] != shape[1] or (sizes and shape[0] not in sizes):
        expected = " or ".join(f"{n} x {n}" for n in sizes) if sizes else "square"
        raise TypeError(f"{function}: A is {describe_shape(shape)} but must be a {expected} matrix")
    return matrix


def _float_type(function: str, dt: object) -> _core.Type | None:
    if dt is None:
        return None
    dtype = _dtypes.resolve(dt)
    if dtype not in (_dtypes.f32, _dtypes.f64):
        raise TypeError(f"{function}: dt is {dtype} but must be f32 or f64")
    return dtype._core


def _entries(tensor: Any, dt: object) -> list[_core.Value]:
    """A literal goes straight to `dt`, since the default type may round it."""
    return [lower(entry) for entry in (tensor if dt is None else tensor.cast(dt))._entries]


def _decompose(how: _core.Decompose, matrix: Any, dt: object, sizes: tuple[int, ...] = (2, 3)) -> tuple[Matrix, ...]:
    matrix, dtype = _square(how.name, matrix, sizes), _float_type(how.name, dt)
    n, results = matrix.n, []
    for values in _core.decompose(_state.builder(), how, _entries(matrix, dt), dtype):
        rows = [[Expr(value) for value in values[start : start + n]] for start in range(0, len(values), n)]
        results.append(Matrix(rows) if len(rows) > 1 else Vector(rows[0]))
    return tuple(results)


def svd(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """U, S and V with A = U @ S @ V.transpose(), for 2 x 2 and 3 x 3. S is diagonal, with its largest entry first.

    V is a rotation. If A's determinant is negative, U is a reflection for 2 x 2, and S[2, 2] is negative for 3 x 3.
    """
    return _decompose(_core.Decompose.svd, A, dt)


def polar_decompose(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """R and S with A = R @ S, for 2 x 2 and 3 x 3. R is orthogonal and S symmetric, with the signs of `svd`."""
    return _decompose(_core.Decompose.polar_decompose, A, dt)


def sym_eig(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """The eigenvalues of a symmetric matrix, and a matrix whose columns are the eigenvectors.

    As in Taichi, the largest comes first for 2 x 2 and last for 3 x 3. Only the symmetric part of A is used.
    """
    return _decompose(_core.Decompose.sym_eig, A, dt)


def eig(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """The eigenvalues and eigenvectors of a 2 x 2 matrix, which may be complex.

    Row k of the first result is the real and imaginary part of an eigenvalue; the larger comes first. Column k of the
    second, which is 4 x 2, is the same parts of each component of its unit eigenvector.
    """
    return _decompose(_core.Decompose.eig, A, dt, (2,))


def solve(A: Any, b: Any, dt: object = None) -> Matrix:
    """The x with A @ x = b, by elimination with partial pivoting. A singular A gives infinities or NaN."""
    matrix, dtype, b = _square("solve", A, None), _float_type("solve", dt), as_tensor(b)
    if shape_of(b) not in ((matrix.n,), (matrix.n, 1)):
        raise TypeError(f"solve: b is {describe_shape(shape_of(b))} but must be a vector of {matrix.n}")
    x = _core.solve_small(_state.builder(), _entries(matrix, dt), _entries(b, dt), dtype)
    return Vector([Expr(value) for value in x])
