"""Matrix-free solves and `custom_root`, against dense solves in NumPy."""

import gc

import numpy as np
import pytest
from support import assert_values, assert_zero, complex_step, field_of, one_warning, refused, uniform

import pullback
import pullback.taichi as ti

N = 9
WEIGHTS = np.cos(np.arange(N)) + 0.3
CG, BICGSTAB = ti.linalg.MatrixFreeCG, ti.linalg.MatrixFreeBICGSTAB


@ti.data_oriented
class Rod:
    """(diag(k^2 + 2) - below * L - above * U) x = b, with a loss that is not linear in x."""

    def __init__(self, below=1.0, above=1.0, dtype=ti.f64):
        self.below, self.above = below, above
        self.stiffness, self.load = uniform(N, 1), uniform(N, 2, -1, 1)
        self.k, self.b = field_of(self.stiffness, dtype), field_of(self.load, dtype)
        self.x, self.loss = field_of(np.zeros(N), dtype), field_of(0.0, dtype)
        self.operator = ti.linalg.LinearOperator(self.apply)

    @ti.kernel
    def apply(self, v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = (self.k[i] ** 2 + 2) * v[i]
            if i > 0:
                out[i] -= self.below * v[i - 1]
            if i < N - 1:
                out[i] -= self.above * v[i + 1]

    @ti.kernel
    def measure(self):
        for i in self.x:
            self.loss[None] += (ti.cos(i) + 0.3) * self.x[i] ** 2

    @ti.kernel
    def feed_back(self):
        for i in self.x:
            self.b[i] = ti.sin(self.x[i]) + 0.5
            self.k[i] += 0.1 * self.x[i]

    def run(self, solve=CG, steps=1, tol=1e-13):
        for step in range(steps):
            if step:
                self.feed_back()
            assert solve(self.operator, self.b, self.x, tol=tol)
        self.measure()

    def matrix(self, k):
        return np.diag(k**2 + 2) - self.below * np.eye(N, k=-1) - self.above * np.eye(N, k=1)

    def model(self, k, b, steps=1):
        for _ in range(steps):
            x = np.linalg.solve(self.matrix(k), b)
            b, k = np.sin(x) + 0.5, k + 0.1 * x
        return WEIGHTS @ x**2

    def gradients(self, steps=1):
        return (
            complex_step(lambda k: self.model(k, self.load, steps), self.stiffness),
            complex_step(lambda b: self.model(self.stiffness, b, steps), self.load),
        )

    def check(self, steps=1, tolerance=1e-10):
        for field, expected in zip((self.k, self.b), self.gradients(steps), strict=True):
            assert_values(field.grad, expected, tolerance)


@pytest.mark.parametrize(("solve", "above"), [(CG, 1.0), (BICGSTAB, 0.2), (CG, 0.9)])
def test_a_tape_gives_the_gradient_of_the_solution(device, solve, above):
    rod = Rod(above=above)
    with ti.ad.Tape(rod.loss):
        rod.run(solve, steps=3)
    assert rod.loss[None] == pytest.approx(rod.model(rod.stiffness, rod.load, 3), rel=1e-11)
    rod.check(3)


@pytest.mark.parametrize(("solve", "above"), [(CG, 1.0), (BICGSTAB, 0.2), (CG, 0.9)])
def test_forward_mode_gives_the_same(device, solve, above):
    rod, direction = Rod(above=above), uniform(N, 5)
    for which, parameter in enumerate((rod.k, rod.b)):
        rod.k.from_numpy(rod.stiffness), rod.b.from_numpy(rod.load), rod.loss.fill(0)
        with ti.ad.FwdMode(rod.loss, parameter, direction):
            rod.run(solve, steps=2)
        assert rod.loss.dual[None] == pytest.approx(rod.gradients(2)[which] @ direction, rel=1e-10)


def test_the_solution_has_a_gradient_and_the_guess_has_none(machine_code, retain_grad):
    rod = Rod()
    rod.x.from_numpy(np.linalg.solve(rod.matrix(rod.stiffness), rod.load))
    with ti.ad.Tape(rod.loss, retain_grad=retain_grad):
        rod.run()
    rod.check()
    assert_values(rod.x.grad, 2 * WEIGHTS * rod.x.to_numpy()) if retain_grad else assert_zero(rod.x.grad)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_an_adjoint_of_any_size_is_as_accurate_in_single_precision(machine_code, size):
    rod = Rod(dtype=ti.f32)
    with ti.ad.Tape(rod.loss):
        rod.run(tol=1e-9)
        rod.loss[None] *= size
    assert_values(rod.b.grad, size * rod.gradients()[1], 1e-5)


def test_rows_that_pin_unknowns_make_an_operator_that_only_the_adjoint_finds_unsymmetric(machine_code):
    b, x, loss = field_of(np.r_[0, uniform(N - 2), 0]), field_of(np.zeros(N)), field_of(0.0)

    @ti.kernel
    def apply(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = v[i] if i == 0 or i == N - 1 else 20 * (2 * v[i] - v[i - 1] - v[i + 1])

    with ti.ad.Tape(loss):
        assert CG(ti.linalg.LinearOperator(apply), b, x, tol=1e-12)
        loss[None] = x[2]
    matrix = 20 * (2 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1))
    matrix[[0, -1]] = np.eye(N)[[0, -1]]
    assert_values(b.grad, np.linalg.inv(matrix)[2], 1e-9)


def test_checkpoints_give_the_same_gradient(device):
    rod, steps = Rod(), 100
    with ti.ad.Tape(rod.loss) as whole:
        rod.run(steps=steps, tol=1e-11)
    rod = Rod()
    with ti.ad.Tape(rod.loss, memory_limit=whole.peak_bytes // 2) as tape:
        rod.run(steps=steps, tol=1e-11)
    assert tape.peak_bytes <= whole.peak_bytes // 2
    assert_values(rod.k.grad, rod.gradients(steps)[0], 1e-8)


def test_memory_does_not_grow_with_the_iterations(machine_code):
    peaks = []
    for tol in (1e-1, 1e-14):
        rod = Rod()
        with ti.ad.Tape(rod.loss) as tape:
            rod.run(steps=3, tol=tol)
        peaks.append(tape.peak_bytes)
    assert peaks[0] == peaks[1] > 0


def test_vectors_on_a_grid_with_an_offset_and_an_operator_of_several_steps(device):
    shape, count = (3, 4), 24
    x, b = (ti.Vector.field(2, float, shape, offset=(-1, 2), needs_grad=True) for _ in range(2))
    between = ti.field(float, shape, offset=(-1, 2), needs_grad=True)
    shift, loss, load = field_of(0.7), field_of(0.0), uniform((*shape, 2))

    @ti.kernel
    def gather(v: ti.template()):
        for i, j in v:
            between[i, j] += v[i, j].x + 2 * v[i, (j - 1) % 4 + 2].y

    @ti.kernel
    def scatter(v: ti.template(), out: ti.template(), weight: float):
        for i, j in v:
            out[i, j] += weight * v[i, j] + ti.Vector([between[i, j], 0])
            out[i, (j - 1) % 4 + 2].y += 2 * between[i, j]

    def apply(v, out):
        between.fill(0)
        gather(v)
        scatter(v, out, shift[None] ** 2)

    def model(shift, load):
        unit = np.eye(count).reshape(count, *shape, 2)
        rows = (unit[..., 0] + 2 * np.roll(unit[..., 1], -1, axis=2)).reshape(count, -1)
        return np.linalg.solve(rows @ rows.T + shift**2 * np.eye(count), load.ravel())[11]

    b.from_numpy(load)
    with ti.ad.Tape(loss):
        assert CG(ti.linalg.LinearOperator(apply), b, x, tol=1e-13)
        loss[None] = x[0, 3].y
    assert loss[None] == pytest.approx(model(0.7, load), rel=1e-11)
    assert_values(shift.grad, complex_step(lambda s: model(s, load), 0.7))
    assert_values(b.grad, complex_step(lambda each: model(0.7, each), load))


def test_ndarrays_and_a_numpy_array_that_changes_afterwards(machine_code):
    x, b, loss, diagonal = ti.ndarray(float, N, True), ti.ndarray(float, N, True), field_of(0.0), uniform(N)

    @ti.kernel
    def apply(v: ti.types.ndarray(), out: ti.types.ndarray(), entries: ti.types.ndarray()):
        for i in v:
            out[i] = entries[i] * v[i]

    b.fill(1)
    with ti.ad.Tape(loss):
        BICGSTAB(ti.linalg.LinearOperator(lambda v, out: apply(v, out, diagonal)), b, x, tol=1e-13)
        diagonal[:] = 5
        loss[None] = x[1] + x[4]
    assert_values(b.grad, np.isin(np.arange(N), (1, 4)) / uniform(N))


def test_one_component_of_a_field_is_solved_for_and_the_other_keeps_its_gradient(machine_code):
    rod, pairs = Rod(), ti.Vector.field(2, float, N, needs_grad=True)
    with ti.ad.Tape(rod.loss, retain_grad=False):
        CG(rod.operator, rod.b, pairs.get_scalar_field(1), tol=1e-13)
        rod.loss[None] = pairs[3].sum()
    assert_values(rod.b.grad, np.linalg.inv(rod.matrix(rod.stiffness))[3])
    assert_values(pairs.grad, np.outer(np.eye(N)[3], [1, 0]))


def test_a_solve_may_be_part_of_a_custom_gradient_or_have_none(machine_code):
    rod = Rod()
    adjoint = field_of(np.zeros(N), needs_grad=False)

    @ti.ad.grad_replaced
    def solve(*arguments, **options):
        return CG(*arguments, **options)

    @ti.ad.grad_for(solve)
    def solve_adjoint(operator, b, x, tol):
        CG(operator, x.grad, adjoint, tol=tol)
        b.grad.from_numpy(2 * adjoint.to_numpy())

    with ti.ad.Tape(rod.loss):
        rod.run(solve)
    assert_values(rod.b.grad, 2 * rod.gradients()[1])
    with ti.ad.Tape(rod.loss):
        rod.run(ti.ad.no_grad(CG))
    assert_zero(rod.b.grad)


def test_both_kinds_of_gradient_check_pass(machine_code):
    rod = Rod(above=0.5)
    assert ti.ad.gradcheck(lambda: rod.run(BICGSTAB, steps=2), rod.loss, [rod.k, rod.b])
    with ti.ad.Tape(rod.loss, grad_check=[rod.k, rod.b]) as tape:
        rod.run(BICGSTAB)
    assert tape.explain(rod.k).reaches_loss


def test_outside_a_mode_an_operator_may_do_anything(machine_code, capsys):
    rod = Rod()
    matrix = rod.matrix(rod.stiffness)
    operator = ti.linalg.LinearOperator(lambda v, out: out.from_numpy(matrix @ v.to_numpy()))
    assert CG(operator, rod.b, rod.x, tol=1e-13, quiet=False) is True
    assert_values(rod.x, np.linalg.solve(matrix, rod.load))
    assert "MatrixFreeCG converged in" in capsys.readouterr().out
    with refused(pullback.Unsupported, "reads the operand of a solve in Python"), ti.ad.Tape(rod.loss):
        CG(operator, rod.b, rod.x)  # here


@pytest.mark.parametrize("solve", [CG, BICGSTAB])
def test_too_few_iterations_warn_and_under_a_mode_are_an_error(machine_code, solve):
    rod = Rod()
    with one_warning("did not converge"):
        assert solve(rod.operator, rod.b, rod.x, maxiter=1) is False  # here
    rod.x.fill(0)
    for mode in ti.ad.Tape(rod.loss), ti.ad.FwdMode(rod.loss, rod.b, np.ones(N)):
        with refused(pullback.GradientError, "did not converge"), mode:
            solve(rod.operator, rod.b, rod.x, maxiter=1)  # here
        assert_zero(rod.x)
    with ti.ad.Tape(rod.loss):
        rod.run(solve)
    rod.check()


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
def test_a_singular_operator_has_a_gradient_only_where_the_loss_ignores_its_null_space(machine_code, dtype):
    load = np.sin(2 * np.pi * np.arange(N) / N)
    b, x, loss = (field_of(values, dtype) for values in (load, np.zeros(N), 0.0))

    @ti.kernel
    def apply(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = 2 * v[i] - v[(i + 1) % N] - v[(i - 1) % N]

    ring = ti.linalg.LinearOperator(apply)
    with ti.ad.Tape(loss):
        CG(ring, b, x)
        loss[None] = x[1] - x[5]
    inverse = np.linalg.pinv(2 * np.eye(N) - np.roll(np.eye(N), 1, 0) - np.roll(np.eye(N), -1, 0))
    assert_values(b.grad, inverse[1] - inverse[5], 1e-5)
    with refused(pullback.GradientError, "the operator is singular"), ti.ad.Tape(loss):
        CG(ring, b, x)  # here
        loss[None] = x[1]
    b.from_numpy(load + 1)
    with one_warning("did not converge"):
        assert not CG(ring, b, x)  # here


def test_a_solution_without_needs_grad_is_an_error_only_if_a_gradient_would_pass(machine_code):
    rod, plain = Rod(), ti.field(float, N, name="plain")
    with refused(pullback.GradientError, "plain was created without needs_grad"), ti.ad.Tape(rod.loss):
        CG(rod.operator, rod.b, plain)  # here
        rod.loss[None] = plain[0]

    @ti.kernel
    def double(v: ti.template(), out: ti.template()):
        for i in v:
            out[i] = 2 * v[i]

    with ti.ad.Tape(rod.loss):
        CG(ti.linalg.LinearOperator(double), field_of(np.ones(N), needs_grad=None), plain)
        rod.loss[None] = plain[0] * rod.k[0]
    assert rod.k.grad[0] == pytest.approx(0.5)


def test_bad_arguments_are_named(interpreter):
    operator, x = ti.linalg.LinearOperator(print), ti.field(float, 3)
    for arguments, text in [
        ((print, x, x), "must be a ti.linalg.LinearOperator"),
        ((operator, np.ones(3), x), "b is of type ndarray"),
        ((operator, ti.field(int, 3), x), "the dtype of b is i32"),
        ((operator, ti.field(ti.f64, 3), x), "b holds f64 and x holds f32"),
        ((operator, ti.field(float, 4), x), "have shapes (4,) and (3,)"),
        ((operator, x, x, -1.0), "tol is -1.0"),
        ((operator, x, x, 1e-3, 2.5), "maxiter is 2.5"),
    ]:
        with pytest.raises((TypeError, ValueError)) as caught:
            CG(*arguments)
        assert text in str(caught.value)


def test_a_solve_keeps_no_field_alive(machine_code):
    rod = Rod()
    with ti.ad.Tape(rod.loss):
        rod.run()
    del rod
    gc.collect()
    assert not any("of a solve" in storage.name for storage in ti._base._state.context().storages)


class Cubic(Rod):
    """A x + x^3 = b, by Newton's method with a linear solve in each iteration."""

    def __init__(self, above=1.0):
        super().__init__(above=above)
        self.r, self.step, self.product = (ti.field(float, N, name=name) for name in ("r", "step", "product"))
        self.iterations = ti.field(int, ())

    @ti.kernel
    def add_cube(self, x: ti.template(), r: ti.template()):
        for i in x:
            r[i] += x[i] ** 3 - self.b[i]

    def residual(self, x, r):
        self.apply(x, r)
        self.add_cube(x, r)

    @ti.kernel
    def add_slope(self, v: ti.template(), out: ti.template()):
        for i in v:
            out[i] += 3 * self.x[i] ** 2 * v[i]

    def jacobian(self, v, out):
        self.apply(v, out)
        self.add_slope(v, out)

    def newton(self, iterations=6):
        for _ in range(iterations):
            self.residual(self.x, self.r)
            self.step.fill(0)
            BICGSTAB(ti.linalg.LinearOperator(self.jacobian), self.r, self.step, tol=1e-15)
            self.x.from_numpy(self.x.to_numpy() - self.step.to_numpy())
            self.iterations[None] += 1

    def run(self, solver=None, steps=1):
        super().run(lambda *_, tol: ti.linalg.custom_root(self.residual, self.x, solver or self.newton, 1e-12), steps)

    def model(self, k, b, steps=1):
        for _ in range(steps):
            x = 0 * k * b
            for _ in range(20):
                x = x - np.linalg.solve(self.matrix(k) + np.diag(3 * x**2), self.matrix(k) @ x + x**3 - b)
            b, k = np.sin(x) + 0.5, k + 0.1 * x
        return WEIGHTS @ x**2


@pytest.mark.parametrize("above", [1.0, -0.5])
def test_a_root_that_the_users_solver_finds(device, above):
    cubic = Cubic(above)
    with ti.ad.Tape(cubic.loss):
        cubic.run(steps=2)
    cubic.check(2)
    assert cubic.iterations[None] == 12
    cubic.k.from_numpy(cubic.stiffness), cubic.b.from_numpy(cubic.load), cubic.loss.fill(0)
    with ti.ad.FwdMode(cubic.loss, cubic.k, WEIGHTS):
        cubic.run()
    assert cubic.loss.dual[None] == pytest.approx(cubic.gradients()[0] @ WEIGHTS, rel=1e-10)


def test_a_root_that_was_found_before_and_one_under_a_memory_limit(machine_code):
    cubic = Cubic()
    cubic.newton()
    with ti.ad.Tape(cubic.loss):
        ti.linalg.custom_root(cubic.residual, cubic.x, tol=1e-12)
        cubic.measure()
    cubic.check()
    with ti.ad.Tape(cubic.loss) as whole:
        cubic.run(steps=80)
    cubic = Cubic()
    with ti.ad.Tape(cubic.loss, memory_limit=whole.peak_bytes * 3 // 4):
        cubic.run(steps=80)
    assert_values(cubic.k.grad, cubic.gradients(80)[0], 1e-8)


def test_the_memory_of_a_root_does_not_grow_with_its_iterations(machine_code):
    peaks = []
    for iterations in (6, 30):
        cubic = Cubic()
        with ti.ad.Tape(cubic.loss) as tape:
            cubic.run(lambda: cubic.newton(iterations), steps=3)  # noqa: B023
        peaks.append(tape.peak_bytes)
    assert peaks[0] == peaks[1] > 0


def test_what_is_no_root_or_is_only_the_solvers_scratch_is_refused(machine_code):
    cubic = Cubic()
    with one_warning("the solver did not converge"):
        assert not ti.linalg.custom_root(cubic.residual, cubic.x)  # here
    with refused(pullback.GradientError, "the solver did not converge"), ti.ad.Tape(cubic.loss):
        ti.linalg.custom_root(cubic.residual, cubic.x, lambda: cubic.newton(1))  # here
    with refused(pullback.GradientError, "what the solver of custom_root left in step"), ti.ad.Tape(cubic.loss):
        ti.linalg.custom_root(cubic.residual, cubic.x, cubic.newton)  # here
        cubic.loss[None] = cubic.step[0]


def test_a_rotation_that_defeats_both_krylov_methods_still_has_its_gradient(machine_code):
    x, p, stress, loss = field_of([2.0, -1.0]), field_of([1.0, 2.0]), field_of(0.0), field_of(0.0)

    @ti.kernel
    def residual(x: ti.template(), r: ti.template()):
        r[0], r[1] = x[1] + p[0], p[1] - x[0]
        stress[None] = x[0] * p[1]

    with ti.ad.Tape(loss):
        ti.linalg.custom_root(residual, x, tol=1e-13)
        loss[None] = 3 * x[1] + stress[None]
    assert_values(p.grad, [-3, 4])


def test_inside_differentiable(machine_code):
    torch = pytest.importorskip("torch")
    from pullback.torch import differentiable

    rod = Rod(above=0.5)
    x = ti.field(float, N)

    @differentiable
    def solve(k, b):
        rod.k.from_torch(k), rod.b.from_torch(b)
        BICGSTAB(rod.operator, rod.b, x, tol=1e-13)
        with torch.no_grad():
            BICGSTAB(rod.operator, rod.b, rod.x, tol=1e-13)
        return x.to_torch() + 0 * rod.x.to_torch()

    inputs = [torch.tensor(values, requires_grad=True) for values in (rod.stiffness, rod.load)]
    first, _ = solve(*inputs), solve(2 * inputs[0], inputs[1])
    (torch.tensor(WEIGHTS) @ first**2).backward()
    for tensor, expected in zip(inputs, rod.gradients(), strict=True):
        np.testing.assert_allclose(tensor.grad, expected, rtol=1e-9)


@ti.data_oriented
class Dense:
    """Any matrix, with a loss that is linear in the solution."""

    def __init__(self, matrix, load, dtype):
        self.matrix, self.b = field_of(matrix, dtype), field_of(load, dtype)
        self.x, self.loss = field_of(np.zeros(N), dtype), field_of(0.0, dtype)

    @ti.kernel
    def apply(self, v: ti.template(), out: ti.template()):
        for i, j in self.matrix:
            out[i] += self.matrix[i, j] * v[j]

    def run(self, solve):
        assert solve(ti.linalg.LinearOperator(self.apply), self.b, self.x)
        self.loss[None] = sum(weight * self.x[i] for i, weight in enumerate(WEIGHTS.tolist()))


LAPLACIAN = 2 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1)


@pytest.mark.parametrize(("dtype", "penalty", "tolerance"), [(ti.f32, 1e8, 1e-3), (ti.f64, 1e12, 1e-4)])
@pytest.mark.parametrize("wall", [0, 0.7])
def test_a_penalty_does_not_hide_the_other_unknowns(machine_code, dtype, penalty, tolerance, wall):
    springs = penalty * np.r_[1, np.zeros(N - 2), 3]
    matrix, load = LAPLACIAN + np.diag(springs), 0.1 + wall * springs
    system, adjoint = Dense(matrix, load, dtype), np.linalg.solve(matrix, WEIGHTS)
    with ti.ad.FwdMode(system.loss, system.b, springs):
        system.run(CG)
    np.testing.assert_allclose(system.x.to_numpy(), np.linalg.solve(matrix, load), tolerance)
    assert system.loss.dual[None] == pytest.approx(adjoint @ springs, tolerance)
    with ti.ad.Tape(system.loss):
        system.run(CG)
    np.testing.assert_allclose(system.b.grad.to_numpy(), adjoint, 10 * tolerance)


@pytest.mark.parametrize("solve", [CG, BICGSTAB])
def test_fixed_rows_beside_stiff_ones_in_single_precision(machine_code, solve):
    is_fixed = np.isin(np.arange(N), [0, N - 1])
    matrix = np.where(is_fixed[:, None], np.eye(N), 1e7 * LAPLACIAN)
    system = Dense(matrix, 1e7 * ~is_fixed, ti.f32)
    with ti.ad.Tape(system.loss):
        system.run(solve)
    np.testing.assert_allclose(system.b.grad.to_numpy(), np.linalg.solve(matrix.T, WEIGHTS), 1e-3)


def test_an_operator_may_copy_fields_and_skip_zeros(machine_code):
    b, x, loss, scratch = field_of(np.zeros(N)), field_of(np.zeros(N)), field_of(0.0), ti.field(float, N)

    @ti.kernel
    def scatter(out: ti.template()):
        for i in scratch:
            out[i] += 2 * scratch[i]
            if scratch[i] != 0:
                for j in range(N):
                    out[j] += scratch[i]

    with ti.ad.Tape(loss):
        CG(ti.linalg.LinearOperator(lambda v, out: (scratch.copy_from(v), scatter(out))), b, x, tol=1e-12)
        loss[None] = x[0]
    assert_values(b.grad, np.linalg.inv(2 * np.eye(N) + 1)[0], 1e-10)


def test_an_operator_with_a_custom_gradient_is_refused(machine_code):
    rod = Rod()
    custom = ti.ad.grad_replaced(lambda v, out: rod.apply(v, out))
    with pytest.raises(pullback.Unsupported, match="which has a custom gradient"), ti.ad.Tape(rod.loss):
        CG(ti.linalg.LinearOperator(custom), rod.b, rod.x)


def test_a_number_that_a_solver_has_read_cannot_reach_the_loss(machine_code):
    rod, kept = Cubic(), []

    def solver():
        kept.append(1.2345 / rod.k[0])
        rod.newton()

    with pytest.raises(pullback.GradientError, match="what the solver of custom_root has read"), ti.ad.Tape(rod.loss):
        rod.run(solver)
        rod.loss[None] += kept[0]
