"""Derivatives through decompositions at and near equal values, against differences in 120-digit arithmetic."""

import functools

import mpmath
import numpy as np
import pytest
from support import assert_gpu_agrees

import pullback
import pullback.taichi as ti

mp = mpmath.mp.clone()
mp.dps = 120
WEIGHTS, DIRECTION = np.random.default_rng(0).uniform(-1, 1, (2, 3, 3)).astype(np.float32).astype(float)


@ti.func
def weighed(matrix):
    return (matrix * ti.Matrix(WEIGHTS[: matrix.n, : matrix.n])).sum()


@ti.func
def corotated(a):
    u, s, v = ti.svd(a)
    return (a - u @ v.transpose()).norm_sqr() + 1.5 * (s.determinant() - 1) ** 2


@ti.func
def arap(a):
    return (a - ti.polar_decompose(a)[0]).norm_sqr()


@ti.func
def neo_hookean(a):
    s = ti.svd(a)[1]
    volume = ti.log(s.determinant())
    return 0.5 * s.norm_sqr() - volume + 1.5 * volume**2


@ti.func
def hencky(a):
    s, total = ti.svd(a)[1], a[0, 0] * 0
    for k in range(a.n):
        total += ti.log(s[k, k]) ** 2
    return total


@ti.func
def hencky_strain(a):
    u, s, _ = ti.svd(a)
    for k in ti.static(range(a.n)):
        s[k, k] = ti.log(s[k, k])
    return weighed(u @ s @ u.transpose())


@ti.func
def projected(a):
    """`hencky`, but smooth only because the matrix and its factors move together."""
    u, _, v = ti.svd(a)
    s = u.transpose() @ a @ v
    return ti.log(ti.Vector([s[k, k] for k in range(a.n)])).norm_sqr()


@ti.func
def inverse(a):
    u, s, v = ti.svd(a)
    return weighed(v @ s.inverse() @ u.transpose())


@ti.func
def odd_powers(a):
    u, s, v = ti.svd(a)
    return weighed(u @ s**3 @ v.transpose())


@ti.func
def polar_square(a):
    r, s = ti.polar_decompose(a)
    return weighed(r @ s + s @ s)


@ti.func
def spectral(a, function: ti.template()):
    values, v = ti.sym_eig(a)
    total = a * 0
    for k in ti.static(range(a.n)):
        total += function(values[k]) * v[:, k].outer_product(v[:, k])
    return weighed(total)


@ti.func
def exponential(a):
    return spectral(a, ti.exp)


@ti.func
def logarithm(a):
    return spectral(a, ti.log)


@ti.func
def squashed(x):
    return ti.tanh(x * 1024)


@ti.func
def steep(a):
    return spectral(a, squashed)


@ti.func
def normal(a):
    v = ti.sym_eig(a)[1]
    return weighed(v[:, 0].outer_product(v[:, 0]))


def exactly_weighed(matrix):
    return mp.fsum(WEIGHTS[i, j] * matrix[i, j] for i in range(matrix.rows) for j in range(matrix.rows))


def of_eigenvalues(a, function):
    values, v = mp.eigsy((a + a.T) / 2)
    return exactly_weighed(v * mp.diag([function(value) for value in values]) * v.T)


def signed_values(a):
    values = [mp.sqrt(value) for value in mp.eigsy(a.T * a, eigvals_only=True)]
    values[0] *= mp.sign(mp.det(a)) if a.rows == 3 else 1
    return values


def exact_arap(a):
    return mp.fsum((value - 1) ** 2 for value in signed_values(a))


def exact_hencky(a):
    return mp.fsum(mp.log(value) ** 2 for value in signed_values(a))


def exact_normal(a):
    v = mp.eigsy((a + a.T) / 2)[1][:, 0 if a.rows == 3 else 1]
    return exactly_weighed(v * v.T)


GAPS = [10.0**-k for k in (1, 2, 2.7, 3.3, 4, 5, 7, 10, 13)]
STRETCHES = [[1, 1, 1], [2, 2, 0.5], [2, 1, 1], [1.7, 1.2, 0.6], [0.3, 0.3, 0.3], [1 + 1e-3, 1 + 1e-9, 1]]
STRETCHES += [[1 + gap, 1, 1 - 0.7 * gap] for gap in GAPS] + [[1.5, 0.8 + gap, 0.8] for gap in GAPS[::2]]
SCALED = [[size * (1 + gap), size, size] for size in (1e-7, 1e-3, 1e4) for gap in (0, 1e-5, 0.1)]
FLAT = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, -1], [2, 1, -1], [1, 1e-9, 1e-12], [1e-8, 3e-9, -1e-9], [1e-17, 0, 0]]
# Each has its exact form, the values to try it at, and whether those are eigenvalues.
FUNCTIONS = {
    corotated: (lambda a: exact_arap(a) + 1.5 * (mp.det(a) - 1) ** 2, STRETCHES, False),
    arap: (exact_arap, [*STRETCHES, [2, 2, -1]], False),
    neo_hookean: (
        lambda a: mp.mnorm(a, "f") ** 2 / 2 - mp.log(mp.det(a)) + 1.5 * mp.log(mp.det(a)) ** 2,
        STRETCHES,
        False,
    ),
    hencky: (exact_hencky, STRETCHES + SCALED, False),
    projected: (exact_hencky, STRETCHES, False),
    hencky_strain: (lambda a: of_eigenvalues(a * a.T, mp.log) / 2, STRETCHES + SCALED, False),
    inverse: (lambda a: exactly_weighed(a**-1), STRETCHES + SCALED + [[1, 1, -1], [1, 0.01, 0.01]], False),
    odd_powers: (lambda a: exactly_weighed(a * a.T * a), STRETCHES + SCALED + FLAT[1:6], False),
    polar_square: (lambda a: exactly_weighed(a + a.T * a), STRETCHES[:4] + FLAT, False),
    exponential: (lambda a: of_eigenvalues(a, mp.exp), STRETCHES + FLAT, True),
    logarithm: (lambda a: of_eigenvalues(a, mp.log), STRETCHES + SCALED + [[1, 0.01, 0.01]], True),
    steep: (lambda a: of_eigenvalues(a, lambda x: mp.tanh(1024 * x)), [[0, 0, 0], [1e-3, 1e-3, 1e-4]], True),
    normal: (exact_normal, [[2, 1, 0.5], [1.001, 1, 0.5], [1, 0.2, 0.1]], True),
}


def rotations(count, n, seed):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(count, n, n)))[0]
    q[:, 0] *= np.linalg.det(q)[:, None]
    return q


@functools.cache
def exact_derivatives(function, point):
    """The first three, along `DIRECTION`."""
    step, direction = mp.mpf(10) ** -25, mp.matrix(DIRECTION[: len(point), : len(point)].tolist())
    f = [FUNCTIONS[function][0](mp.matrix(point) + k * step * direction) for k in (-2, -1, 0, 1, 2)]
    differences = (f[3] - f[1]) / 2, f[3] - 2 * f[2] + f[1], (f[4] - 2 * f[3] + 2 * f[1] - f[0]) / 2
    return [float(difference / step ** (k + 1)) for k, difference in enumerate(differences)]


def expected(function, points, order):
    return np.array([exact_derivatives(function, tuple(map(tuple, point)))[order - 1] for point in points.tolist()])


def matrices(function, n, dtype):
    """Diagonal ones, whose ties are exact, and then the same turned, whose ties are split by rounding."""
    _, rows, symmetric = FUNCTIONS[function]
    diagonal = np.array(rows, float)[:, None, :n] * np.eye(n)
    left, right = rotations(len(rows), n, 1), rotations(len(rows), n, 1 if symmetric else 2)
    return np.concatenate([diagonal, left @ diagonal @ right.swapaxes(1, 2)]).astype(dtype)


class Problem:
    """A function at many matrices. Each method gives one of its derivatives along `DIRECTION`."""

    def __init__(self, function, points):
        self.n = n = points.shape[1]
        self.function, self.direction = function, DIRECTION[:n, :n]
        self.a = ti.Matrix.field(n, n, float, len(points), needs_grad=True)
        self.a.from_numpy(points)
        self.along, self.loss, self.slope = (ti.field(float, (), needs_grad=True, needs_dual=True) for _ in range(3))
        self.values = ti.field(float, len(points), needs_grad=True, needs_dual=True)

    def kernel(self, function):
        a, along, values, loss, direction = self.a, self.along, self.values, self.loss, ti.Matrix(self.direction)

        @ti.kernel
        def measure():
            for i in a:
                value = function(a[i] + along[None] * direction)
                values[i] = value
                loss[None] += value

        return measure

    def reverse(self, function=None):
        with ti.ad.Tape(self.loss):
            self.kernel(function or self.function)()
        return np.sum(self.a.grad.to_numpy() * self.direction, (1, 2))

    def forward(self, function=None):
        with ti.ad.FwdMode(self.values, self.along):
            self.kernel(function or self.function)()
        return self.values.dual.to_numpy()

    def force(self):
        function, direction = self.function, ti.Matrix(self.direction)

        @ti.func
        def slope(a):
            return (ti.ad.grad(function)(a) * direction).sum()

        return slope

    def stiffness(self):
        function, n, direction = self.function, self.n, ti.Vector(self.direction.ravel())

        @ti.func
        def of_vector(x):
            return function(ti.Matrix([[x[n * i + j] for j in range(n)] for i in range(n)]))

        @ti.func
        def curvature(a):
            x = ti.Vector([a[i, j] for i in range(n) for j in range(n)])
            return direction.dot(ti.ad.hessian(of_vector)(x) @ direction)

        return curvature

    def reverse_over_force(self):
        return self.reverse(self.force())

    def forward_over_force(self):
        return self.forward(self.force())

    def hessian(self):
        self.kernel(self.stiffness())()
        return self.values.to_numpy()

    def reverse_over_hessian(self):
        return self.reverse(self.stiffness())

    def forward_over_reverse(self):
        with ti.ad.FwdMode(self.loss, self.along), ti.ad.Tape(self.loss):
            self.kernel(self.function)()
        return np.sum(self.a.grad.dual.to_numpy() * self.direction, (1, 2))

    def reverse_over_reverse(self):
        with ti.ad.Tape(self.slope):
            with ti.ad.Tape(self.loss):
                self.kernel(self.function)()
            self.slope[None] = self.along.grad[None]
        return np.sum(self.a.grad.to_numpy() * self.direction, (1, 2))


ORDERS = {"reverse": 1, "forward": 1, "reverse_over_hessian": 3}
TOLERANCES = {np.float64: (2e-7, 2e-7, 1e-5), np.float32: (3e-5, 3e-5, 2e-3)}


def check(function, n, dtype, way):
    ti.init(default_fp=ti.f64 if dtype == np.float64 else ti.f32)
    points, order = matrices(function, n, dtype), ORDERS.get(way, 2)
    points = points[:: 3 if len(points) > 20 else 1]
    wanted, actual = expected(function, points, order), getattr(Problem(function, points), way)()
    # Near size 1, a derivative that happens to be small is judged beside 1.
    size = abs(points).max((1, 2))
    errors = abs(actual - wanted) / np.maximum(abs(wanted), (size > 0.1) & (size < 10))
    assert errors.max() <= TOLERANCES[dtype][order - 1], points[errors.argmax()]


@pytest.mark.parametrize(
    ("function", "n", "dtype", "way"),
    [
        (corotated, 3, np.float32, "reverse_over_reverse"),
        (arap, 3, np.float64, "reverse_over_reverse"),
        (neo_hookean, 3, np.float32, "forward_over_force"),
        (hencky, 3, np.float64, "hessian"),
        (hencky, 3, np.float64, "reverse_over_force"),
        (hencky_strain, 3, np.float64, "forward_over_reverse"),
        (hencky_strain, 2, np.float64, "reverse_over_hessian"),
        (projected, 2, np.float64, "forward_over_reverse"),
        (inverse, 3, np.float32, "forward_over_reverse"),
        (odd_powers, 3, np.float64, "reverse"),
        (polar_square, 3, np.float64, "forward_over_reverse"),
        (polar_square, 2, np.float32, "hessian"),
        (exponential, 3, np.float64, "forward_over_reverse"),
        (logarithm, 3, np.float32, "forward"),
        (steep, 2, np.float64, "reverse"),
        (normal, 3, np.float64, "forward_over_reverse"),
    ],
)
def test_derivatives_are_true(interpreter, function, n, dtype, way):
    check(function, n, dtype, way)


def test_they_are_true_in_machine_code():
    check(hencky_strain, 3, np.float32, "reverse")
    check(corotated, 2, np.float32, "reverse_over_force")


def test_they_are_true_on_the_gpu():
    points = matrices(hencky_strain, 2, np.float64)[:12]
    assert_gpu_agrees(lambda: [Problem(hencky_strain, points).forward_over_reverse()], 1e-8)


def test_terms_that_are_added_one_by_one_count_as_their_sum(interpreter):
    ti.init(default_fp=ti.f64)
    problem = Problem(None, np.eye(3)[None])
    a, along, loss, direction = problem.a, problem.along, problem.loss, ti.Matrix(DIRECTION)

    @ti.kernel
    def measure():
        for i in a:
            s = ti.svd(a[i] + along[None] * direction)[1]
            for k in ti.static(range(3)):
                loss[None] += ti.log(s[k, k]) ** 2
            for k in range(3):
                loss[None] += ti.log(s[k, k]) ** 2

    with ti.ad.FwdMode(loss, along), ti.ad.Tape(loss):
        measure()
    assert along.grad.dual[None] == pytest.approx(np.sum((DIRECTION + DIRECTION.T) ** 2), 1e-8)


@ti.func
def in_branches_and_loops(a):
    """Three times `hencky`: from a branch that decomposes, a loop that does, and a root found by iteration."""
    s = ti.Matrix.identity(float, 3)
    if a[0, 0] > -100:
        s = ti.svd(a)[1]
    total = ti.log(s[0, 0]) ** 2 + ti.log(s[1, 1]) ** 2 + ti.log(s[2, 2]) ** 2
    for _ in range(2):
        total += hencky(a) / 2
    values = ti.sym_eig(a.transpose() @ a)[0]
    roots, trips = values, 0
    while trips < 12:
        roots, trips = (roots + values / roots) / 2, trips + 1
    return total + (ti.log(roots**-2) / 2).norm_sqr()


@ti.func
def of_the_root(a):
    """A quarter of `hencky`, by one decomposition after another."""
    u, s, v = ti.svd(a)
    return hencky(u @ ti.sqrt(s) @ v.transpose())


@ti.func
def work_of_the_root(a):
    """The same, as a force that is itself a derivative."""
    u, s, v = ti.svd(a)
    root = u @ ti.sqrt(s) @ v.transpose()
    stress = ti.ad.grad(hencky)(root) @ root.transpose()
    return stress.norm_sqr() / 4


@pytest.mark.parametrize(
    ("function", "factor"), [(in_branches_and_loops, 3), (of_the_root, 0.25), (work_of_the_root, 0.25)]
)
def test_decompositions_compose_with_control_flow_and_each_other(interpreter, function, factor):
    ti.init(default_fp=ti.f64)
    points = matrices(hencky, 3, np.float64).reshape(2, -1, 3, 3)[:, [0, 1, 3, 5, 11]].reshape(-1, 3, 3)
    actual = Problem(function, points).forward_over_reverse()
    np.testing.assert_allclose(actual, factor * expected(hencky, points, 2), rtol=1e-6)


class InTwoKernels(Problem):
    """The factors wait in fields, and the function takes them from there."""

    def __init__(self, function, points, vectors_have_gradients=True):
        super().__init__(function, points)
        self.factors = [
            ti.Matrix.field(3, 3, float, len(points), needs_grad=wanted, needs_dual=wanted)
            for wanted in (vectors_have_gradients, True, vectors_have_gradients)
        ]

    def kernel(self, function):
        a, along, values, loss, direction = self.a, self.along, self.values, self.loss, ti.Matrix(self.direction)
        u, s, v = self.factors

        @ti.kernel
        def decompose():
            for i in a:
                u[i], s[i], v[i] = ti.svd(a[i] + along[None] * direction)

        @ti.kernel
        def measure():
            for i in a:
                values[i] = function(a[i], u[i], s[i], v[i])
                loss[None] += values[i]

        return lambda: (decompose(), measure())


@ti.func
def stored_strain(a, u, s, v):
    logarithms = ti.Matrix([[ti.log(s[i, i]) if i == j else 0 for j in range(3)] for i in range(3)])
    return weighed(u @ logarithms @ u.transpose())


@ti.func
def stored_energy(a, u, s, v):
    return ti.log(s[0, 0]) ** 2 + ti.log(s[1, 1]) ** 2 + ti.log(s[2, 2]) ** 2


def refuses():
    return pytest.raises(pullback.GradientError, match=r"(?s)kernel decompose.*fuse the kernels.*= ti\.svd\(")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tied_factors_in_fields_are_refused_only_where_they_matter(interpreter, dtype):
    ti.init(default_fp=ti.f64 if dtype == np.float64 else ti.f32)
    points = matrices(hencky_strain, 3, dtype)
    rest, turned_rest, tied, apart = ([k] for k in (0, len(points) // 2, 1, 3))
    for chosen, way in [(rest, "reverse"), (turned_rest, "reverse"), (tied, "forward")]:
        with refuses():
            getattr(InTwoKernels(stored_strain, points[chosen]), way)()
    assert InTwoKernels(stored_strain, points[apart]).forward_over_reverse() == pytest.approx(
        expected(hencky_strain, points[apart], 2), 1e-4
    )
    values_alone = InTwoKernels(stored_energy, points[tied], vectors_have_gradients=False)
    assert values_alone.reverse() == pytest.approx(expected(hencky, points[tied], 1), 1e-5)
    with refuses():
        values_alone.forward_over_reverse()
    swelling = InTwoKernels(stored_energy, points[tied])
    swelling.direction = np.eye(3)
    assert swelling.forward() == pytest.approx(2 * np.log(2) + 4 * np.log(0.5), 1e-5)


def test_the_gpu_refuses_too(gpu):
    with refuses():
        InTwoKernels(stored_strain, np.eye(3)[None]).reverse()


def test_a_vector_whose_own_value_is_apart_has_derivatives_beside_a_tie(interpreter):
    ti.init(default_fp=ti.f64)
    for size in (1, 1e-8):
        points = np.diag([size, size, size / 4])[None]
        assert Problem(normal, points).forward_over_reverse() == pytest.approx(expected(normal, points, 2), 1e-6)


@ti.func
def limited(a):
    u, s, v = ti.svd(a)
    for k in ti.static(range(3)):
        s[k, k] = ti.min(s[k, k], 1.25)
    return weighed(u @ s @ v.transpose())


def test_a_kink_near_a_tie_keeps_the_branch_that_was_taken(interpreter):
    ti.init(default_fp=ti.f64)
    below = np.eye(3)[None] * (1.25 - 1e-12)
    assert Problem(limited, below).reverse() == pytest.approx(np.sum(WEIGHTS * DIRECTION), 1e-9)
    turning = np.sum(WEIGHTS * (DIRECTION - DIRECTION.T) / 2)
    assert Problem(limited, np.eye(3)[None] * 1.25).reverse() == pytest.approx(turning, 1e-9)


@ti.func
def stretches(a):
    """`hencky`, but smooth only because `a` moves with the matrix that is decomposed."""
    v = ti.sym_eig(a.transpose() @ a)[1]
    return ti.log(ti.Vector([(a @ v[:, k]).norm() for k in range(a.n)])).norm_sqr()


@pytest.mark.parametrize("n", [2, 3])
def test_a_result_that_needs_another_input_to_be_smooth_has_only_a_first_derivative_at_a_tie(interpreter, n):
    ti.init(default_fp=ti.f64)
    tied, apart = 1.5 * rotations(1, n, 3), np.diag([3.0, 2, 1][:n])[None]
    assert Problem(stretches, tied).reverse() == pytest.approx(expected(hencky, tied, 1), 1e-7)
    for way in (Problem.forward_over_reverse, Problem.reverse_over_force, Problem.hessian):
        assert way(Problem(stretches, apart)) == pytest.approx(expected(hencky, apart, 2), 1e-7)
        with pytest.raises(pullback.GradientError, match="two of its values are equal"):
            way(Problem(stretches, tied))


@ti.func
def scaled(a):
    """Its factor has a derivative of its own, and treats the values alike."""
    return a.determinant() * hencky_strain(a) / a.determinant()


def test_other_inputs_that_keep_a_result_smooth_are_not_refused(interpreter):
    ti.init(default_fp=ti.f64)
    points = np.eye(3)[None] * [[[1]], [[1.5]]]
    assert Problem(scaled, points).forward_over_reverse() == pytest.approx(expected(hencky_strain, points, 2), 1e-6)


def test_a_value_over_its_clamp_may_be_stored_at_a_tie(interpreter):
    ti.init(default_fp=ti.f64)
    plastic = ti.field(float, (), needs_grad=True, needs_dual=True)

    @ti.func
    def snow(a):
        s = ti.svd(a)[1]
        plastic[None] = 1
        for k in ti.static(range(2)):
            plastic[None] *= s[k, k] / ti.min(s[k, k], 1.1)
        return plastic[None] * hencky(a)

    points = np.eye(2)[None]
    assert Problem(snow, points).forward_over_reverse() == pytest.approx(expected(hencky, points, 2), 1e-6)


@ti.func
def sum_of_roots(a):
    return ti.eig(a)[0][:, 0].sum()


def test_what_has_no_derivative_is_refused(interpreter):
    ti.init(default_fp=ti.f64)
    assert Problem(sum_of_roots, np.diag([2.0, 1])[None]).reverse() == pytest.approx(np.trace(DIRECTION[:2, :2]))
    for function, point in [(sum_of_roots, np.eye(2)), (normal, np.eye(3)), (arap, np.diag([1.0, 1, -1]))]:
        with pytest.raises(pullback.GradientError, match="two of its values are equal"):
            Problem(function, point[None]).reverse()
    problem = Problem(hencky, np.diag([2.0, 1])[None])
    problem.function = problem.stiffness()
    with pytest.raises(pullback.GradientError, match="beyond the third"):
        problem.forward_over_reverse()
