"""`ti.math`, against NumPy and Python's complex numbers."""

import cmath
import math

import numpy as np
import pytest
from support import assert_values, central_differences, field_of, run_python, uniform

import pullback.taichi as ti

tm = ti.math
X, Y = np.array([0.3, -1.7, 2.4]), np.array([1.1, 0.6, -0.8])
UNIT, NORMAL = X / np.linalg.norm(X), -Y / np.linalg.norm(Y) * np.sign(X @ Y)
Z, W = [-1.5, -0.7], [0.4, 2.0]


def pair(number):
    return [number.real, number.imag]


def refracted(eta):
    """By Snell's law: the part along the surface scales, and the rest keeps the length at one."""
    along = eta * (UNIT - (UNIT @ NORMAL) * NORMAL)
    return along - np.sqrt(1 - along @ along) * NORMAL


CASES = [
    ("mix", (X, Y, 0.25), 0.75 * X + 0.25 * Y),
    ("clamp", (X, -1.0, Y + 1), np.minimum(np.maximum(X, -1), Y + 1)),
    ("step", (0.3, X), [1, 0, 1]),
    ("smoothstep", (0.0, 1.2, X), [5 / 32, 0, 1]),
    ("fract", (X,), [0.3, 0.3, 0.4]),
    ("mod", (X, Y), X % Y),
    ("sign", (X - 0.3,), [0, -1, 1]),
    ("log2", (abs(X),), np.log2(abs(X))),
    ("degrees", (X,), np.degrees(X)),
    ("radians", (X,), np.radians(X)),
    ("isnan", ([1, math.nan, math.inf],), [0, 1, 0]),
    ("isinf", ([-math.inf, math.nan, math.inf, 1e308],), [1, 0, 1, 0]),
    ("dot", (X, Y), X @ Y),
    ("cross", (X, Y), np.cross(X, Y)),
    ("length", (X,), np.linalg.norm(X)),
    ("distance", (X, Y), np.linalg.norm(X - Y)),
    ("normalize", (X,), UNIT),
    ("reflect", (X, [0.0, 1.0, 0.0]), X * [1, -1, 1]),
    ("refract", (UNIT, NORMAL, 0.7), refracted(0.7)),
    ("refract", (UNIT, NORMAL, 5.0), [0, 0, 0]),
    ("determinant", (uniform((4, 4)),), np.linalg.det(uniform((4, 4)))),
    ("inverse", (uniform((3, 3)),), np.linalg.inv(uniform((3, 3)))),
    ("vdir", (2.0,), pair(cmath.exp(2j))),
    ("rotation2d", (math.pi / 2,), [[0, -1], [1, 0]]),
    ("rot_by_axis", ([2.0, 2.0, 2.0], math.tau / 3), np.eye(4)[[1, 2, 0, 3]]),
    ("translate", (1.0, 2.0, 3.0), np.eye(4) + np.outer([1, 2, 3, 0], [0, 0, 0, 1])),
    ("scale", (2.0, 3.0, 4.0), np.diag([2, 3, 4, 1])),
    ("cmul", (Z, W), pair(complex(*Z) * complex(*W))),
    ("cdiv", (Z, W), pair(complex(*Z) / complex(*W))),
    ("cconj", (Z,), [-1.5, 0.7]),
    ("cinv", (Z,), pair(1 / complex(*Z))),
    ("cexp", (Z,), pair(cmath.exp(complex(*Z)))),
    ("clog", (Z,), pair(cmath.log(complex(*Z)))),
    ("cpow", (Z, 2.5), pair(complex(*Z) ** 2.5)),
    ("cpow", ([0.0, 0.0], 2.0), [0, 0]),
    *(("csqrt", (z,), pair(cmath.sqrt(complex(*z)))) for z in (Z, W, [-4.0, 0.0], [0.0, 0.0], [-1.0, 1e-9])),
]


def holder(value):
    value = np.asarray(value, float)
    field = [ti.field, ti.Vector.field, ti.Matrix.field][value.ndim](*value.shape, ti.f64, ())
    field.from_numpy(value)
    return field


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_function_is_right_in_a_kernel_and_in_python(name, arguments, expected):
    ti.init(default_fp=ti.f64, debug=True)
    function, inputs, output = (
        getattr(tm, name),
        [holder(value) for value in arguments],
        holder(np.full_like(expected, 9)),
    )

    @ti.kernel
    def apply():
        output[None] = function(*[field[None] for field in inputs])

    apply()
    np.testing.assert_allclose(output.to_numpy(), expected, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(np.array(function(*arguments), float), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("dtype", ["i8", "u16", "i32", "u32", "i64", "u64"])
def test_bits_are_counted_within_the_width_of_the_type(dtype):
    ti.init()
    width = int(dtype[1:])
    patterns = [0, 1, 5, 2**width - 1, 2 ** (width - 1), 0x9E3779B97F4A7C15 >> 67 - width]
    numbers, counts = ti.field(getattr(ti, dtype), len(patterns)), ti.Vector.field(2, ti.i32, len(patterns))
    numbers.from_numpy(np.array(patterns, f"u{width // 8}").view(f"{dtype[0]}{width // 8}"))

    @ti.kernel
    def count():
        for i in numbers:
            counts[i] = [tm.popcnt(numbers[i]), tm.clz(numbers[i])]

    count()
    assert counts.to_numpy().tolist() == [[bits.bit_count(), width - bits.bit_length()] for bits in patterns]
    assert (tm.popcnt(-1), tm.clz(5)) == (32, 29)


def test_constants_are_as_precise_as_the_argument(interpreter):
    @ti.kernel
    def convert(x: ti.f64) -> ti.f64:
        return tm.degrees(x) + tm.log2(x)

    assert convert(3.0) == pytest.approx(math.degrees(3) + math.log2(3), rel=1e-15)


def test_gradients_pass_through(engine):
    x, loss = field_of(X), field_of(0.0)

    @ti.kernel
    def measure():
        v = tm.vec3(x[0], x[1], x[2])
        turned = tm.rot_by_axis(v, v.x) @ tm.vec4(tm.refract(tm.normalize(v), NORMAL, 0.7), 1)
        # This ray is wholly reflected, where the unused square root has no derivative.
        lost = tm.refract(tm.normalize(v), NORMAL, 5.0)
        loss[None] = turned.y + lost.sum() + tm.smoothstep(0, 1, v.x) + tm.csqrt(v.yz).x + tm.cpow(v.xy, v.z).y

    def value(point):
        x.from_numpy(point)
        measure()
        return loss[None]

    expected = central_differences(value, X)
    x.from_numpy(X)
    with ti.ad.Tape(loss):
        measure()
    assert_values(x.grad, expected, 1e-7)


def test_a_wrong_argument_is_named(interpreter):
    with pytest.raises(TypeError, match="cmul: z2 is a vector of 3 but must be a vector of 2"):
        tm.cmul(Z, X)
    with pytest.raises(TypeError, match="length: x is a scalar but must be a vector or a matrix"):
        tm.length(1.0)
    with pytest.raises(TypeError, match="popcnt: x is a float but must be an integer"):
        tm.popcnt(1.0)
    assert tm.clamp(xmax=2, x=5, xmin=0) == 2


CONVENTIONS = """\
import taichi as ti
from taichi.math import *

ti.init()
out = mat4.field(shape=3)

@ti.kernel
def fill():
    out[0] = rot_by_axis(vec3(1, 2, 3), 0.3)
    out[1] = rot_yaw_pitch_roll(0.3, 0.5, 0.7)
    out[2] = rotation3d(0.3, 0.5, 0.7) + eye(4) * mod(-7, 3)

fill()
print(*sorted(name for name in dir(ti.math) if name in globals() and name[0] != "_"))
print(*out.to_numpy().ravel())
"""


def test_the_names_and_rotations_are_taichis(tmp_path):
    (tmp_path / "script.py").write_text(CONVENTIONS)
    theirs = run_python("script.py", folder=tmp_path, TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0")
    ours = run_python("-m", "pullback.taichi", "script.py", folder=tmp_path)
    assert theirs.returncode == ours.returncode == 0, theirs.stderr + ours.stderr
    (their_names, their_numbers), (names, numbers) = (done.stdout.splitlines()[-2:] for done in (theirs, ours))
    assert set(their_names.split()) <= set(names.split())
    np.testing.assert_allclose(np.array(numbers.split(), float), np.array(their_numbers.split(), float), atol=1e-6)
