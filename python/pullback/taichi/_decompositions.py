"""Decompositions of small matrices."""

from __future__ import annotations

from typing import Any

from pullback.taichi._functions import select, sqrt
from pullback.taichi._matrix import Matrix, as_tensor, shape_of


def polar_decompose(A: Any, dt: object = None) -> tuple[Matrix, Matrix]:
    """R and S with A = R @ S, where R is orthogonal and S symmetric. R is a reflection if A's determinant is negative."""
    a = as_tensor(A)
    if shape_of(a) != (2, 2):
        raise ValueError("polar_decompose needs a 2 x 2 matrix")
    a = a.cast(float if dt is None else dt)
    sign = select(a.determinant() < 0, -1, 1)
    x, y = a[0, 0] + sign * a[1, 1], a[1, 0] - sign * a[0, 1]
    x = select((x == 0) & (y == 0), 1, x)
    scale = 1 / sqrt(x * x + y * y)
    c, s = x * scale, y * scale
    r = Matrix([[c, -sign * s], [s, sign * c]])
    return r, r.transpose() @ a
