"""Sparse fields have the derivatives of dense ones, in every mode."""

import jax
import numpy as np
import pytest
import torch
from sparse_programs import TREES, Dense, Grid, draw_steps, particles
from support import ROOT, assert_values, central_differences, field_of, run_python, uniform

import pullback
import pullback.jax
import pullback.taichi as ti
from pullback.torch import differentiable


def expected_of(tree, seed):
    weight = torch.tensor(particles(seed), requires_grad=True)
    dense = Dense(tree, weight)
    (gradient,) = torch.autograd.grad(dense.run(draw_steps(seed)), weight)
    return dense, gradient.numpy()


def start(grid, seed):
    grid.top.deactivate_all()
    grid.weight.from_numpy(particles(seed))
    grid.loss[None] = 0


def assert_state(grid, dense):
    np.testing.assert_array_equal(grid.mask(), dense.active)
    np.testing.assert_allclose(grid.u.to_numpy(), dense.u.detach(), atol=1e-12)
    np.testing.assert_allclose(grid.v.to_numpy(), dense.v.detach(), atol=1e-12)
    assert_values(grid.loss, dense.loss.item())


def check_tapes(tree, seeds, **options):
    grid = Grid(tree, first=-5)
    for seed in seeds:
        dense, gradient = expected_of(tree, seed)
        start(grid, seed)
        with ti.ad.Tape(grid.loss, retain_grad=False, **options):
            grid.run(draw_steps(seed))
        assert_state(grid, dense)
        assert_values(grid.weight.grad, gradient)


@pytest.mark.parametrize("tree", TREES, ids=lambda tree: "-".join(kind for kind, _ in tree))
def test_random_steps_agree_with_dense_arrays(interpreter, tree):
    ti.init(default_fp=ti.f64)
    check_tapes(tree, range(8))
    grid = Grid(tree)
    for seed in range(8, 12):
        dense, gradient = expected_of(tree, seed)
        start(grid, seed)
        grid.run(draw_steps(seed))
        assert_state(grid, dense)
        start(grid, seed)
        with ti.ad.FwdMode(grid.loss, grid.weight, seed=uniform(5)):
            grid.run(draw_steps(seed))
        assert_values(grid.loss.dual, gradient @ uniform(5))


@pytest.mark.parametrize(
    "engine, tree", [("4_lanes", TREES[1]), ("16_lanes", TREES[2]), ("cuda", TREES[5])], indirect=["engine"]
)
def test_random_steps_in_machine_code(engine, tree):
    check_tapes(tree, range(6))


def test_random_steps_have_second_derivatives(interpreter):
    ti.init(default_fp=ti.f64)
    for seed, tree in enumerate(TREES[:4]):
        grid, steps, direction = Grid(tree), draw_steps(seed), uniform(5)
        start(grid, seed)
        (product,) = ti.ad.hvp(lambda: grid.run(steps), grid.loss, [grid.weight], [direction])  # noqa: B023
        weight, along = torch.tensor(particles(seed)), torch.tensor(direction)
        _, expected = torch.autograd.functional.vhp(lambda w: Dense(tree, w).run(steps), weight, along)  # noqa: B023
        np.testing.assert_allclose(product, expected, rtol=1e-9)


@ti.data_oriented
class Drift:
    """Particles that push one another through a grid, which is cleared at each step."""

    def __init__(self, sparse, steps=12, grid_has_gradient=True):
        self.steps = steps
        self.x = ti.field(float, (steps + 1, 6), needs_grad=True)
        self.mass = ti.field(float, needs_grad=True) if grid_has_gradient else ti.field(float)
        self.node = ti.root.pointer(ti.i, 1 << 20) if sparse else ti.root.dense(ti.i, 64)
        self.node.dense(ti.i, 4).place(self.mass)
        self.clear = self.node.deactivate_all if sparse else lambda: self.mass.fill(0)
        self.loss = ti.field(float, (), needs_grad=True)
        for p in range(6):
            self.x[0, p] = 3.3 + 0.77 * p

    @ti.kernel
    def spread(self, t: int):
        for p in range(6):
            cell = int(self.x[t, p])
            self.mass[cell] += cell + 1 - self.x[t, p]
            self.mass[cell + 1] += self.x[t, p] - cell

    @ti.kernel
    def push(self, t: int):
        for p in range(6):
            cell = int(self.x[t, p])
            self.x[t + 1, p] = self.x[t, p] + 5.1 + 0.3 * ti.sin(self.mass[cell - 2] + 2 * self.mass[cell + 1])

    @ti.kernel
    def measure(self):
        for p in range(6):
            self.loss[None] += ti.sin(self.x[self.steps, p])

    @ti.kernel
    def clear_in_kernel(self):
        for block in self.node:
            ti.deactivate(self.node, block)

    def step(self, t):
        self.clear()
        self.spread(t)
        self.push(t)

    def step_back(self, t):
        self.clear()
        self.spread(t)
        self.push.grad(t)
        self.spread.grad(t)

    def run(self, step=None):
        for t in range(self.steps):
            (step or self.step)(t)
        self.measure()


def drift_gradient(steps=12):
    dense = Drift(sparse=False, steps=steps)
    with ti.ad.Tape(dense.loss):
        dense.run()
    return dense.x.grad.to_numpy()[0]


def assert_drift(drift):
    np.testing.assert_allclose(drift.x.grad.to_numpy()[0], drift_gradient(drift.steps), rtol=1e-10)


@pytest.mark.parametrize("in_kernel", [False, True])
def test_a_grid_that_is_cleared_at_each_step(device, in_kernel):
    drift = Drift(sparse=True)
    drift.clear = drift.clear_in_kernel if in_kernel else drift.clear
    for _ in range(2):
        with ti.ad.Tape(drift.loss):
            drift.run()
        assert_drift(drift)


def test_a_grid_that_grows_between_checkpoints(machine_code):
    drift = Drift(sparse=True, steps=40)
    with ti.ad.Tape(drift.loss) as whole:
        drift.run()
    drift = Drift(sparse=True, steps=40)
    with ti.ad.Tape(drift.loss, memory_limit=whole.peak_bytes * 0.7) as limited:
        drift.run()
    assert limited.peak_bytes < whole.peak_bytes
    assert_drift(drift)


@pytest.mark.parametrize("in_kernel", [False, True])
def test_a_backward_pass_by_hand_finds_the_gradients_cleared_with_the_grid(device, in_kernel):
    drift = Drift(sparse=True)
    drift.clear = drift.clear_in_kernel if in_kernel else drift.clear
    drift.run()
    drift.loss.grad[None] = 1
    drift.measure.grad()
    for t in reversed(range(drift.steps)):
        drift.step_back(t)
    assert_drift(drift)


@pytest.mark.parametrize("in_kernel", [False, True])
def test_a_partner_works_the_grid_out_again(machine_code, in_kernel):
    drift = Drift(sparse=True)
    drift.clear = drift.clear_in_kernel if in_kernel else drift.clear
    step = ti.ad.grad_replaced(lambda t: drift.step(t))
    ti.ad.grad_for(step)(lambda t: drift.step_back(t))
    with ti.ad.Tape(drift.loss):
        drift.run(step)
    assert_drift(drift)


def test_a_grid_that_says_nothing_of_its_gradient_is_named(machine_code):
    drift = Drift(sparse=True, grid_has_gradient=False)
    with pytest.raises(pullback.GradientError, match="mass"), ti.ad.Tape(drift.loss):
        drift.run()


def test_gradcheck_passes_through_a_sparse_grid(machine_code):
    drift = Drift(sparse=True, steps=3)
    ti.ad.gradcheck(drift.run, drift.loss, [drift.x, drift.mass])


def test_an_inactive_cell_that_is_read_has_a_gradient_and_stays_inactive(device):
    x, loss = ti.field(float, needs_grad=True), field_of(0.0)
    ti.root.pointer(ti.i, 100).dense(ti.i, 2).place(x)
    x[10] = 2

    @ti.kernel
    def measure():
        loss[None] = x[10] * ti.exp(x[51])

    @ti.kernel
    def clear() -> int:
        count = 0
        for i in x:
            x.grad[i] = 0
            count += 1
        return count

    with ti.ad.Tape(loss):
        measure()
        loss[None] += 3 * x[150]
    assert {i: g for i, g in enumerate(x.grad.to_numpy()) if g} == {10: 1, 51: 2, 150: 3}
    assert clear() == 2
    assert not x.grad.to_numpy().any()


def test_what_is_appended_keeps_its_gradient(engine):
    values = uniform(40)
    x, loss = field_of(values), field_of(0.0)
    kept = ti.field(float, needs_grad=True)
    lists = ti.root.pointer(ti.i, 8).dynamic(ti.j, 64, 8)
    lists.place(kept)

    @ti.kernel
    def sort_out():
        for i in x:
            if x[i] > 0.7:
                kept[i % 3 * 2].append(x[i] ** 2)

    @ti.kernel
    def measure():
        for i, j in kept:
            loss[None] += (i + 1) * ti.sin(kept[i, j]) / kept[i].length()

    def reference(v):
        members = [v[i::3][v[i::3] > 0.7] for i in range(3)]
        return sum((2 * i + 1) * np.sin(each**2).mean() for i, each in enumerate(members))

    with ti.ad.Tape(loss):
        for _ in range(2):
            lists.deactivate_all()
            sort_out()
            measure()
    assert_values(x.grad, 2 * central_differences(reference, values), 1e-7)


def starting_from(drift):
    @ti.kernel
    def load(start: ti.types.ndarray()):
        for p in start:
            drift.x[0, p] = start[p]

    def simulate(start):
        load(start)
        drift.loss[None] = 0
        drift.run()

    return simulate


def test_pytorch_differentiates_through_a_grid_that_later_calls_enlarge(machine_code):
    drift = Drift(sparse=True)
    simulate = starting_from(drift)

    @differentiable
    def loss_of(start):
        simulate(start)
        return drift.loss.to_torch()

    first = torch.tensor(drift.x.to_numpy()[0], requires_grad=True)
    far = (first.detach() + 4000).requires_grad_()
    (loss_of(first) + loss_of(far)).backward()
    np.testing.assert_allclose(first.grad, drift_gradient(), rtol=1e-10)
    assert far.grad.abs().min() > 0
    with pytest.raises(pullback.GradientError, match="sparse field"):
        torch.autograd.grad(loss_of(first), first, create_graph=True)[0].sum().backward()


def test_jax_differentiates_through_a_grid_and_puts_it_back(machine_code):
    drift = Drift(sparse=True)
    simulate = starting_from(drift)
    drift.mass[999] = 5

    @pullback.jax.differentiable
    def loss_of(start):
        simulate(start)
        return drift.loss.to_jax()

    with jax.enable_x64():
        gradient = jax.grad(loss_of)(jax.numpy.asarray(drift.x.to_numpy()[0]))
    np.testing.assert_allclose(gradient, drift_gradient(), rtol=1e-10)
    assert drift.mass[999] == drift.mass.to_numpy().sum() == 5


def test_the_example_improves_its_throw_and_draws_it(tmp_path):
    options = ["--side", "4", "--steps", "60", "--iterations", "3", "--output", "jelly.png"]
    done = run_python(ROOT / "examples/sparse_jelly.py", *options, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    first, _, last = (float(line.split()[1]) for line in done.stdout.splitlines())
    assert last < first / 2
    picture = ti.tools.imread(str(tmp_path / "jelly.png")).astype(int)
    assert (np.ptp(picture[..., :3], axis=-1) > 60).sum() > 500


@pytest.mark.parametrize("kind", ["pointer", "bitmasked", "dynamic"])
def test_a_seed_reaches_inactive_cells(machine_code, kind):
    x, loss = ti.field(ti.f64, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    getattr(ti.root, kind)(ti.i, 2500).place(x)
    x[0] = 2

    @ti.kernel
    def measure():
        for i in range(2500):
            loss[None] += (x[i] + 1) ** 2

    @ti.kernel
    def count() -> int:
        active = 0
        for _ in x:
            active += 1
        return active

    seed = uniform(2500)
    with ti.ad.FwdMode(loss, x, seed):
        measure()
    assert loss.dual[None] == pytest.approx(2 * seed.sum() + 4 * seed[0])
    assert count() == 1
    with pytest.raises(pullback.InvalidArgument, match="which is sparse, but must be dense"):
        ti.ad.hvp(measure, loss, x, seed)
