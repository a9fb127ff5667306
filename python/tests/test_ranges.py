"""Where a value and its true gradient are in the range of f32, so are ours. PyTorch in double is the judge."""

import itertools
import math

import numpy as np
import pytest
import torch
from support import ENGINES, central_differences, field_of, use_engine

import pullback.taichi as ti
import pullback.taichi.math as tm

pytestmark = pytest.mark.filterwarnings("ignore:.* is plain Python")

SCALES = [10.0**k for k in range(-30, 31, 3)]
POINT = np.array([1.3, 0.7, -0.4, 0.5, 2.1, 0.2, -0.3, 0.6, 1.7])


def square(v, n):
    return ti.Matrix([[v[3 * i + j] for j in range(n)] for i in range(n)])


def complex_of(v, k=0):
    return torch.complex(v[k], v[k + 1])


# Of a vector of nine: in a kernel, and in PyTorch.
FUNCTIONS = {
    "reciprocal": (lambda v, s: s / v[0], lambda v, s: s / v[0]),
    "weighted reciprocal": (lambda v, s: 1 / v[0] * s, lambda v, s: 1 / v[0] * s),
    "quotient": (lambda v, s: v[0] / v[1], lambda v, s: v[0] / v[1]),
    "rsqrt": (lambda v, s: ti.rsqrt(v[0]), lambda v, s: v[0].rsqrt()),
    "sqrt and log": (lambda v, s: ti.sqrt(v[0]) * ti.log(v[1]), lambda v, s: v[0].sqrt() * v[1].log()),
    "atan2": (lambda v, s: ti.atan2(v[0], v[2]), lambda v, s: v[0].atan2(v[2])),
    "power": (lambda v, s: s * v[0] ** -1.25, lambda v, s: s * v[0] ** -1.25),
    "negative square": (lambda v, s: v[0] ** -2, lambda v, s: v[0] ** -2),
    "cube": (lambda v, s: v[0] ** 3, lambda v, s: v[0] ** 3),
    "norm": (lambda v, s: v.norm(), lambda v, s: v.norm()),
    "norm with eps": (lambda v, s: v.norm(1e-6), lambda v, s: (v @ v + 1e-6).sqrt()),
    "norm_inv": (lambda v, s: v.norm_inv(), lambda v, s: 1 / v.norm()),
    "normalized": (lambda v, s: v.normalized()[1], lambda v, s: v[1] / v.norm()),
    "normalized with eps": (lambda v, s: v.normalized(10.0)[1], lambda v, s: v[1] / (v.norm() + 10)),
    "distance": (lambda v, s: tm.distance(v[:3], v[3:6]), lambda v, s: (v[:3] - v[3:6]).norm()),
    "determinant": (lambda v, s: square(v, 3).determinant(), lambda v, s: v.view(3, 3).det()),
    "inverse 2": (lambda v, s: square(v, 2).inverse()[0, 1], lambda v, s: v.view(3, 3)[:2, :2].inverse()[0, 1]),
    "inverse 3": (lambda v, s: s * square(v, 3).inverse()[0, 1], lambda v, s: s * v.view(3, 3).inverse()[0, 1]),
    "solve": (
        lambda v, s: ti.solve(square(v, 3), [s, s, s])[0],
        lambda v, s: torch.linalg.solve(v.view(3, 3), torch.full((3,), s, dtype=v.dtype))[0],
    ),
    "eig": (
        lambda v, s: ti.eig(square(v, 2))[0][0, 0],
        lambda v, s: torch.linalg.eigvals(v.view(3, 3)[:2, :2]).real.max(),
    ),
    "cdiv": (lambda v, s: tm.cdiv(v[:2], v[2:4])[0], lambda v, s: (complex_of(v) / complex_of(v, 2)).real),
    "cinv": (lambda v, s: s * tm.cinv(v[:2])[1], lambda v, s: s * (1 / complex_of(v)).imag),
    "clog": (lambda v, s: tm.clog(v[:2]).sum(), lambda v, s: complex_of(v).log().real + complex_of(v).angle()),
    "csqrt": (lambda v, s: tm.csqrt(v[2:4])[0], lambda v, s: complex_of(v, 2).sqrt().real),
    "cpow": (lambda v, s: tm.cpow(v[:2], 0.75)[0], lambda v, s: (complex_of(v) ** 0.75).real),
}


@ti.kernel
def evaluate(function: ti.template(), x: ti.template(), weight: float, y: ti.template()):
    y[None] = function(x[None], weight)


def derivatives(function, point, weight=1.0, dtype=ti.f32):
    """The value, the gradient from a tape, and the same from forward mode."""
    x, y = ti.Vector.field(len(point), dtype, (), needs_grad=True), ti.field(dtype, (), needs_grad=True)
    x[None] = point
    with ti.ad.Tape(y):
        evaluate(function, x, weight, y)
    tangents = []
    for seed in np.eye(len(point)):
        with ti.ad.FwdMode(y, x, seed):
            evaluate(function, x, weight, y)
        tangents.append(y.dual[None])
    return y[None], x.grad.to_numpy(), np.array(tangents)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_scale(name, interpreter):
    ours, theirs = FUNCTIONS[name]
    checked = 0
    for scale in SCALES:
        point = torch.tensor((POINT * scale).astype(np.float32), dtype=torch.float64, requires_grad=True)
        value = theirs(point, scale)
        gradient = torch.autograd.grad(value, point)[0].numpy()
        size = abs(gradient).max()
        if not all(1e-36 < abs(number) < 1e37 for number in (value.item(), size)):
            continue
        found, backward, forward = derivatives(ours, point.tolist(), scale)
        np.testing.assert_allclose(found, value.item(), rtol=2e-5, err_msg=f"{scale}")
        np.testing.assert_allclose(backward / size, gradient / size, atol=2e-5, err_msg=f"{scale}")
        # Before its weight, the tangent of an inverse is the square of the scale.
        if 1e-36 < size / scale < 1e37 or not name.startswith(("weighted", "inverse 3", "cinv", "power")):
            np.testing.assert_allclose(forward / size, gradient / size, atol=2e-5, err_msg=f"{scale}")
        checked += 1
    assert checked >= 7


LEVELLING = {
    "sigmoid": (lambda v, s: 1 / (1 + ti.exp(-25 * v[0])), lambda x: 25 / (2 * math.cosh(12.5 * x)) ** 2),
    "power": (
        lambda v, s: (1 + ti.exp(25 * v[0])) ** -1.5,
        lambda x: -37.5 * math.exp(25 * x) / (1 + math.exp(25 * x)) ** 2.5,
    ),
    "tanh": (lambda v, s: ti.tanh(8 * v[0]), lambda x: 8 / math.cosh(8 * x) ** 2),
    "double exponential": (
        lambda v, s: ti.exp(-ti.exp(25 * v[0])),
        lambda x: -25 * math.exp(25 * x - math.exp(25 * x)),
    ),
    "arctangent": (lambda v, s: ti.atan2(ti.exp(25 * v[0]), 1.0), lambda x: 12.5 / math.cosh(25 * x)),
}


@pytest.mark.parametrize("name", LEVELLING)
def test_a_function_that_levels_off_has_a_slope_that_dies_away(name, interpreter):
    function, slope = LEVELLING[name]
    for x in (-5, -3.5, -2, -0.5, 0.125, 0.5, 2, 3.5, 5):
        _, backward, forward = derivatives(function, [x])
        np.testing.assert_allclose([backward[0], forward[0]], slope(x), rtol=1e-4, atol=1e-20, err_msg=f"{x}")


def eigenvector_product(v):
    vectors = ti.eig(ti.Matrix([[v[0], v[1]], [v[2], v[3]]]))[1]
    return vectors[0, 0] * vectors[2, 0] + 2 * vectors[0, 1] * vectors[2, 1]


# Smooth functions, at points where their formulas have a case of their own.
SPECIAL_POINTS = {
    "csqrt on the imaginary axis": (lambda v, s: tm.csqrt(v).dot([1, 3]), [[0, 2], [0, -2], [-0.0, 1], [4, 0]]),
    "cpow at zero": (lambda v, s: tm.cpow(v, 1.0).dot([1, 3]) + tm.cpow(v, 2).sum(), [[0, 0], [-1, 0], [0, 1]]),
    "clog on the axes": (lambda v, s: tm.clog(v).dot([1, 3]), [[1, 0], [0, 1], [0, -2], [1, 1]]),
    "cdiv": (lambda v, s: tm.cdiv(v[:2], v[2:]).dot([1, 3]), [[0, 0, 1, 0], [1, 0, 0, 2]]),
    "pow": (lambda v, s: v[0] ** (2 * s) + v[0] ** s + v[0] ** (0 * s) + v[0] ** 0, [[0], [-1]]),
    "pow by its exponent": (lambda v, s: (0 * s) ** v[0] + s ** v[0], [[2], [0.5]]),
    "smoothstep": (lambda v, s: tm.smoothstep(v[0], v[1], v[2]), [[0, 1, 0], [0, 1, 1], [0, 1, 0.5]]),
    "mix": (lambda v, s: tm.mix(v[0], v[1], v[2]), [[1, 2, 0], [1, 2, 1], [0, 0, 0]]),
    "refract": (lambda v, s: tm.refract(v[:2], [0, 1], v[2]).dot([1, 3]), [[0, -1, 1], [0, -1, 0], [0.6, -0.8, 1]]),
    "rot_by_axis": (lambda v, s: tm.rot_by_axis(v[:3], v[3])[0, :].dot([1, 3, 5, 0]), [[0, 0, 1, 0], [1, 1, 0, 1]]),
    "normalized with eps": (lambda v, s: v.normalized(10.0).dot([1, 3]), [[0, 0], [1, -1]]),
    "norm": (lambda v, s: v.norm() ** 2 + v.norm(1.0), [[0, 0], [1, 1], [0, 2]]),
    "eig": (lambda v, s: eigenvector_product(v), [[2, 0, 0, 1], [1, 1, 0, 2], [2, 0, 1, 1], [1, 1, 1, 1]]),
    "solve": (lambda v, s: ti.solve([[v[0], v[1]], [v[2], v[3]]], [1, 2]).sum(), [[0, 1, 1, 0], [1, 1, -1, 1]]),
}


@pytest.mark.parametrize("name", SPECIAL_POINTS)
def test_special_points(name, interpreter):
    ti.init(default_fp=ti.f64)
    function, points = SPECIAL_POINTS[name]
    for point in points:
        x, y = ti.Vector.field(len(point), float, ()), ti.field(float, ())

        def value(at, x=x, y=y):
            x[None] = at
            evaluate(function, x, 1, y)
            return y[None]

        expected = central_differences(value, np.array(point, float), step=1e-7)
        _, backward, forward = derivatives(function, point, dtype=ti.f64)
        np.testing.assert_allclose([backward, forward], [expected] * 2, atol=1e-6, err_msg=f"{point}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ENGINES)
def test_remainders_and_floored_quotients_have_numpys_bits(name, dtype, monkeypatch):
    use_engine(monkeypatch, name)
    ti.init()

    @ti.kernel
    def divide(a: ti.types.ndarray(), b: ti.types.ndarray(), out: ti.types.ndarray()):
        for i in a:
            out[0, i], out[1, i], out[2, i] = a[i] % b[i], a[i] // b[i], ti.raw_mod(a[i], b[i])
            out[3, i], out[4, i] = tm.mod(a[i], b[i]), a[i] // 1

    limits, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.1, 1, 3, 2.0**25, 1e10, limits.max, np.inf, np.nan]
    edges = np.array(list(itertools.product([sign * size for size in sizes for sign in (1, -1)], repeat=2)), dtype)
    spread = random.normal(size=(300, 2)) * 10 ** random.uniform(-12, 12, (300, 2))
    multiples = np.arange(1, 201)[:, None] ** [1, 0] * 0.1
    a, b = np.concatenate([edges, spread, multiples]).astype(dtype).T.copy()
    out = np.zeros((5, len(a)), dtype)
    divide(a, b, out)
    with np.errstate(all="ignore"):
        expected = np.array([a % b, a // b, np.fmod(a, b), a % b, a // 1])
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(np.signbit(out[:2][out[:2] == 0]), np.signbit(expected[:2][out[:2] == 0]))


def test_a_remainders_gradient_goes_with_its_quotient(engine):
    a, b, loss = field_of([1.0, -1.0, 1e20]), field_of([0.1, 0.1, -3.0]), field_of(0.0)

    @ti.kernel
    def wrap():
        for i in a:
            loss[None] += a[i] % b[i]

    with ti.ad.Tape(loss):
        wrap()
    assert a.grad.to_numpy().tolist() == [1, 1, 1]
    assert b.grad.to_numpy().tolist() == [-(1.0 // 0.1), -(-1.0 // 0.1), -(1e20 // -3.0)]
