"""`svd`, `polar_decompose`, `sym_eig`, `eig` and `solve`, against NumPy and Taichi."""

import numpy as np
import pytest
from support import central_differences, field_of, refused, run_python, uniform

import pullback.taichi as ti

PRECISIONS = pytest.mark.parametrize("dtype", [np.float32, np.float64])
SIZES = pytest.mark.parametrize("n", [2, 3])


def transpose(matrices):
    return np.swapaxes(matrices, -1, -2)


def rotations(count, n, seed):
    q = np.linalg.qr(np.random.default_rng(seed).normal(size=(count, n, n)))[0]
    q[:, 0] *= np.linalg.det(q)[:, None]
    return q


def with_singular_values(rows, n, symmetric=False):
    values = np.array(rows, float)[:, None, :n]
    return rotations(len(rows), n, 1) * values @ transpose(rotations(len(rows), n, 1 if symmetric else 2))


def awkward(n, dtype):
    """Dense, nearly repeated, nearly singular, sparse with small integers, and at both ends of the range."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    small = 10.0 ** random.uniform(-18, 0, (600, 3)) * random.choice([-1, 1], (600, 3))
    dense = random.normal(size=(600, n, n))
    parts = [dense, random.integers(-1, 2, (600, n, n)), np.zeros((1, n, n)), np.eye(n) + small[:, :n, None] * dense]
    parts += [with_singular_values(values, n) for values in (1 + small, small, small + np.array([1, 1, 0]))]
    return np.concatenate([*parts, dense[:9] / 64 * limits.max, dense[:9] * limits.tiny * 1e9]).astype(dtype)


def matrix_field(matrices, **options):
    dtype = ti.f32 if matrices.dtype == np.float32 else ti.f64
    field = ti.Matrix.field(*matrices.shape[1:], dtype, len(matrices), **options)
    field.from_numpy(matrices)
    return field


def apply(function, matrices, *shapes):
    """The results of `function` for each matrix, in double precision."""
    source = matrix_field(matrices)
    results = [(ti.Vector if len(shape) == 1 else ti.Matrix).field(*shape, ti.f64, len(matrices)) for shape in shapes]

    @ti.kernel
    def run():
        for i in source:
            parts = function(source[i])
            for k in ti.static(range(len(shapes))):
                results[k][i] = parts[k]

    run()
    return [result.to_numpy() for result in results]


def assert_close(actual, expected, dtype, scale=1.0):
    """To a few units of rounding, relative to each matrix's `scale`."""
    errors = np.abs(actual - expected).reshape(len(actual), -1).max(1)
    assert (errors <= 24 * np.finfo(dtype).eps * scale).all(), np.argmax(errors - 24 * np.finfo(dtype).eps * scale)


def sizes(matrices):
    return np.abs(matrices).max((1, 2)).astype(float)


@SIZES
@PRECISIONS
def test_svd_and_polar_are_accurate_for_awkward_matrices(n, dtype):
    ti.init()
    a = awkward(n, dtype)
    u, s, v = apply(ti.svd, a, *[(n, n)] * 3)
    values = np.einsum("kii->ki", s)
    assert_close(u @ s @ transpose(v), a, dtype, sizes(a))
    # LAPACK itself neglects entries of up to a hundred units.
    assert_close(abs(values), np.linalg.svd(a.astype(float), compute_uv=False), dtype, 5 * sizes(a))
    assert np.array_equal(s, values[:, None] * np.eye(n))
    assert (np.diff(abs(values)) <= 0).all() and (values[:, :2] >= 0).all()
    r, stretch = apply(ti.polar_decompose, a, *[(n, n)] * 2)
    assert_close(r @ stretch, a, dtype, sizes(a))
    assert_close(stretch, v @ s @ transpose(v), dtype, sizes(a))
    assert np.array_equal(stretch, transpose(stretch))
    for basis in (u, v, r):
        assert_close(basis @ transpose(basis), np.eye(n), dtype)
    for rotation in (v,) if n == 2 else (u, v, r):
        assert (np.linalg.det(rotation) > 0).all()


@SIZES
@PRECISIONS
def test_sym_eig_is_accurate_for_awkward_matrices(n, dtype):
    # The literals' type must not matter.
    ti.init(default_fp=ti.f64 if dtype == np.float32 else ti.f32)
    a = awkward(n, dtype)
    a = a + transpose(a)
    dt = ti.f32 if dtype == np.float32 else None

    @ti.func
    def decompose(matrix):
        return ti.sym_eig(matrix, dt)

    values, v = apply(decompose, a, (n,), (n, n))
    assert_close(values, np.linalg.eigvalsh(a.astype(float))[:, :: -1 if n == 2 else 1], dtype, sizes(a))
    assert_close(a @ v, v * values[:, None], dtype, sizes(a))
    assert_close(v @ transpose(v), np.eye(n), dtype)


@PRECISIONS
def test_eig_gives_unit_eigenvectors_also_of_triangular_matrices(dtype):
    ti.init()
    a = awkward(2, dtype)
    values, vectors = apply(ti.eig, a, (2, 2), (4, 2))
    values, vectors = values @ [1, 1j], vectors[:, ::2] + 1j * vectors[:, 1::2]
    assert_close(a @ vectors, vectors * values[:, None], dtype, sizes(a))
    assert_close(np.linalg.norm(vectors, axis=1), 1, dtype)
    assert_close(values.sum(1), np.trace(a, axis1=1, axis2=2), dtype, sizes(a))


@pytest.mark.parametrize("n", [2, 3, 4])
def test_solve_pivots(n):
    ti.init()
    a = np.random.default_rng(0).normal(size=(200, n, n))
    a[:100, 0, 0] = [0, 1e-20] * 50
    b = list(range(1, n + 1))

    @ti.func
    def solution(matrix):
        return (ti.solve(matrix, b),)

    (x,) = apply(solution, a, (n,))
    assert_close(a @ x[..., None], np.array(b)[:, None], np.float64, sizes(a) * abs(x).max(1))


def signed_svd(a):
    u, s, vt = np.linalg.svd(a)
    if len(a) == 3 and np.linalg.det(u @ vt) < 0:
        u[:, 2], s[2] = -u[:, 2], -s[2]
    return u, s, vt


def of_singular_values(function):
    def reference(a):
        u, s, vt = signed_svd(a)
        return u * function(s) @ vt

    return reference


@ti.func
def rebuilt(a):
    u, s, v = ti.svd(a)
    return u @ s @ v.transpose()


@ti.func
def nearest_rotation(a):
    u, _, v = ti.svd(a)
    return u @ v.transpose()


@ti.func
def elementwise_root(a):
    u, s, v = ti.svd(a)
    return u @ ti.sqrt(s) @ v.transpose()


@ti.func
def hencky_stress(a):
    u, s, _ = ti.svd(a)
    volume = ti.log(s.determinant())
    for k in ti.static(range(a.n)):
        s[k, k] = 2 * ti.log(s[k, k]) + 3 * volume
    return u @ s @ u.transpose()


def hencky_reference(a):
    u, s, _ = np.linalg.svd(a)
    return u * (2 * np.log(s) + 3 * np.log(s).sum()) @ u.T


@ti.func
def with_control_flow(a):
    u, s, v = ti.svd(a)
    total = ti.Matrix.zero(float, a.n, a.n)
    for k in range(a.n):
        value = s[k, k]
        if value > 1.4:
            value = ti.exp(-value)
        else:
            for _ in range(2):
                value = ti.sin(value)
        total += value * (u @ ti.Vector.unit(a.n, k)).outer_product(v @ ti.Vector.unit(a.n, k))
    return total


@ti.func
def one_after_another(a):
    for _ in range(2):
        a = elementwise_root(a)
    return ti.polar_decompose(a)[1] + hencky_stress(a)


def chain_reference(a):
    a = of_singular_values(lambda s: s**0.25)(a)
    return stretch_reference(a) + hencky_reference(a)


@ti.func
def polar_parts(a):
    r, s = ti.polar_decompose(a)
    return r + 2 * s


def stretch_reference(a):
    _, s, vt = signed_svd(a)
    return vt.T * s @ vt


@ti.func
def polar_product(a):
    r, s = ti.polar_decompose(a)
    return r @ s


@ti.func
def exponential(a):
    values, v = ti.sym_eig(a)
    scaled = v
    for i, j in ti.static(ti.ndrange(a.n, a.n)):
        scaled[i, j] *= ti.exp(values[j])
    return scaled @ v.transpose()


def exponential_reference(a):
    values, v = np.linalg.eigh((a + a.T) / 2)
    return v * np.exp(values) @ v.T


@ti.func
def solved(a):
    return ti.solve(a, a[0, :]).outer_product(a[:, 1])


TIED = [[1, 1, 1], [2, 2, 0.5], [2, 1, 1], [1.7, 1.2, 0.6]] + [[1 + 10.0**-k, 1, 1 - 10.0**-k] for k in range(2, 14)]
DEGENERATE = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, -1], [2, -1, 1], [1, -1, 0.5]]
FUNCTIONS = {
    "rebuilt": (rebuilt, lambda a: a, TIED + DEGENERATE),
    "nearest_rotation": (nearest_rotation, of_singular_values(np.ones_like), [*TIED, [2, 2, -1], [2, -2, 1]]),
    "elementwise_root": (elementwise_root, of_singular_values(np.sqrt), TIED),
    "hencky_stress": (hencky_stress, hencky_reference, TIED),
    "with_control_flow": (
        with_control_flow,
        of_singular_values(lambda s: np.where(s > 1.4, np.exp(-s), np.sin(np.sin(s)))),
        TIED,
    ),
    "one_after_another": (one_after_another, chain_reference, TIED),
    "polar_parts": (polar_parts, lambda a: of_singular_values(np.ones_like)(a) + 2 * stretch_reference(a), TIED),
    "polar_product": (polar_product, lambda a: a, TIED + DEGENERATE[1:]),
    "exponential": (exponential, exponential_reference, TIED + DEGENERATE),
    "solved": (solved, lambda a: np.outer(np.linalg.solve(a, a[0]), a[:, 1]), TIED),
}


def check_gradients(name, n, dtype, tolerance):
    function, reference, rows = FUNCTIONS[name]
    points = np.concatenate([[np.eye(n)], with_singular_values(rows, n, symmetric=name == "exponential")])
    weights, direction = uniform((n, n), low=-1), uniform((n, n), seed=1, low=-1)
    expected = np.array([central_differences(lambda a: np.sum(weights * reference(a)), a, 1e-5) for a in points])
    a, losses, loss = matrix_field(points.astype(dtype), needs_grad=True), ti.field(float), ti.field(float)
    along = ti.field(float, (), needs_dual=True)
    ti.root.dense(ti.i, len(points)).place(losses, losses.grad)
    ti.root.place(loss, loss.grad)

    @ti.kernel
    def measure():
        for i in a:
            value = (function(a[i] + along[None] * ti.Matrix(direction)) * weights).sum()
            losses[i] = value
            loss[None] += value

    with ti.ad.Tape(loss):
        measure()
    np.testing.assert_allclose(a.grad.to_numpy(), expected, rtol=0, atol=tolerance * abs(expected).max())
    with ti.ad.FwdMode(losses, along):
        measure()
    slopes = np.sum(expected * direction, (1, 2))
    np.testing.assert_allclose(losses.dual.to_numpy(), slopes, rtol=0, atol=tolerance * abs(expected).max())


@SIZES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_true_at_and_near_repeated_singular_values(interpreter, name, n):
    ti.init(default_fp=ti.f64)
    check_gradients(name, n, np.float64, 2e-8)


@SIZES
def test_they_are_true_in_single_precision_machine_code(n):
    ti.init()
    check_gradients("hencky_stress", n, np.float32, 2e-6)


@pytest.mark.parametrize(("function", "n"), [("svd", 2), ("svd", 3), ("sym_eig", 2), ("sym_eig", 3), ("eig", 2)])
def test_the_factors_themselves_have_derivatives_where_values_differ(interpreter, function, n):
    ti.init(default_fp=ti.f64)
    a = matrix_field(np.random.default_rng(3).normal(size=(6, n, n)), needs_grad=True)
    loss, decompose = field_of(0.0), getattr(ti, function)

    @ti.kernel
    def measure():
        for i in a:
            for part in ti.static(decompose(a[i])):
                loss[None] += ti.sin(part + 0.3).sum() + part[0, 1] if ti.static(part.m > 1) else part[1]

    ti.ad.gradcheck(measure, loss, [a])
    with ti.ad.Tape(loss):
        measure()
    assert abs(a.grad.to_numpy()).max((1, 2)).min() > 0.01


def test_a_nan_stays_in_its_own_lane():
    ti.init()
    a = np.array([np.eye(3)] * 3)
    a[1, 0, 1], a[2, 2, 2] = np.nan, np.inf
    s = apply(ti.svd, a, (3, 3), (3, 3))[1]
    assert np.array_equal(s[0], np.eye(3)) and not np.isfinite(s[1:]).all((1, 2)).any()


def test_wrong_arguments_are_named(interpreter):
    @ti.kernel
    def too_large():
        ti.svd(ti.Matrix.identity(float, 4))  # here

    @ti.kernel
    def mismatched():
        ti.solve(ti.Matrix.identity(float, 2), [1, 2, 3])  # here

    with refused(ti.TaichiTypeError, "svd: A is a 4 x 4 matrix but must be a 2 x 2 or 3 x 3 matrix"):
        too_large()
    with refused(ti.TaichiTypeError, "solve: b is a vector of 3 but must be a vector of 2"):
        mismatched()
    with pytest.raises(ti.TaichiSyntaxError, match="can only be called in a kernel"):
        ti.svd([[1, 0], [0, 1]])


CONVENTIONS = """\
import sys
import numpy as np
import taichi as ti

ti.init(default_fp=ti.f64)
random = np.random.default_rng(0)
special = [np.eye(2), np.zeros((2, 2)), np.diag([1, 2]), [[2, 1], [1, 2]], [[2, -1], [-1, 2]], [[1, 2], [2, 4]]]
small, large = ti.Matrix.field(2, 2, float, 40), ti.Matrix.field(3, 3, float, 40)
small.from_numpy(np.concatenate([special, random.normal(size=(34, 2, 2))]))
diagonal = [np.diag(values) for values in ([1, 1, 1], [1, 2, 3], [2, 3, 1], [2, 1, 3], [3, 1, 2], [3, -2, 1])]
large.from_numpy(np.concatenate([diagonal, random.normal(size=(34, 3, 3))]))
two, three = ti.Matrix.field(2, 2, float, (40, 7)), ti.Matrix.field(3, 3, float, (40, 4))
vectors = ti.Matrix.field(4, 2, float, 40)

@ti.kernel
def decompose():
    for i in small:
        two[i, 0], two[i, 1], two[i, 2] = ti.svd(small[i])
        two[i, 3], two[i, 4] = ti.polar_decompose(small[i])
        u, s, v = ti.svd(large[i])
        three[i, 0], three[i, 1], three[i, 2] = u @ v.transpose(), s, abs(v)
        if i < 6:
            three[i, 3] = v
        else:
            two[i, 5], vectors[i] = ti.eig(small[i])
            two[i, 6] = ti.sym_eig(small[i] + small[i].transpose())[1]

decompose()
np.savez(sys.argv[1], two=two.to_numpy(), three=three.to_numpy(), vectors=vectors.to_numpy())
"""


def test_signs_and_order_are_taichis(tmp_path):
    (tmp_path / "script.py").write_text(CONVENTIONS)
    for done in (
        run_python("script.py", "theirs", folder=tmp_path, TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0"),
        run_python("-m", "pullback.taichi", "script.py", "ours", folder=tmp_path),
    ):
        assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "theirs.npz") as theirs, np.load(tmp_path / "ours.npz") as ours:
        for name, expected in theirs.items():
            np.testing.assert_allclose(ours[name], expected, atol=1e-5, err_msg=name)
