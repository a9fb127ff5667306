"""GLSL's functions and types: `ti.math`. They work in kernels and in Python."""

from __future__ import annotations

import functools
import math as _math
from collections.abc import Callable
from math import e, inf, nan, pi
from typing import Any, NoReturn

import numpy as np

from pullback.taichi import _inner_modules, types
from pullback.taichi._base import _errors
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._intrinsics import (
    acos,
    asin,
    atan2,
    cast,
    ceil,
    cos,
    exp,
    floor,
    log,
    max,
    min,
    pow,
    round,
    select,
    sin,
    sqrt,
    tan,
    tanh,
)
from pullback.taichi._values._matrix import Matrix, Vector, as_tensor, elementwise, shape_of
from pullback.taichi._values._scaling import unit_scale
from pullback.taichi._values._shapes import describe_shape

__all__ = [
    "acos", "asin", "atan2", "cconj", "cdiv", "ceil", "cexp", "cinv", "clamp", "clog", "clz", "cmul", "cos", "cpow",
    "cross", "csqrt", "degrees", "determinant", "distance", "dot", "e", "exp", "eye", "floor", "fract", "inf",
    "inverse", "isinf", "isnan", "ivec2", "ivec3", "ivec4", "length", "log", "log2", "mat2", "mat3", "mat4", "max",
    "min", "mix", "mod", "nan", "normalize", "pi", "popcnt", "pow", "radians", "reflect", "refract", "rot_by_axis",
    "rot_yaw_pitch_roll", "rotation2d", "rotation3d", "round", "scale", "sign", "sin", "smoothstep", "sqrt", "step",
    "tan", "tanh", "translate", "uvec2", "uvec3", "uvec4", "vdir", "vec2", "vec3", "vec4",
]  # fmt: skip

vec2, vec3, vec4 = (types.vector(n, float) for n in (2, 3, 4))
ivec2, ivec3, ivec4 = (types.vector(n, int) for n in (2, 3, 4))
uvec2, uvec3, uvec4 = (types.vector(n, _dtypes.Default.unsigned) for n in (2, 3, 4))
mat2, mat3, mat4 = (types.matrix(n, n, float) for n in (2, 3, 4))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def apply(*args: Any, **kwargs: Any) -> Any:
        def on_scalars(*scalars: Any) -> Any:
            return function(*scalars[: len(args)], **dict(zip(kwargs, scalars[len(args) :], strict=True)))

        return elementwise(on_scalars, *args, *kwargs.values())

    return apply


def _constant_like(x: Any, number: float) -> Any:
    """As precise as `x`. A literal would have the default type."""
    wide = isinstance(x, _scalars.Expr) and _scalars.type_of(x) == _dtypes.f64._core
    return cast(number, _dtypes.f64) if wide else number


def _tensor(function: str, name: str, value: Any, shape: tuple[int, ...] | None = None) -> Matrix:
    value = as_tensor(value)
    if not isinstance(value, Matrix) or shape not in (None, shape_of(value)):
        expected = describe_shape(shape) if shape else "a vector or a matrix"
        raise TypeError(f"{function}: {name} is {describe_shape(shape_of(value))} but must be {expected}")
    return value


@_elementwise
def mix(x: Any, y: Any, a: Any) -> Any:
    """`x` where `a` is 0, `y` where it is 1, and linear in `a`."""
    return x * (1.0 - a) + y * a


@_elementwise
def clamp(x: Any, xmin: Any, xmax: Any) -> Any:
    """`x` held between two bounds. On a bound, `x` gets the gradient."""
    return min(xmax, max(xmin, x))


@_elementwise
def step(edge: Any, x: Any) -> Any:
    """0.0 below the edge, and otherwise 1.0."""
    return select(x >= edge, 1.0, 0.0)


@_elementwise
def smoothstep(edge0: Any, edge1: Any, x: Any) -> Any:
    """A cubic that rises from 0 at `edge0` to 1 at `edge1`, and is level outside them."""
    t = clamp(_scalars.binary("div", x - edge0, edge1 - edge0), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


@_elementwise
def fract(x: Any) -> Any:
    """x - floor(x)."""
    return x - floor(x)


@_elementwise
def mod(x: Any, y: Any) -> Any:
    """x % y, which is a float also for integers."""
    return nan if isinstance(x, _scalars.NUMBERS) and type(y) in (int, float) and y == 0 else x * 1.0 % y


@_elementwise
def sign(x: Any) -> Any:
    """-1.0, 0.0 or 1.0."""
    return select(x > 0, 1.0, select(x < 0, -1.0, 0.0))


@_elementwise
def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return log(x) / _constant_like(x, _math.log(2))


@_elementwise
def degrees(x: Any) -> Any:
    """From radians."""
    return x * _constant_like(x, 180 / pi)


@_elementwise
def radians(x: Any) -> Any:
    """From degrees."""
    return x * _constant_like(x, pi / 180)


@_elementwise
def isnan(x: Any) -> Any:
    """Whether it is not a number."""
    return x != x


@_elementwise
def isinf(x: Any) -> Any:
    """Whether it is infinite, of either sign."""
    return abs(x) == inf


def _bits(function: str, x: Any) -> tuple[Any, int, Callable[[Any], Any]]:
    """An integer without its sign extension, its width, and the conversion back to its type."""
    core = _scalars.type_of(x)
    if _dtypes.is_float(core):
        raise TypeError(f"{function}: x is a float but must be an integer")
    dtype = _dtypes.of(core)
    width = 8 * np.dtype(dtype._numpy).itemsize
    if not isinstance(x, _scalars.Expr):
        return int(x) % 2**width, width, dtype
    unsigned = cast(x, _dtypes.BY_NUMPY[np.dtype(f"u{width // 8}")])
    return cast(unsigned, _dtypes.u64 if width == 64 else _dtypes.u32), width, dtype


def _count_ones(bits: Any, width: int) -> Any:
    if not isinstance(bits, _scalars.Expr):
        return bits.bit_count()
    word = _dtypes.of(_scalars.type_of(bits))
    # Each round adds neighbouring groups of bits, which doubles the groups' size.
    for size in (2**k for k in range(width.bit_length() - 1)):
        mask = word((2**width - 1) // (2**size + 1))
        bits = (bits & mask) + ((bits >> size) & mask)
    return bits


@_elementwise
def popcnt(x: Any) -> Any:
    """The number of an integer's bits that are set."""
    bits, width, restore = _bits("popcnt", x)
    return restore(_count_ones(bits, width))


@_elementwise
def clz(x: Any) -> Any:
    """The number of zeros above an integer's highest set bit."""
    bits, width, restore = _bits("clz", x)
    for k in range(width.bit_length() - 1):
        bits = bits | (bits >> 2**k)
    return restore(width - _count_ones(bits, width))


def dot(x: Any, y: Any) -> Any:
    """The scalar product."""
    return _tensor("dot", "x", x).dot(y)


def cross(x: Any, y: Any) -> Any:
    """A scalar for vectors of 2, a vector for vectors of 3."""
    return _tensor("cross", "x", x).cross(y)


def length(x: Any) -> Any:
    """The Euclidean norm."""
    return _tensor("length", "x", x).norm()


def distance(x: Any, y: Any) -> Any:
    """length(x - y)."""
    return (_tensor("distance", "x", x) - y).norm()


def normalize(v: Any) -> Any:
    """v / length(v)."""
    return _tensor("normalize", "v", v).normalized()


def reflect(x: Any, n: Any) -> Any:
    """The direction `x` after it bounces off a surface with the unit normal `n`."""
    x, n = _tensor("reflect", "x", x), _tensor("reflect", "n", n)
    return x - 2.0 * x.dot(n) * n


def refract(x: Any, n: Any, eta: Any) -> Any:
    """The unit direction `x` after it passes such a surface, or zero if it cannot. `eta` is the indices' ratio."""
    x, n = _tensor("refract", "x", x), _tensor("refract", "n", n)
    cosine = x.dot(n)
    square = 1.0 - eta * eta * (1.0 - cosine * cosine)
    return select(square < 0, 0.0, eta * x - (eta * cosine + sqrt(max(0.0, square))) * n)


def determinant(m: Any) -> Any:
    """Of a matrix of up to 4 x 4."""
    return _tensor("determinant", "m", m).determinant()


def inverse(mat: Any) -> Any:
    """Of a matrix of up to 4 x 4."""
    return _tensor("inverse", "mat", mat).inverse()


def eye(n: int) -> Matrix:
    """The n x n identity."""
    return Matrix.diag(n, 1.0)


def vdir(ang: Any) -> Matrix:
    """The unit vector at an angle to the x axis."""
    return Vector([cos(ang), sin(ang)])


def rotation2d(ang: Any) -> Matrix:
    """The 2 x 2 matrix that turns anticlockwise."""
    c, s = vdir(ang)
    return Matrix([[c, -s], [s, c]])


def _homogeneous(linear: Matrix, shift: tuple[Any, Any, Any] = (0.0, 0.0, 0.0)) -> Matrix:
    return Matrix([*([*row, last] for row, last in zip(linear, shift, strict=True)), [0, 0, 0, 1]])


def translate(dx: Any, dy: Any, dz: Any) -> Matrix:
    """A 4 x 4 matrix."""
    return _homogeneous(eye(3), (dx, dy, dz))


def scale(sx: Any, sy: Any, sz: Any) -> Matrix:
    """A 4 x 4 matrix."""
    return _homogeneous(Matrix([[sx, 0, 0], [0, sy, 0], [0, 0, sz]]))


def rot_by_axis(axis: Any, ang: Any) -> Matrix:
    """A 4 x 4 matrix. As in Taichi, it turns row vectors anticlockwise, and so `matrix @ v` clockwise."""
    unit = _tensor("rot_by_axis", "axis", axis, (3,)).normalized()
    x, y, z = sin(ang) * unit
    c = cos(ang)
    return _homogeneous(Matrix([[c, z, -y], [-z, c, x], [y, -x, c]]) + (1 - c) * unit.outer_product(unit))


def rot_yaw_pitch_roll(yaw: Any, pitch: Any, roll: Any) -> Any:
    """The product of `rot_by_axis` about z by the roll, about x by the pitch and about y by the yaw."""
    return rot_by_axis([0, 0, 1], roll) @ rot_by_axis([1, 0, 0], pitch) @ rot_by_axis([0, 1, 0], yaw)


def rotation3d(ang_x: Any, ang_y: Any, ang_z: Any) -> Any:
    """As in Taichi, `rot_yaw_pitch_roll(ang_z, ang_x, ang_y)`."""
    return rot_yaw_pitch_roll(ang_z, ang_x, ang_y)


def cmul(z1: Any, z2: Any) -> Matrix:
    """The product of two complex numbers, each a vector of its real and imaginary parts."""
    (a, b), (c, d) = _tensor("cmul", "z1", z1, (2,)), _tensor("cmul", "z2", z2, (2,))
    return Vector([a * c - b * d, a * d + b * c])


def cconj(z: Any) -> Matrix:
    """The complex conjugate."""
    real, imaginary = _tensor("cconj", "z", z, (2,))
    return Vector([real, -imaginary])


def cdiv(z1: Any, z2: Any) -> Any:
    """The complex quotient."""
    z1, z2 = _tensor("cdiv", "z1", z1, (2,)), _tensor("cdiv", "z2", z2, (2,))
    factor = unit_scale(z2)
    return cmul(z1, cconj(z2 * factor)) / (z2 * factor).norm_sqr() * factor


def cinv(z: Any) -> Any:
    """The complex reciprocal."""
    z = _tensor("cinv", "z", z, (2,))
    factor = unit_scale(z)
    return cconj(z * factor) / (z * factor).norm_sqr() * factor


def cexp(z: Any) -> Any:
    """The complex exponential."""
    real, imaginary = _tensor("cexp", "z", z, (2,))
    return exp(real) * vdir(imaginary)


def clog(z: Any) -> Matrix:
    """The principal complex logarithm."""
    z = _tensor("clog", "z", z, (2,))
    return Vector([log(z.norm()), atan2(z[1], z[0])])


def cpow(z: Any, n: Any) -> Any:
    """The principal power, for a real `n`. Any power of zero is zero."""
    z = _tensor("cpow", "z", z, (2,))
    return select(z.any(), cexp(n * clog(z)), select(n == 1, z, 0.0))


def csqrt(z: Any) -> Any:
    """The principal square root."""
    z = _tensor("csqrt", "z", z, (2,))
    # The larger part comes from a sum, which cannot cancel, and the other from that.
    # `abs` would lose the slope on the imaginary axis.
    large = sqrt((z.norm() + select(z[0] < 0, -z[0], z[0])) / 2)
    small = _scalars.binary("div", z[1], 2 * large)
    side = select(z[1] < 0, -1, 1)
    return select(z.any(), select(z[0] < 0, side * Vector([small, large]), Vector([large, small])), 0.0)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> NoReturn:
    raise _errors.missing_attribute("ti.math", name, __all__)


_inner_modules.attach(__name__)
