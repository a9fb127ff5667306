"""Second and third derivatives through solves, against finite differences of exact ones of lower order."""

import numpy as np
import pytest
import test_sparse_matrices as sparse
from support import ROOT, assert_values, central_differences, complex_step, field_of, run_python, uniform, use_engine
from test_solves import BICGSTAB, CG, Cubic, N, Rod

import pullback
import pullback.taichi as ti

DIRECTION = uniform(N, 7, -1, 1)


@ti.kernel
def weigh(values: ti.template(), weights: ti.types.ndarray(), out: ti.template()):
    for i in values:
        out[None] += weights[i] * values[i]


def product_by_differences(loss, point, direction, step=1e-5):
    ahead, behind = (complex_step(loss, point + h * direction) for h in (step, -step))
    return (ahead - behind) / (2 * step)


def forward_over_reverse(run, loss, parameter, direction, **options):
    with ti.ad.FwdMode(loss, parameter, direction), ti.ad.Tape(loss, **options):
        run()
    return parameter.grad.dual


def reverse_over_reverse(run, loss, parameter, direction, **options):
    slope = field_of(0.0)
    with ti.ad.Tape(slope, **options):
        with ti.ad.Tape(loss):
            run()
        weigh(parameter.grad, direction, slope)
    return parameter.grad


def reverse_over_forward(run, loss, parameter, direction, **options):
    slope = field_of(0.0)
    with ti.ad.Tape(slope, **options):
        with ti.ad.FwdMode(loss, parameter, direction):
            run()
        slope[None] = loss.dual[None]
    return parameter.grad


NESTINGS = [forward_over_reverse, reverse_over_reverse, reverse_over_forward]


def check_rod(nesting, rod, solve, steps=2, **options):
    product = nesting(lambda: rod.run(solve, steps), rod.loss, rod.k, DIRECTION, **options)
    assert_values(
        product, product_by_differences(lambda k: rod.model(k, rod.load, steps), rod.stiffness, DIRECTION), 1e-7
    )


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_hessian_vector_product_through_implicit_steps(machine_code, nesting):
    check_rod(nesting, Rod(), CG)
    check_rod(nesting, Rod(above=0.3), BICGSTAB)
    check_rod(nesting, Cubic(above=0.3), None)


@pytest.mark.parametrize("nesting", [forward_over_reverse, reverse_over_forward])
def test_under_a_memory_limit(machine_code, nesting):
    check_rod(nesting, Rod(), CG, steps=40, memory_limit=30_000)


def test_on_a_gpu(monkeypatch):
    use_engine(monkeypatch, "cuda")
    ti.init(default_fp=ti.f64)
    check_rod(forward_over_reverse, Rod(), CG, steps=1)


@pytest.mark.parametrize("kind", ["LU", "CG"])
def test_through_a_sparse_matrix(machine_code, kind):
    scene, direction = sparse.Scene(), uniform(len(sparse.AMOUNTS), 1)

    def run():
        matrix = scene.build()
        system = matrix @ matrix.transpose() * scene.amounts[0] ** 2 + sparse.sparse(np.eye(sparse.N))
        sparse.measure(scene.loss, sparse.solve(system, scene.b, kind), sparse.WEIGHTS)

    def model(amounts):
        matrix = sparse.dense(amounts)
        return (
            sparse.WEIGHTS @ np.linalg.solve(matrix @ matrix.T * amounts[0] ** 2 + np.eye(sparse.N), sparse.LOAD) ** 2
        )

    product = forward_over_reverse(run, scene.loss, scene.amounts, direction)
    assert_values(product, product_by_differences(model, sparse.AMOUNTS, direction), 1e-6)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_through_a_singular_system_that_has_solutions(machine_code, nesting):
    links, b, x, loss = field_of(uniform(N, 1)), field_of(np.zeros(N)), field_of(np.zeros(N)), field_of(0.0)
    b.from_numpy(load := uniform(N, 2) - uniform(N, 2).mean())

    @ti.kernel
    def ring(v: ti.template(), out: ti.template()):
        for i in v:
            flow = links[i] * (v[i] - v[(i + 1) % N])
            out[i] += flow
            out[(i + 1) % N] -= flow

    def run():
        CG(ti.linalg.LinearOperator(ring), b, x, tol=1e-11)
        loss[None] = (x[0] - x[3]) ** 2

    def model(weights):
        differences = np.eye(N) - np.roll(np.eye(N), 1, 1)
        solution = np.linalg.solve(differences.T @ np.diag(weights) @ differences + 1, load)
        return (solution[0] - solution[3]) ** 2

    assert_values(nesting(run, loss, links, DIRECTION), product_by_differences(model, uniform(N, 1), DIRECTION), 1e-6)


def test_factors_from_a_run_that_was_undone_are_refused(machine_code):
    scene, solver = sparse.Scene(), ti.linalg.SparseSolver(ti.f64, "LU")
    matrices = []

    def run():
        matrices.append(scene.build())
        solver.compute(matrices[-1])
        sparse.measure(scene.loss, solver.solve(scene.b), sparse.WEIGHTS)

    ti.ad.hvp(run, scene.loss, scene.amounts, sparse.AMOUNTS)
    for use in (lambda: solver.solve(scene.b), lambda: matrices[0] @ scene.b):
        with pytest.raises(pullback.Error, match="undone when it returns"):
            use()
    run()
    expected = np.linalg.solve(sparse.dense(sparse.AMOUNTS), sparse.LOAD)
    assert_values(solver.solve(scene.b), expected, 1e-10)


def test_a_third_derivative(machine_code):
    p, x, first, second, third = (field_of(value) for value in (2.0, 0.0, 0.0, 0.0, 0.0))

    @ti.kernel
    def residual(x: ti.template(), r: ti.template()):
        r[None] = ti.exp(x[None]) - p[None]

    with ti.ad.FwdMode(second, p):
        with ti.ad.FwdMode(first, p):
            with ti.ad.FwdMode(x, p):
                ti.linalg.custom_root(residual, x, lambda: x.fill(np.log(2)), tol=1e-14)
            first[None] = x.dual[None]
        second[None] = first.dual[None]
    third[None] = second.dual[None]
    assert [each[None] for each in (first, second, third)] == pytest.approx([1 / 2, -1 / 4, 2 / 8], rel=1e-12)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_solver_that_descends_by_gradients_of_its_own(machine_code, by_hand):
    p, x, energy, loss = field_of(uniform(3)), field_of(np.zeros(3)), field_of(0.0), field_of(0.0)

    @ti.func
    def potential(y, weight):
        return y**4 / 4 + y**2 - weight * y

    @ti.kernel
    def add_energy():
        for i in x:
            energy[None] += potential(x[i], p[i])

    @ti.kernel
    def descend():
        for i in x:
            x[i] -= 0.35 * x.grad[i]

    @ti.kernel
    def residual(y: ti.template(), r: ti.template()):
        for i in y:
            r[i] = ti.ad.grad(potential)(y[i], p[i])

    def solver():
        for _ in range(25):
            if by_hand:
                x.grad.fill(0), energy.grad.fill(1)
                add_energy.grad()
            else:
                with ti.ad.Tape(energy):
                    add_energy()
            descend()

    with ti.ad.Tape(loss):
        for _ in range(2):
            ti.linalg.custom_root(residual, x, solver, tol=1e-9)
            weigh(x, np.arange(1.0, 4), loss)
    assert_values(p.grad, 2 * np.arange(1.0, 4) / (3 * x.to_numpy() ** 2 + 2), 1e-8)


def test_the_implicit_cloth(machine_code, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from implicit_cloth import Cloth

    cloth = Cloth(points=5, steps=6)
    cloth.observed.from_numpy(cloth.film(300))
    expected = central_differences(lambda stiffness: cloth.misfit(float(stiffness))[0], 100.0, step=1)
    assert cloth.misfit(100)[1] == pytest.approx(expected, rel=2e-3)
    done = run_python(ROOT / "examples/implicit_cloth.py", "--short", folder=tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert (tmp_path / "implicit_cloth.png").stat().st_size > 10_000
