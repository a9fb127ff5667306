"""Functions and matrix algebra against NumPy, with gradients against finite differences of it."""

import numpy as np
import pytest
from support import assert_values, central_differences, field_of, uniform

import pullback.taichi as ti

SCALAR_FUNCTIONS = {
    "sqrt": (lambda a, b: ti.sqrt(a) + ti.rsqrt(b), lambda a, b: a**0.5 + b**-0.5),
    "exp": (lambda a, b: ti.exp(a) * ti.log(b), lambda a, b: np.exp(a) * np.log(b)),
    "sin": (lambda a, b: ti.sin(9 * a) * ti.cos(9 * b), lambda a, b: np.sin(9 * a) * np.cos(9 * b)),
    "tan": (lambda a, b: ti.tan(a) * ti.tanh(b), lambda a, b: np.tan(a) * np.tanh(b)),
    "asin": (lambda a, b: ti.asin(a) * ti.acos(-b), lambda a, b: np.arcsin(a) * np.arccos(-b)),
    "atan2": (lambda a, b: ti.atan2(a - 0.5, b - 0.5), lambda a, b: np.arctan2(a - 0.5, b - 0.5)),
    "power": (lambda a, b: a**b + (-a) ** -3 + 2**b + ti.pow(a, 1.5), lambda a, b: a**b - a**-3 + 2**b + a**1.5),
    "modulo": (lambda a, b: (-5 * a) % b + a // -b, lambda a, b: (-5 * a) % b + a // -b),
    "extremes": (
        lambda a, b: ti.min(a, b, 0.5) * ti.max(a, b) + ti.abs(a - b),
        lambda a, b: np.minimum(np.minimum(a, b), 0.5) * np.maximum(a, b) + abs(a - b),
    ),
    "rounding": (
        lambda a, b: a * ti.floor(9 * b) + b * ti.ceil(-9 * a) + ti.round(9 * a),
        lambda a, b: a * np.floor(9 * b) + b * np.ceil(-9 * a) + np.round(9 * a),
    ),
}

MATRIX_FUNCTIONS = {
    "product": (lambda m, v: v @ (m @ m.transpose()) @ v, lambda m, v: v @ m @ m.T @ v),
    "inverse": (lambda m, v: (m.inverse() @ v).sum(), lambda m, v: np.linalg.solve(m, v).sum()),
    "determinant": (lambda m, v: m.determinant() * v.max(), lambda m, v: np.linalg.det(m) * v.max()),
    "cross": (lambda m, v: v.cross(m[0, :]).dot(m[:, 1]), lambda m, v: np.cross(v, m[0]) @ m[:, 1]),
    "outer": (lambda m, v: (v.outer_product(v) * m).trace(), lambda m, v: np.trace(np.outer(v, v) * m)),
    "norms": (
        lambda m, v: m.norm(0.5) * v.normalized(0.25).y,
        lambda m, v: np.sqrt(np.sum(m * m) + 0.5) * v[1] / (np.linalg.norm(v) + 0.25),
    ),
    "swizzles": (
        lambda m, v: (ti.Matrix.cols([v.zx, v[1:]]) @ m[:2, 1:]).norm_sqr(),
        lambda m, v: np.sum((np.stack([v[[2, 0]], v[1:]], 1) @ m[:2, 1:]) ** 2),
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(ti.f64, 1e-8), (ti.f32, 2e-5)], ids=str)
def test_scalar_functions(engine, dtype, tolerance):
    ti.init(default_fp=dtype)
    functions, references = zip(*SCALAR_FUNCTIONS.values(), strict=True)
    values = uniform((len(functions), 2, 19), low=0.2, high=0.9).astype(np.float32).astype(float)
    x, y, loss = field_of(values, dtype), field_of(values[:, 0], dtype), field_of(0.0, dtype)

    @ti.kernel
    def evaluate():
        for i in range(19):
            for k in ti.static(range(len(functions))):
                y[k, i] = ti.static([functions[k](x[k, 0, i], x[k, 1, i])])[0]
                loss[None] += y[k, i]

    with ti.ad.Tape(loss):
        evaluate()
    for k, (name, reference) in enumerate(zip(SCALAR_FUNCTIONS, references, strict=True)):
        gradient = central_differences(lambda pair, reference=reference: reference(*pair).sum(), values[k])
        for actual, expected in ((y.to_numpy()[k], reference(*values[k])), (x.grad.to_numpy()[k], gradient)):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_matrix_functions(interpreter, name):
    ti.init(default_fp=ti.f64)
    function, reference = MATRIX_FUNCTIONS[name]
    matrix, vector = uniform((3, 3)) + np.eye(3), uniform(3, 1)
    m, v = ti.Matrix.field(3, 3, float, (), needs_grad=True), ti.Vector.field(3, float, (), needs_grad=True)
    m[None], v[None], loss = matrix, vector, field_of(0.0)

    @ti.kernel
    def evaluate():
        loss[None] = ti.static([function(m[None], v[None])])[0]

    with ti.ad.Tape(loss):
        evaluate()
    assert_values(loss, reference(matrix, vector))
    assert_values(m.grad, central_differences(lambda probe: reference(probe, vector), matrix), 1e-7)
    assert_values(v.grad, central_differences(lambda probe: reference(matrix, probe), vector), 1e-7)
    assert function(m[None], v[None]) == pytest.approx(reference(matrix, vector))


def test_run_time_indices_into_a_local_matrix(engine):
    def reference(values):
        total = 0
        for i, value in enumerate(values):
            m = np.arange(1.0, 7.0).reshape(2, 3)
            for j in range(i % 5):
                m[j % 2, (i + j) % 3] = m[i % 2, j % 3] * value
                m[1, j % 3] += value
            total += np.sum(m * m) + m[i % 2].sum()
        return total

    values = uniform(19)
    x, loss = field_of(values), field_of(0.0)

    @ti.kernel
    def shuffle():
        for i in x:
            m = ti.Matrix([[1.0, 2, 3], [4, 5, 6]])
            for j in range(i % 5):
                m[j % 2, (i + j) % 3] = m[i % 2, j % 3] * x[i]
                m[1, j % 3] += x[i]
            loss[None] += m.norm_sqr() + m[i % 2, :].sum()

    with ti.ad.Tape(loss):
        shuffle()
    assert_values(loss, reference(values))
    assert_values(x.grad, central_differences(reference, values), 1e-7)


def test_a_negative_base_with_a_run_time_integer_exponent(engine):
    values, powers = -uniform(7), np.arange(-3, 4)
    x, loss = field_of(values), field_of(0.0)

    @ti.kernel
    def raise_to_powers():
        for i in x:
            loss[None] += x[i] ** (i - 3)

    with ti.ad.Tape(loss):
        raise_to_powers()
    assert_values(loss, np.sum(values**powers))
    assert_values(x.grad, powers * values ** (powers - 1))


def test_random_numbers_follow_their_distributions_and_the_seed():
    def draw(seed):
        ti.init(random_seed=seed)
        numbers = ti.Vector.field(2, ti.f32, (2, 20_000))

        @ti.kernel
        def fill(row: int):
            for i in range(20_000):
                numbers[row, i] = [ti.random(), ti.randn()]

        fill(0)
        fill(1)
        return numbers.to_numpy()

    first = draw(1)
    np.testing.assert_array_equal(first, draw(1))
    assert 0 <= first[..., 0].min() < first[..., 0].max() < 1
    np.testing.assert_allclose(first.mean((0, 1)), [0.5, 0], atol=0.02)
    np.testing.assert_allclose(first.var((0, 1)), [1 / 12, 1], rtol=0.03)
    others = np.stack([first[0, :, 0], first[1, :, 0], first[0, :, 1], draw(2)[0, :, 0], np.roll(first[0, :, 0], 1)])
    np.testing.assert_allclose(np.corrcoef(others), np.eye(5), atol=0.03)


def test_random_numbers_never_repeat_across_launches_loops_or_seeds():
    @ti.kernel
    def draw(out: ti.types.ndarray()):
        out[4, 0] = ti.random(ti.u64)
        for loop in ti.static(range(4)):
            for i in range(16):
                out[loop, i] = ti.random(ti.u64)
                out[loop, 16 + i] = ti.random(ti.u64)

    drawn = []
    for seed in range(4):
        ti.init(random_seed=seed)
        for _ in range(16):
            out = np.zeros((5, 32), np.uint64)
            draw(out)
            drawn += out.ravel()[:129].tolist()
    assert len({0, *drawn}) == len(drawn) + 1


def test_a_minimum_or_maximum_passes_over_nan_and_so_does_its_gradient(device):
    x, loss = ti.field(float, 2, needs_grad=True), ti.field(float, (), needs_grad=True)
    x[1] = 3

    @ti.kernel
    def measure():
        nan = x[0] / x[0]
        loss[None] = ti.max(x[1], nan) + ti.max(nan, x[1]) + ti.min(x[1], nan) + ti.math.clamp(nan, 1, 2)

    with ti.ad.Tape(loss):
        measure()
    assert (loss[None], x.grad.to_numpy().tolist()) == (10, [0, 3])
    assert ti.max(2.5, float("nan")) == ti.min(float("nan"), 2.5) == 2.5
