"""The last bits of the mathematical functions: exact cases, C's special cases and the hardest arguments."""

import itertools
import math

import numpy as np
import pytest
from support import ENGINES, field_of, uniform, use_engine

import pullback.taichi as ti

FUNCTIONS = {
    "sin": (lambda a, b: ti.sin(a), lambda a, b: np.sin(a)),
    "cos": (lambda a, b: ti.cos(a), lambda a, b: np.cos(a)),
    "tan": (lambda a, b: ti.tan(a), lambda a, b: np.tan(a)),
    "asin": (lambda a, b: ti.asin(a), lambda a, b: np.arcsin(a)),
    "acos": (lambda a, b: ti.acos(a), lambda a, b: np.arccos(a)),
    "atan2": (lambda a, b: ti.atan2(a, b), np.arctan2),
    "pow": (lambda a, b: a**b, np.power),
}

# Angles that come closest to a whole number of quarter turns: (angle, that number modulo 4, the remainder).
# They were found from the continued fractions of 2^k / (pi / 2).
HARDEST_ANGLES = {
    np.float64: [
        (6381956970095103 * 2.0**797, 1, 4.687165924254628e-19),
        (6381956970095103 * 2.0**798, 2, 9.374331848509255e-19),
        (7763785107565477 * 2.0**-29, 3, -1.6985038298986004e-18),
        (5520028710995367 * 2.0**-34, 3, -4.429600834596129e-17),
        (3205513981387887 * 2.0**-46, 1, 6.189806365883577e-19),
    ],
    np.float32: [
        (16367173 * 2.0**72, 1, 1.6147697982476211e-09),
        (16367173 * 2.0**74, 0, 6.4590791929904845e-09),
        (10741887 * 2.0**11, 1, 2.0126460319185528e-09),
        (4272943 * 2.0**-4, 3, -3.4348718613157405e-08),
        (16573937 * 2.0**-16, 1, 4.185706803757208e-09),
    ],
}

both_types = pytest.mark.parametrize("real", [np.float32, np.float64])

# The interpreter is left out, since it calls the C library, which is less accurate at the hardest angles.
WIDTHS = [name for name in ENGINES if name != "interpreter"]
each_width = pytest.mark.parametrize("engine", WIDTHS, indirect=True)


def compute(name, real, a, b=0.0):
    """The arguments come from fields, so that nothing is folded."""
    dtype = ti.f32 if real is np.float32 else ti.f64
    a, b = (np.array(column, real) for column in np.broadcast_arrays(a, b))
    first, second, result = (field_of(column, dtype, needs_grad=False) for column in (a, b, a))
    function = FUNCTIONS[name][0]

    @ti.kernel
    def evaluate():
        for i in result:
            result[i] = ti.static([function(first[i], second[i])])[0]

    evaluate()
    return result.to_numpy()


def assert_within(units, actual, expected):
    expected = np.asarray(expected).astype(actual.dtype)
    np.testing.assert_array_max_ulp(actual, expected, units)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@both_types
@each_width
def test_powers_that_a_float_can_hold_are_exact(engine, real):
    info = np.finfo(real)
    cases = [(x, y, x**y) for x in range(-40, 41) for y in range(54) if abs(x**y) < 2 ** (info.nmant + 1)]
    cases += [(x * x, y / 2, x**y) for x in range(200) for y in (1, 3)]
    cases += [(2, y, 2.0**y) for y in range(info.minexp - info.nmant, info.maxexp)]
    anywhere = np.exp2(uniform(2000, low=info.minexp - info.nmant, high=info.maxexp - 1))
    cases += [(x, 1, x) for x in (*anywhere, info.max, info.smallest_subnormal)]
    x, y, expected = np.array(cases, float).T
    assert_within(0, compute("pow", real, x, y), expected)


@both_types
@each_width
def test_familiar_angles_are_rounded_correctly(engine, real):
    pi = math.pi
    assert_within(0, compute("sin", real, [0.0, -0.0, pi / 2, -pi / 2]), [0.0, -0.0, 1, -1])
    assert_within(0, compute("cos", real, [0.0, -0.0, pi, 2 * pi]), [1, 1, -1, 1])
    assert_within(0, compute("tan", real, [0.0, -0.0]), [0.0, -0.0])
    assert_within(0, compute("asin", real, [0.0, -0.0, 1, -1]), [0.0, -0.0, pi / 2, -pi / 2])
    assert_within(0, compute("acos", real, [1, 0, -1]), [0, pi / 2, pi])
    y, x = [0.0, 1, 1, 1, 0.0, -0.0, -0.0], [1, 1, 0, -1, -1, -1, 1]
    assert_within(0, compute("atan2", real, y, x), [0, pi / 4, pi / 2, 3 * pi / 4, pi, -pi, -0.0])


@both_types
@pytest.mark.parametrize("name", FUNCTIONS)
@each_width
def test_special_cases_are_those_of_c(engine, name, real):
    info = np.finfo(real)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.75, 1, 2, 3, 1 / info.eps + 1, info.max, math.inf, math.nan]
    values = np.array(sizes, real)
    a, b = np.array(list(itertools.product([*values, *-values], repeat=2))).T
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name][1](a.astype(float), b.astype(float)).astype(real)
    actual = compute(name, real, a, b)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert_within(3, actual[finite], expected[finite])


@both_types
@each_width
def test_angles_closest_to_quarter_turns(engine, real):
    angle, quadrant, rest = map(np.array, zip(*HARDEST_ANGLES[real], strict=True))
    sine, cosine = np.choose(quadrant, [rest, 1, -rest, -1]), np.choose(quadrant, [1, -rest, -1, rest])
    angles = [*angle, *-angle]
    assert_within(1, compute("sin", real, angles), [*sine, *-sine])
    assert_within(1, compute("cos", real, angles), [*cosine, *cosine])
    assert_within(2, compute("tan", real, angles), [*sine / cosine, *-sine / cosine])


@each_width
def test_powers_that_magnify_the_error_of_the_logarithm(engine):
    x = 1 + np.concatenate([uniform(500, low=-size, high=size) for size in (0.5, 1e-2, 1e-6, 1e-11)])
    y = np.resize([-740, -700, 700, 709], len(x)) / np.log(x)
    assert_within(1, compute("pow", np.float64, x, y), list(map(math.pow, x, y)))


@both_types
@pytest.mark.parametrize("name", FUNCTIONS)
def test_bits_depend_on_neither_width_nor_neighbours(name, real, monkeypatch):
    a, b = uniform((2, 400), low=0, high=1)
    a[::23], a[::29], a[::31] = 1e30, 0, -3
    results = []
    for shift, engine in enumerate(WIDTHS):
        use_engine(monkeypatch, engine)
        ti.init()
        results.append(np.roll(compute(name, real, np.roll(a, shift), np.roll(b, shift)), -shift))
        ti.reset()
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
