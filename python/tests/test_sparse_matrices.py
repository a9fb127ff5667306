"""Sparse matrices and their solvers, against dense ones in NumPy."""

import numpy as np
import pytest
from support import assert_values, complex_step, field_of, one_warning, refused, uniform

import pullback
import pullback.taichi as ti

N = 6
RANDOM = np.random.default_rng(3)
# With repeats, and all of the diagonal.
PLACES = np.r_[RANDOM.integers(0, N, (16, 2)), np.c_[np.arange(N), np.arange(N)]]
AMOUNTS = np.r_[RANDOM.uniform(-0.5, 0.5, 16), np.full(N, 3.0)]
LOAD, WEIGHTS = uniform(N, 1), uniform(N, 2, -1, 1)


@ti.kernel
def fill(builder: ti.types.sparse_matrix_builder(), places: ti.types.ndarray(), amounts: ti.template()):
    for k in amounts:
        builder[places[k, 0], places[k, 1]] += 2 * amounts[k]
        builder[places[k, 0], places[k, 1]] -= amounts[k]


@ti.kernel
def measure(loss: ti.template(), x: ti.types.ndarray(), weights: ti.types.ndarray()):
    for i in x:
        loss[None] += weights[i] * x[i] ** 2


def dense(amounts):
    matrix = np.zeros((N, N), amounts.dtype)
    np.add.at(matrix, tuple(PLACES.T), amounts)
    return matrix


def sparse(matrix, dtype=ti.f64):
    places = np.argwhere(matrix)
    triplets = ti.ndarray(ti.f64, (len(places), 3))
    triplets.from_numpy(np.c_[places, matrix[tuple(places.T)]])
    made = ti.linalg.SparseMatrix(*matrix.shape, dtype=dtype)
    made.build_from_ndarray(triplets)
    return made


def entries(matrix):
    return np.array([[matrix[i, j] for j in range(matrix.m)] for i in range(matrix.n)])


class Scene:
    def __init__(self):
        self.amounts, self.factor, self.loss = field_of(AMOUNTS), field_of(0.3), field_of(0.0)
        self.b = ti.ndarray(float, N, needs_grad=True)
        self.b.from_numpy(LOAD)
        self.builder = ti.linalg.SparseMatrixBuilder(N, max_num_triplets=2 * len(PLACES), dtype=ti.f64)

    def build(self):
        fill(self.builder, PLACES, self.amounts)
        return self.builder.build()

    def check(self, program, model, **options):
        """`program` and `model` give a vector from a matrix, a vector and a number."""

        def run():
            measure(self.loss, program(self.build(), self.b, self.factor[None]), WEIGHTS)

        def loss_of(amounts=AMOUNTS, b=LOAD, factor=0.3):
            return WEIGHTS @ model(dense(amounts + 0j), b, factor) ** 2

        with ti.ad.Tape(self.loss, **options) as tape:
            run()
        assert self.loss[None] == pytest.approx(loss_of().real, rel=1e-10)
        gradient = complex_step(loss_of, AMOUNTS)
        assert_values(self.amounts.grad, gradient, 1e-9)
        assert_values(self.b.grad, complex_step(lambda b: loss_of(b=b), LOAD), 1e-9)
        assert self.factor.grad[None] == pytest.approx(complex_step(lambda c: loss_of(factor=c), 0.3), rel=1e-9)
        self.loss[None] = 0
        with ti.ad.FwdMode(self.loss, self.amounts, AMOUNTS):
            run()
        assert self.loss.dual[None] == pytest.approx(gradient @ AMOUNTS, rel=1e-9)
        return tape


def solve(matrix, b, kind="LU"):
    if kind == "CG":
        x, converged = ti.linalg.SparseCG(matrix, b, atol=1e-14).solve()
        assert converged
        return x
    solver = ti.linalg.SparseSolver(matrix.dtype, kind)
    solver.compute(matrix)
    assert solver.info()
    return solver.solve(b)


def test_arithmetic_has_its_derivatives(device):
    other = np.triu(uniform((N, N)), 2)

    def program(a, b, c):
        sum_ = c * a - a.transpose() * 2 + sparse(other)
        sum_ += a * a.transpose() * a
        sum_ -= -(a @ sum_) * np.float64(0.1)
        sum_[0, 5], sum_[1, 1] = c**2, a[2, 2]
        return sum_ @ b

    def model(a, b, c):
        sum_ = c * a - a.T * 2 + other + a * a.T * a
        sum_ += a @ sum_ * 0.1
        sum_[0, 5], sum_[1, 1] = c**2, a[2, 2]
        return sum_ @ b

    Scene().check(program, model)


@pytest.mark.parametrize("kind", ["LLT", "LDLT", "LU", "CG"])
def test_a_solve_has_its_derivatives(device, kind):
    def mirror(a):
        return a if kind in ("LU", "CG") else np.tril(a) + np.tril(a, -1).T

    share = 1 if kind == "CG" else 0.25
    Scene().check(
        lambda a, b, c: solve(c * (a + share * a.transpose()), b, kind),
        lambda a, b, c: np.linalg.solve(mirror(c * (a + share * a.T)), b),
    )


def test_one_solver_with_new_factors_at_each_step_under_a_memory_limit(machine_code):
    scene, steps = Scene(), 40
    solver = ti.linalg.SparseSolver(ti.f64, "LU")
    state = ti.ndarray(float, N, needs_grad=True)

    def program(a, b, c):
        state.copy_from(b)
        for step in range(steps):
            solver.factorize(a * c + scene.build() * (0.1 / (step + 1)))
            state.copy_from(solver.solve(state))
        return state

    def model(a, b, c):
        for step in range(steps):
            b = np.linalg.solve(a * c + a * (0.1 / (step + 1)), b)
        return b

    limit = scene.check(program, model).peak_bytes // 2
    assert scene.check(program, model, memory_limit=limit).peak_bytes <= limit


def test_a_solver_keeps_the_matrix_that_it_factorized(machine_code):
    def program(a, b, c):
        solver = ti.linalg.SparseSolver(ti.f64, "LU")
        solver.compute(a)
        a[0, 0] = 100.0
        a += a
        return (c * a) @ solver.solve(b)

    def model(a, b, c):
        x = np.linalg.solve(a, b)
        a[0, 0] = 100
        return 2 * c * a @ x

    Scene().check(program, model)


def test_what_would_be_a_numpy_array_keeps_its_derivative(machine_code):
    b, x, loss = field_of(LOAD), field_of(np.zeros(N)), field_of(0.0)
    matrix, inverse = sparse(dense(AMOUNTS)), np.linalg.inv(dense(AMOUNTS))
    assert type(solve(matrix, b)) is np.ndarray
    with ti.ad.Tape(loss):
        solution = solve(matrix, b)
        x.from_numpy(solution)
        solution *= 2
        loss[None] = x[0] + solution[-1] + (WEIGHTS * solution).sum() + solve(matrix, solution + 1)[:2][1]
    assert_values(b.grad, inverse[0] + 2 * (inverse[-1] + WEIGHTS @ inverse + (inverse @ inverse)[1]))
    np.testing.assert_allclose(solution, 2 * inverse @ LOAD)
    with pytest.raises(pullback.GradientError, match="to_numpy"), ti.ad.Tape(loss):
        x.from_numpy(np.asarray(solve(matrix, b)))
        loss[None] = x[0]


def test_vectors_of_any_shape_and_triplets_with_derivatives(machine_code):
    triplets, loss = ti.Vector.ndarray(3, float, len(PLACES), needs_grad=True), field_of(0.0)
    b = ti.Vector.field(2, float, N // 2, offset=-1, needs_grad=True)
    triplets.from_numpy(np.c_[PLACES, AMOUNTS]), b.from_numpy(LOAD.reshape(-1, 2))
    with ti.ad.Tape(loss):
        matrix = ti.linalg.SparseMatrix(N, dtype=ti.f64)
        matrix.build_from_ndarray(triplets)
        loss[None] = (matrix @ b)[2]
    assert_values(b.grad, dense(AMOUNTS)[2].reshape(-1, 2))
    assert_values(triplets.grad, np.c_[0 * PLACES, (PLACES[:, 0] == 2) * LOAD[PLACES[:, 1]]])


def test_tensors_inside_differentiable(machine_code):
    torch = pytest.importorskip("torch")
    from pullback.torch import differentiable

    scene, x = Scene(), ti.field(float, N)

    @differentiable
    def layer(amounts, b):
        scene.amounts.from_torch(amounts)
        matrix = scene.build()
        scene.b.from_torch(b)
        first = solve(matrix, scene.b.to_torch())
        x.from_torch(first)
        return solve(matrix, x), solve(matrix + matrix.transpose(), matrix @ scene.b.to_torch().view(2, 3), "CG")

    assert torch.autograd.gradcheck(layer, [torch.tensor(each, requires_grad=True) for each in (AMOUNTS, LOAD)])


def ring(dtype):
    links = uniform(40).astype(dtype._numpy)
    return np.diag(links + np.roll(links, 1)) - np.roll(np.diag(links), 1, 0) - np.roll(np.diag(links), 1, 1)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("kind", ["LLT", "LDLT", "LU"])
def test_a_matrix_that_is_singular_but_for_rounding_is_reported(machine_code, kind, dtype):
    solver, loss = ti.linalg.SparseSolver(dtype, kind), field_of(0.0)
    for matrix in np.diag([1.0, 0.0, 1.0]), np.ones((2, 2)), ring(dtype):
        solver.compute(sparse(matrix, dtype))
        assert not solver.info()
    load = ring(dtype) @ uniform(40, 1)
    with one_warning("singular"):
        x = solver.solve(load)  # here
    if kind != "LU":
        np.testing.assert_allclose(ring(dtype) @ x, load, atol=1e-5)
    with refused(pullback.GradientError, "singular"), ti.ad.Tape(loss):
        solver.solve(load)  # here


@pytest.mark.parametrize(
    ("kind", "matrix", "text"),
    [
        ("LLT", [[1, 2], [2, 1]], "not positive definite"),
        ("LDLT", [[1e-13, 1], [1, 1e-13]], "unstable"),
        ("LU", [[1, np.nan], [0, 1]], "NaN"),
    ],
)
def test_a_matrix_that_does_not_suit_its_solver_is_reported(machine_code, kind, matrix, text):
    solver = ti.linalg.SparseSolver(ti.f64, kind)
    solver.compute(sparse(np.array(matrix)))
    with one_warning(text):
        solver.solve(np.ones(2))  # here


def test_scales_and_penalties_are_no_ill_conditioning(machine_code):
    matrix = ring(ti.f32).astype(float)
    matrix[0, 0] = 1e30
    scales = 10.0 ** np.linspace(-4, 3, 40)
    for kind, scaled in ("LLT", matrix * np.outer(scales, scales)), ("LU", matrix * scales[:, None]):
        x = solve(sparse(scaled, ti.f32), scaled[:, 1:] @ np.ones(39), kind)
        assert x.dtype == np.float32
        assert np.isfinite(x).all()


def test_conjugate_gradients_go_on_from_where_they_stopped(machine_code):
    matrix = dense(AMOUNTS) + dense(AMOUNTS).T
    solver = ti.linalg.SparseCG(sparse(matrix), 1e-12 * LOAD, np.zeros(N), max_iter=4, atol=1e-7)
    with one_warning("did not converge"):
        assert not solver.solve()[1]  # here
    x, converged = solver.solve()
    assert converged
    np.testing.assert_allclose(matrix @ x, 1e-12 * LOAD, rtol=1e-6)


def test_a_builder_shows_its_triplets_and_a_matrix_its_entries(interpreter, capsys, tmp_path):
    builder = ti.linalg.SparseMatrixBuilder(2, 3, 4)
    fill(builder, np.array([[1, 0], [0, 2]]), field_of([-1.125, 30], ti.f32))
    builder.print_triplets()
    assert capsys.readouterr().out.splitlines()[:2] == ["n=2, m=3, num_triplets=4 (max=4)", "[1, 0] = -2.25"]
    matrix = builder.build()
    assert str(matrix) == "[     0,      0,     30]\n[-1.125,      0,      0]"
    matrix.mmwrite(tmp_path / "a.mtx")
    assert (tmp_path / "a.mtx").read_text().splitlines()[2:] == ["2 3 2", "2 1 -1.125", "1 3 30.0"]
    empty = builder.build()
    assert not entries(empty @ matrix.transpose()).any()
    np.testing.assert_array_equal(entries(matrix + empty), entries(matrix))


def test_mistakes_are_named_and_the_next_call_works(interpreter):
    builder, amounts = ti.linalg.SparseMatrixBuilder(2, 2, 2), field_of([1.0], ti.f32)

    @ti.kernel
    def add(builder: ti.types.sparse_matrix_builder(), row: int):
        builder[row, 0] += 1  # here

    @ti.kernel
    def store(builder: ti.types.sparse_matrix_builder()):
        builder[0, 0] = 1  # here

    with refused(ti.TaichiSyntaxError, "can only be added to"):
        store(builder)
    with refused(pullback.Error, "entry [2, 0] is outside a sparse matrix of 2 x 2"):
        add(builder, 2)
    fill(builder, np.zeros((1, 2), int), amounts)
    with refused(pullback.Error, "max_num_triplets, which is 2"):
        add(builder, 0)
    with pytest.raises(IndexError, match="dropped them all"):
        builder.build()
    add(builder, 1)
    matrix, wide = builder.build(), ti.linalg.SparseMatrix(2, 3)
    np.testing.assert_array_equal(entries(matrix), [[0, 0], [1, 0]])
    for mistake, text in [
        (lambda: matrix + wide, "2 x 2 and 2 x 3 do not fit"),
        (lambda: wide @ matrix, "2 x 3 and 2 x 2 do not fit"),
        (lambda: matrix - ti.linalg.SparseMatrix(2, dtype=ti.f64), "hold f32 and f64"),
        (lambda: matrix @ np.ones(3), "has 3 numbers but the matrix needs 2"),
        (lambda: matrix[0, -1], "outside a sparse matrix"),
        (lambda: ti.linalg.SparseMatrix(0), "n is 0"),
        (lambda: ti.linalg.SparseSolver().compute(wide), "must be square"),
        (lambda: ti.linalg.SparseSolver(ti.f64).compute(matrix), "its dtype is f64"),
        (lambda: ti.linalg.SparseSolver().solve(np.ones(2)), "no factors yet"),
        (lambda: ti.linalg.SparseSolver(solver_type="QR"), "must be one of LLT, LDLT, LU"),
        (lambda: (ti.init(), matrix.transpose()), "before the last ti.init"),
    ]:
        with pytest.raises(pullback.Error, match=text):
            mistake()


def test_a_write_to_a_solution_reaches_its_views_and_one_to_a_view_is_refused(machine_code):
    scene, load, out = Scene(), field_of(LOAD), ti.ndarray(float, N, needs_grad=True)
    with ti.ad.Tape(scene.loss):
        x = solve(scene.build(), load)
        rows = x.reshape(2, 3)
        with pytest.raises(ValueError, match="read-only"):
            rows[0] = 0
        x[[0, 4]] = 0
        x[1] = 0.3
        x *= 2
        out.from_numpy(rows.ravel() + x.astype(np.float64))
        measure(scene.loss, out, WEIGHTS)

    def loss_of(amounts):
        x = np.linalg.solve(dense(amounts), LOAD)
        x[[0, 1, 4]] = 0, 0.3, 0
        return WEIGHTS @ (4 * x) ** 2

    assert scene.loss[None] == pytest.approx(loss_of(AMOUNTS))
    assert_values(scene.amounts.grad, complex_step(loss_of, AMOUNTS), 1e-9)
