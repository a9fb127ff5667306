"""Decompositions of small matrices, and `ti.solve`.

Jacobi's rotations find the values, on a copy of the matrix that has no derivative. The derivatives are grafted on from
perturbation theory. They divide by the gaps between singular values; where a gap is too small for that, the compiler
takes the limit instead (autodiff/ties.h).
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._intrinsics import bit_cast, cast, max, min, select, sqrt
from pullback.taichi._values._matrix import Matrix, Vector, as_tensor, elementwise, shape_of
from pullback.taichi._values._scalars import Expr, lower
from pullback.taichi._values._shapes import describe_shape

# Convergence is quadratic, and takes a few sweeps. The limit is for matrices that hold a NaN.
_MOST_SWEEPS = 12
# How fast each value moves when a tie is spread. No two have a sum or a difference of zero.
_SPREAD = (4, 2, 1)

Columns = list[Any]


def _mark(op: str, value: Any, other: Any) -> Any:
    return elementwise(functools.partial(_scalars.binary, op), value, other)


@dataclasses.dataclass
class _Operand:
    """A square matrix of run-time floats."""

    matrix: Any
    dtype: _dtypes.DataType

    def __post_init__(self) -> None:
        self.n: int = self.matrix.n
        self.limits: Any = np.finfo(np.float32 if self.dtype is _dtypes.f32 else np.float64)
        self.word = _dtypes.i32 if self.dtype is _dtypes.f32 else _dtypes.i64

    def number(self, value: float) -> Any:
        """A literal would have the default type."""
        return Expr(_state.builder().constant(self.dtype._core, float(value)))

    def identity(self) -> Any:
        return Matrix.diag(self.n, self.number(1))

    def size(self) -> Any:
        """A power of two near the largest entry. Dividing by it is exact, and keeps squares in range."""
        one = cast(1, self.word) << self.limits.nmant
        exponent = bit_cast(abs(self.matrix).max(), self.word) & -one
        return bit_cast(min(max(exponent, one), (2 * self.limits.maxexp - 3) * one), self.dtype)

    def normalised(self) -> Any:
        return self.matrix * self.dtype(1 / self.size())

    def detached(self) -> Any:
        return elementwise(lambda entry: Expr(_state.builder().detach(entry.value)), self.normalised())

    def finish(self, *results: Any) -> tuple[Matrix, ...]:
        return tuple(result.cast(self.dtype) for result in results)


def _operand(function: str, matrix: Any, dt: object, sizes: tuple[int, ...] | None = (2, 3)) -> _Operand:
    if _state.current.build is None:
        raise TaichiSyntaxError(f"ti.{function} can only be called in a kernel or a ti.func; use NumPy's in Python")
    matrix = as_tensor(matrix)
    shape = shape_of(matrix)
    if len(shape) != 2 or shape[0] != shape[1] or (sizes and shape[0] not in sizes):
        expected = " or ".join(f"{n} x {n}" for n in sizes) if sizes else "square"
        raise TypeError(f"{function}: A is {describe_shape(shape)} but must be a {expected} matrix")
    natural = _core.promote(_scalars.type_of(matrix[0, 0]), _state.context().default_float)
    dtype = _dtypes.of(natural) if dt is None else _dtypes.resolve(dt)
    if not _dtypes.is_float(dtype._core):
        raise TypeError(f"{function}: dt is {dtype} but must be f32 or f64")
    return _Operand(elementwise(lambda entry: Expr(lower(entry)), matrix.cast(dtype)), dtype)


def _columns(matrix: Any) -> Columns:
    return [Vector(column) for column in matrix.transpose()]


def _pairs(n: int) -> list[tuple[int, int]]:
    return list(itertools.combinations(range(n), 2))


def _rotate(columns: Columns, i: int, j: int, c: Any, s: Any) -> None:
    columns[i], columns[j] = c * columns[i] + s * columns[j], c * columns[j] - s * columns[i]


def _jacobi_angle(first: Any, second: Any, coupling: Any) -> tuple[Any, Any]:
    """The cosine and sine of the smallest rotation that makes a symmetric 2 x 2 matrix diagonal."""
    difference, coupling = first - second, coupling + coupling
    reach = abs(difference) + sqrt(difference * difference + coupling * coupling)
    tangent = select(reach == 0, 0, select(difference > 0, coupling, -coupling) / reach)
    c = 1 / sqrt(1 + tangent * tangent)
    return c, c * tangent


def _converge(a: _Operand, state: list[Columns], sweep: Callable[[], Any]) -> None:
    """Repeats `sweep`, which changes `state` and says whether it is done. One rotation is enough for 2 x 2."""
    if a.n == 2:
        sweep()
        return
    builder = _state.builder()

    def entries() -> list[_core.Value]:
        return [lower(entry) for columns in state for column in columns for entry in column]

    def load() -> None:
        values = (Expr(builder.get(variable)) for variable in variables)
        for columns in state:
            columns[:] = [Vector(list(itertools.islice(values, a.n))) for _ in columns]

    variables = [builder.declare(entry) for entry in entries()]
    count = builder.declare(lower(0))
    builder.begin_while()
    load()
    done = sweep()
    for variable, entry in zip(variables, entries(), strict=True):
        builder.set(variable, entry)
    sweeps = _scalars.binary("add", Expr(builder.get(count)), 1)
    builder.set(count, lower(sweeps))
    builder.begin_if(lower(done | (sweeps == _MOST_SWEEPS)))
    builder.break_loop()
    builder.begin_else()
    builder.end_if([], [])
    builder.end_loop()
    load()


def _sort(keys: list[Any], *matrices: Columns) -> None:
    """Largest first. Each exchange is a quarter turn, in the direction that Taichi takes."""
    for i, j in _pairs(len(keys)):
        exchange, side = keys[i] < keys[j], -1 if (i, j) == (0, len(keys) - 1) else 1
        keys[i], keys[j] = select(exchange, keys[j], keys[i]), select(exchange, keys[i], keys[j])
        for columns in matrices:
            first, second = columns[i], columns[j]
            columns[i], columns[j] = select(exchange, side * second, first), select(exchange, -side * first, second)


def _singular_values(a: _Operand) -> tuple[Any, list[Any], Any]:
    """U, the diagonal of S, and V, without derivatives."""
    matrix = a.detached()
    b, v = _columns(matrix), _columns(a.identity())

    def sweep() -> Any:
        for i, j in _pairs(a.n):
            c, s = _jacobi_angle(b[i].norm_sqr(), b[j].norm_sqr(), b[i].dot(b[j]))
            _rotate(b, i, j, c, s)
            _rotate(v, i, j, c, s)
        bounds = [a.number(16 * a.limits.eps**2) * column.norm_sqr() for column in b]
        return Vector([b[i].dot(b[j]) ** 2 <= max(bounds[i], bounds[j]) for i, j in _pairs(a.n)]).all()

    _converge(a, [b, v], sweep)
    _sort([column.norm_sqr() for column in b], b, v)
    # The columns of A @ V are now orthogonal. Givens's rotations give their directions even if some are zero.
    rows, u = _columns(Matrix.rows(b)), _columns(a.identity())
    for i, j in _pairs(a.n):
        x, y = rows[i][i], rows[j][i]
        length = sqrt(x * x + y * y)
        empty = length < a.number(a.limits.eps**2)
        c, s = select(empty, 1, x / length), select(empty, 0, y / length)
        _rotate(rows, i, j, c, s)
        _rotate(u, i, j, c, s)
    values = list(itertools.accumulate((abs(rows[k][k]) for k in range(a.n)), min))
    if a.n == 2:
        u[1] = select(matrix.determinant() < 0, -u[1], u[1])
    else:
        values[2] = select(rows[2][2] < 0, -values[2], values[2])
    return Matrix.cols(u), [value * a.size() for value in values], Matrix.cols(v)


def _eigenvalues(a: _Operand) -> tuple[list[Any], Columns]:
    """Of a symmetric matrix, largest first and without derivatives."""
    m, v = _columns(a.detached()), _columns(a.identity())

    def sweep() -> Any:
        for i, j in _pairs(a.n):
            c, s = _jacobi_angle(m[i][i], m[j][j], m[i][j])
            _rotate(v, i, j, c, s)
            _rotate(m, i, j, c, s)
            m[:] = _columns(Matrix.rows(m))
            _rotate(m, i, j, c, s)
            m[i][j] = m[j][i] = a.number(0)
        return Vector([abs(m[i][j]) <= a.number(a.limits.eps) for i, j in _pairs(a.n)]).all()

    _converge(a, [m, v], sweep)
    values = [m[k][k] for k in range(a.n)]
    _sort(values, v)
    return [value * a.size() for value in values], v


class _Rotation:
    """The derivative of a basis: it turns in the plane of each pair of its vectors, at a rate `change / gap`."""

    def __init__(self, a: _Operand, values: list[Any], change: Any, sign: int) -> None:
        """With `sign` -1 the gaps are the differences of the values, and with 1 their sums."""
        zero = a.identity() * a.number(0)
        self.regular, self.limit, self.left_out = zero, zero + 0, zero + 0
        # Dividing by a gap magnifies rounding by 1 / gap, and taking the limit errs by about the gap.
        narrow = a.number(np.sqrt(a.limits.eps) / 2) * a.size()
        for i, j in _pairs(a.n):
            gap, part = values[j] + sign * values[i], (change[i, j] - sign * change[j, i]) * a.number(0.5)
            tied = abs(gap) <= narrow
            regular, left_out = select(tied, 0, part * (1 / gap)), select(tied, part, 0)
            limit = left_out * a.number(1 / (_SPREAD[j] + sign * _SPREAD[i]))
            self.regular[i, j], self.regular[j, i] = regular, -regular
            self.limit[i, j], self.limit[j, i] = limit, -limit
            self.left_out[i, j], self.left_out[j, i] = left_out, -sign * left_out


def _turning(basis: Any, regular: Any, limit: Any) -> Any:
    return _mark("turn", _mark("graft", basis, basis @ regular), basis @ limit)


def _diagonal(a: _Operand, values: list[Any]) -> Any:
    return Matrix([[values[i] if i == j else a.number(0) for j in range(a.n)] for i in range(a.n)])


def _symmetric_part(a: _Operand, matrix: Any) -> Any:
    half = matrix * a.number(0.5)
    return Matrix([[matrix[i, i] if i == j else half[i, j] + half[j, i] for j in range(a.n)] for i in range(a.n)])


def _spreading(a: _Operand, values: list[Any], change: Any, left_out: Any) -> Any:
    """S. If it is stored, its zeros carry the part of the change that U and V could not."""
    directions = _diagonal(a, [a.number(rate) for rate in _SPREAD])
    return _mark("spread", _mark("graft", _diagonal(a, values), change), _mark("graft", directions, left_out))


def svd(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """U, S and V with A = U @ S @ V.transpose(), for 2 x 2 and 3 x 3. S is diagonal, with its largest entry first.

    V is a rotation. If A's determinant is negative, U is a reflection for 2 x 2, and S[2, 2] is negative for 3 x 3.
    """
    a = _operand("svd", A, dt)
    u, values, v = _singular_values(a)
    change = u.transpose() @ a.matrix @ v
    together, apart = _Rotation(a, values, change, -1), _Rotation(a, values, change, 1)
    stretch = _diagonal(a, [change[k, k] for k in range(a.n)])
    return a.finish(
        _turning(u, together.regular + apart.regular, together.limit + apart.limit),
        _spreading(a, values, stretch, together.left_out + apart.left_out),
        _turning(v, together.regular - apart.regular, together.limit - apart.limit),
    )


def _plane_rotation(a: _Operand) -> Any:
    m = a.normalised()
    side = select(m.determinant() < 0, -1, 1)
    x, y = m[0, 0] + side * m[1, 1], m[1, 0] - side * m[0, 1]
    zero = (x == 0) & (y == 0)
    x, y = select(zero, 1, x), select(zero, 0, y)
    c, s = Vector([x, y]) * (1 / sqrt(x * x + y * y))
    return Matrix([[c, -side * s], [s, side * c]])


def polar_decompose(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """R and S with A = R @ S, for 2 x 2 and 3 x 3. R is orthogonal and S symmetric, with the signs of `svd`."""
    a = _operand("polar_decompose", A, dt)
    if a.n == 2:
        rotation = _plane_rotation(a)
        return a.finish(rotation, _symmetric_part(a, rotation.transpose() @ a.matrix))
    # A turn of U and V together changes neither result, so equal singular values need no limit.
    u, values, v = _singular_values(a)
    change = u.transpose() @ a.matrix @ v
    apart = _Rotation(a, values, change, 1)
    u, v = _turning(u, apart.regular, apart.limit), _turning(v, -apart.regular, -apart.limit)
    stretch = _spreading(a, values, _symmetric_part(a, change), apart.left_out)
    return a.finish(u @ v.transpose(), _symmetric_part(a, v @ stretch @ v.transpose()))


def sym_eig(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """The eigenvalues of a symmetric matrix, and a matrix whose columns are the eigenvectors.

    As in Taichi, the largest comes first for 2 x 2 and last for 3 x 3. Only the symmetric part of A is used.
    """
    a = _operand("sym_eig", A, dt)
    a = _Operand(_symmetric_part(a, a.matrix), a.dtype)
    values, columns = _eigenvalues(a)
    if a.n == 2:
        # Taichi's signs: along (eigenvalue - A[1, 1], A[1, 0]).
        for k, (x, y) in enumerate(columns):
            columns[k] = select(x * (values[k] - a.matrix[1, 1]) + y * a.matrix[1, 0] < 0, -columns[k], columns[k])
    else:
        values, columns = values[::-1], columns[::-1]
    v = Matrix.cols(columns)
    change = v.transpose() @ a.matrix @ v
    turn = _Rotation(a, values, change, -1)
    moving = _mark("graft", values, [change[k, k] for k in range(a.n)])
    moving = _mark("spread", moving, [a.number(rate) for rate in _SPREAD[: a.n]])
    return a.finish(moving, _turning(v, turn.regular, turn.limit))


def eig(A: Any, dt: object = None) -> tuple[Matrix, ...]:
    """The eigenvalues and eigenvectors of a 2 x 2 matrix, which may be complex.

    Row k of the first result is the real and imaginary part of an eigenvalue; the larger comes first. Column k of the
    second, which is 4 x 2, is the same parts of each component of its unit eigenvector.
    """
    a = _operand("eig", A, dt, (2,))
    (p, upper), (below, q) = a.normalised()
    half, product = (p - q) / 2, upper * below
    square = half * half + product
    root = sqrt(abs(square))
    real, imaginary = select(square < 0, 0, root), select(square < 0, root, 0)
    # Each eigenvalue less q. Where that would cancel, it comes from their product instead.
    large = select(half < 0, half - real, half + real)
    small = select((square < 0) | (large == 0), half, -product / large)
    offsets = select(half < 0, small, large), select(half < 0, large, small)
    values, vectors = [], []
    for k, side in enumerate((1, -1)):
        values.append([(p + q) / 2 + side * real, side * imaginary])
        vector = Vector([offsets[k], side * imaginary, below, 0])
        vector = select(vector.any(), vector, Vector([upper, 0, -offsets[1 - k], 0]))
        vector = select(vector.any(), vector, Vector.unit(4, 2 * k))
        vectors.append((vector / abs(vector).max()).normalized())
    return a.finish(Matrix(values) * a.size(), Matrix.cols(vectors))


def solve(A: Any, b: Any, dt: object = None) -> Matrix:
    """The x with A @ x = b, by elimination with partial pivoting. A singular A gives infinities or NaN."""
    a = _operand("solve", A, dt, None)
    b = as_tensor(b)
    if shape_of(b) not in ((a.n,), (a.n, 1)):
        raise TypeError(f"solve: b is {describe_shape(shape_of(b))} but must be a vector of {a.n}")
    rows = [Vector([*row, a.dtype(b[k])]) for k, row in enumerate(a.matrix)]
    for i in range(a.n):
        for j in range(i + 1, a.n):
            exchange = abs(rows[j][i]) > abs(rows[i][i])
            rows[i], rows[j] = select(exchange, rows[j], rows[i]), select(exchange, rows[i], rows[j])
        for j in range(i + 1, a.n):
            rows[j] = rows[j] - rows[j][i] / rows[i][i] * rows[i]
    x: list[Any] = []
    for i in reversed(range(a.n)):
        x.insert(0, (rows[i][a.n] - sum(rows[i][j] * known for j, known in enumerate(x, i + 1))) / rows[i][i])
    return Vector(x)
