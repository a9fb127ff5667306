"""Tapes and forward mode inside one another, against finite differences of the first derivative."""

import threading

import numpy as np
import pytest
import torch
from nested_programs import PROGRAMS, START, Model, host_arithmetic, steps_in_place
from support import field_of, uniform

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

DIRECTION, OTHER = uniform(4, seed=1), uniform(4, seed=2)


@ti.kernel
def weigh(values: ti.template(), weights: ti.types.ndarray(), out: ti.template()):
    for i in values:
        out[None] += weights[i] * values[i]


# Each of these runs `program`, and adds the derivative of `result` along `direction` to `out`.


def backwards(m, program, result, direction, out, **options):
    with ti.ad.Tape(result, **options):
        program()
    weigh(m.p.grad, direction, out)


def forwards(m, program, result, direction, out):
    with ti.ad.FwdMode(result, m.p, direction):
        program()
    out[None] += result.dual[None]


def derivative(m, program, modes, directions, p=START):
    """The innermost mode comes last."""
    m.reset(p)
    results = [field_of(0.0) for _ in modes] + [m.energy]

    def run(depth):
        if depth == len(modes):
            return program(m)
        return modes[depth](m, lambda: run(depth + 1), results[depth + 1], directions[depth], results[depth])

    run(0)
    return results[0][None]


def by_differences(m, program, modes, directions, step=1e-5):
    ahead, behind = (derivative(m, program, modes, directions[1:], START + h * directions[0]) for h in (step, -step))
    return (ahead - behind) / (2 * step)


def with_options(**options):
    return lambda *arguments: backwards(*arguments, **options)


PAIRS = [(outer, inner) for outer in (backwards, forwards) for inner in (backwards, forwards)]


def check_all_pairs(program):
    m, directions = Model(), (DIRECTION, OTHER)
    expected = by_differences(m, program, [backwards], directions)
    values = m.reset(START), program(m), m.x.to_numpy()
    for pair in [*PAIRS, (forwards, with_options(retain_grad=False)), (with_options(retain_grad=False), backwards)]:
        assert derivative(m, program, pair, directions) == pytest.approx(expected, rel=1e-6), pair
        np.testing.assert_allclose(m.x.to_numpy(), values[-1], rtol=1e-12)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.__name__)
def test_second_derivatives_in_any_order(interpreter, program):
    ti.init(default_fp=ti.f64)
    check_all_pairs(program)


@pytest.mark.parametrize("program", PROGRAMS[2:5] + PROGRAMS[10:11], ids=lambda each: each.__name__)
@pytest.mark.parametrize("device", ["machine_code", "gpu"])
def test_second_derivatives_in_compiled_code(request, device, program):
    request.getfixturevalue(device)
    check_all_pairs(program)


@pytest.mark.parametrize("program", PROGRAMS[:10] + PROGRAMS[11:], ids=lambda each: each.__name__)
def test_third_derivatives_in_any_order(interpreter, program):
    ti.init(default_fp=ti.f64)
    m, directions = Model(), (DIRECTION, OTHER, DIRECTION[::-1].copy())
    expected = by_differences(m, program, [forwards, backwards], directions)
    for outer in backwards, forwards:
        for pair in PAIRS:
            assert derivative(m, program, (outer, *pair), directions) == pytest.approx(expected, rel=1e-5), (
                outer,
                pair,
            )


def long_run(m):
    m.load()
    for t in range(60):
        m.advance(0.02)
        if t % 7 == 0:
            m.clear_and_shift()
            m.x[0] = m.x[1] * 0.5
            m.y.from_numpy(START)
            m.repeat_in_place()
            m.load()
    m.measure()


@pytest.mark.parametrize("limited", ["inner", "outer", "both"])
@pytest.mark.parametrize("outer", [forwards, backwards])
def test_nested_tapes_recompute_within_their_limits(interpreter, outer, limited):
    ti.init(default_fp=ti.f64)
    m, directions = Model(), (DIRECTION, OTHER)
    expected = by_differences(m, long_run, [backwards], directions, step=1e-6)
    if outer is backwards and limited != "inner":
        outer = with_options(memory_limit=60_000)
    inner = backwards if limited == "outer" else with_options(memory_limit=24_000)
    assert derivative(m, long_run, (outer, inner), directions) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("outer", [forwards, backwards])
@pytest.mark.parametrize("device", ["machine_code", "gpu"])
def test_an_inner_tape_saves_only_the_cells_that_are_written(request, device, outer):
    request.getfixturevalue(device)
    m, grid, peaks = Model(), ti.field(float, (300, 300), needs_grad=True), []

    @ti.kernel
    def poke(t: int):
        for i in range(2):
            row, column = m.order[i] * 100, m.order[t % 4] * 7
            grid[row, column] = ti.sin(grid[row, column] + m.p[i]) * m.p[t % 4]
            m.energy[None] += grid[row, column] ** 2

    def program(_):
        grid.fill(0)
        for t in range(10):
            poke(t)

    def inner(m, program, result, direction, out):
        with ti.ad.Tape(result) as tape:
            program()
        peaks.append(tape.peak_bytes)
        weigh(m.p.grad, direction, out)

    expected = by_differences(m, program, [backwards], (DIRECTION, OTHER))
    assert derivative(m, program, (outer, inner), (DIRECTION, OTHER)) == pytest.approx(expected, rel=1e-6)
    # A GPU does not say which cells it has logged.
    assert device == "gpu" or peaks[0] < 50_000


@ti.data_oriented
class Chain:
    """Springs whose forces are the gradient of their energy."""

    def __init__(self, count=5):
        self.x, self.v = (ti.field(float, count, needs_grad=True) for _ in range(2))
        self.stiffness, self.energy, self.loss = field_of(0.0), field_of(0.0), field_of(0.0)

    @ti.kernel
    def potential(self, weight: float):
        scale = weight * self.stiffness[None]
        for i in range(self.x.shape[0] - 1):
            stretch = self.x[i + 1] - self.x[i]
            for _ in range(i % 3):
                stretch = ti.sin(stretch)
            scale += stretch**2 / 9
        for i in range(self.x.shape[0] - 1):
            self.energy[None] += ti.log(scale) * (self.x[i + 1] - self.x[i]) ** 4

    @ti.kernel
    def advance(self):
        for i in self.x:
            if i == 0:
                self.x.grad[i] = 0
            self.x.grad[i] += 0.25
            self.v[i] -= 0.05 * self.x.grad[i]
            self.x[i] += 0.05 * self.v[i]

    @ti.kernel
    def measure(self):
        for i in self.x:
            self.loss[None] += (i + 1) * self.x[i] ** 2

    def by_tape(self):
        with ti.ad.Tape(self.energy):
            self.potential(1 + self.x[0] ** 2)

    def by_hand(self):
        self.x.grad.fill(0)
        self.energy.grad[None] = 1
        self.potential.grad(1 + self.x[0] ** 2)

    def with_a_seed_that_varies(self):
        ti.ad.clear_all_gradients()
        self.energy.grad[None] = self.stiffness[None] / 2
        self.potential.grad(1.0)
        self.v[1] += 0.01 * self.stiffness.grad[None]

    def reset(self, stiffness):
        self.x.from_numpy(np.linspace(0, 2, self.x.shape[0]) ** 2 / 2)
        self.v.fill(0)
        self.loss.fill(0)
        self.stiffness.fill(stiffness)

    def simulate(self, find_forces, steps=6):
        for _ in range(steps):
            find_forces(self)
            self.advance()
        self.measure()
        return self.loss[None]

    def slope(self, find_forces, steps=6):
        ahead, behind = ((self.reset(2 + h), self.simulate(find_forces, steps))[1] for h in (1e-6, -1e-6))
        self.reset(2)
        return (ahead - behind) / 2e-6


WAYS = [Chain.by_tape, Chain.by_hand, Chain.with_a_seed_that_varies]


@pytest.mark.parametrize("find_forces", WAYS)
@pytest.mark.parametrize("device", ["machine_code", "gpu"])
def test_forces_from_an_energy(request, device, find_forces):
    request.getfixturevalue(device)
    chain = Chain()
    expected = chain.slope(find_forces)
    for _ in range(2):
        chain.reset(2)
        with ti.ad.Tape(chain.loss):
            chain.simulate(find_forces)
        assert chain.stiffness.grad[None] == pytest.approx(expected, rel=1e-6)
        assert chain.energy.grad[None] == 0
        chain.reset(2)
        with ti.ad.FwdMode(chain.loss, chain.stiffness):
            chain.simulate(find_forces)
        assert chain.loss.dual[None] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("find_forces", WAYS)
def test_hessians_of_a_simulation_with_such_forces(machine_code, find_forces):
    chain = Chain()

    def gradient(stiffness):
        chain.reset(stiffness)
        with ti.ad.Tape(chain.loss):
            chain.simulate(find_forces)
        return chain.stiffness.grad[None]

    expected = (gradient(2 + 1e-5) - gradient(2 - 1e-5)) / 2e-5
    first = gradient(2)
    chain.reset(2)
    with ti.ad.FwdMode(chain.loss, chain.stiffness), ti.ad.Tape(chain.loss):
        chain.simulate(find_forces)
    assert chain.stiffness.grad[None] == pytest.approx(first)
    assert chain.stiffness.grad.dual[None] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("find_forces", WAYS[:2])
def test_such_a_simulation_stays_within_a_memory_limit(machine_code, find_forces):
    chain = Chain(count=200)
    chain.reset(2)
    with ti.ad.FwdMode(chain.loss, chain.stiffness):
        chain.simulate(find_forces, steps=300)
    expected = chain.loss.dual[None]
    chain.reset(2)
    with ti.ad.Tape(chain.loss, memory_limit=400_000) as tape:
        chain.simulate(find_forces, steps=300)
    assert chain.stiffness.grad[None] == pytest.approx(expected, rel=1e-8)
    assert tape.peak_bytes <= 400_000


@pytest.mark.parametrize("find_forces", WAYS)
def test_such_a_simulation_in_pytorch(machine_code, find_forces):
    chain = Chain()
    expected = chain.slope(find_forces)

    @differentiable
    def simulate(stiffness):
        chain.reset(0)
        chain.stiffness.from_torch(stiffness)
        chain.simulate(find_forces, steps=3)
        chain.loss.fill(0)
        chain.v.from_torch(chain.v.to_torch() + 0 * chain.x.grad.to_torch())
        chain.simulate(find_forces, steps=3)
        return chain.loss.to_torch()

    stiffness = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    simulate(stiffness).backward()
    assert stiffness.grad.item() == pytest.approx(expected, rel=1e-6)


def test_forces_stay_after_a_differentiable_call_but_carry_no_gradient_into_the_next(machine_code):
    chain = Chain()
    chain.reset(2)
    chain.by_tape()
    expected = chain.x.grad.to_numpy()
    ti.ad.clear_all_gradients()

    @differentiable
    def find_forces(stiffness):
        chain.stiffness.from_torch(stiffness)
        chain.by_tape()
        return chain.x.grad.to_torch()

    @differentiable
    def use_forces(v):
        chain.v.from_torch(v)
        chain.advance()
        return chain.v.to_torch()

    forces = find_forces(torch.tensor(2.0, dtype=torch.float64, requires_grad=True))
    np.testing.assert_allclose(chain.x.grad.to_numpy(), expected)
    with pytest.raises(pullback.GradientError, match="earlier differentiable call"):
        use_forces(forces).sum().backward()


@pytest.mark.parametrize("find_forces", WAYS)
def test_earlier_gradients_are_added_to_without_the_inner_ones(machine_code, find_forces):
    chain = Chain()
    expected = chain.slope(find_forces)
    ti.ad.clear_all_gradients()
    for _ in range(3):
        chain.reset(2)
        with ti.ad.Tape(chain.loss, clear_gradients=False):
            chain.simulate(find_forces)
    runs = 1 if find_forces is Chain.with_a_seed_that_varies else 3
    assert chain.stiffness.grad[None] == pytest.approx(runs * expected, rel=1e-6)


@pytest.mark.parametrize("clears", [True, False])
def test_a_seed_that_no_inner_derivative_uses_is_the_outer_tapes(machine_code, clears):
    x, y, inner, loss = field_of([2.0, 3.0]), field_of([0.0, 0.0]), field_of(0.0), field_of(0.0)

    @ti.kernel
    def cube(i: int):
        y[i] = x[i] ** 3

    @ti.kernel
    def measure():
        inner[None] = y[0]

    with ti.ad.Tape(loss):
        cube(1)
        y.grad[1] = 10
        with ti.ad.Tape(inner, clear_gradients=clears):
            cube(0)
            measure()
        loss[None] = x.grad[0]
    assert x.grad.to_numpy().tolist() == [12, 270]


@pytest.mark.parametrize("way", ["kernel", "copy", "solve", "python"])
def test_a_store_over_an_inner_result_that_is_read_again_is_no_seed(machine_code, way):
    x, half, k, energy, loss = field_of([3.0]), field_of([0.0]), field_of(4.0), field_of(0.0), field_of(0.0)

    @ti.kernel
    def scale(source: ti.template(), target: ti.template(), factor: float):
        target[0] = factor * source[0]

    @ti.kernel
    def step():
        loss[None] = x[0] - x.grad[0]

    with ti.ad.Tape(loss):
        with ti.ad.Tape(energy):
            energy[None] = k[None] * x[0] ** 2 / 2
        if way == "solve":
            ti.linalg.MatrixFreeCG(ti.linalg.LinearOperator(lambda v, out: scale(v, out, 2)), x.grad, x.grad)
        elif way == "kernel":
            scale(x.grad, half, 1)
            scale(half, x.grad, 0.5)
        else:
            scale(x.grad, half, 0.5)
            x.grad.copy_from(half)
        if way == "python":
            loss[None] = x[0] - x.grad[0]
        else:
            step()
    assert (loss[None], k.grad[None], x.grad[0]) == pytest.approx((-3, -1.5, -1))


def test_a_store_over_an_inner_result_that_is_only_printed_is_a_seed(machine_code):
    x, energy, loss = field_of([3.0]), field_of(0.0), field_of(0.0)
    with ti.ad.Tape(loss):
        with ti.ad.Tape(energy):
            energy[None] = x[0] ** 2
        loss[None] = x.grad[0]
        x.grad.fill(10)
        assert str(x.grad) == "[10.]"
    assert x.grad[0] == 12


def test_the_seed_of_an_inner_forward_mode_keeps_its_derivative_or_is_refused(machine_code):
    x, v, energy, loss = field_of([3.0, 1.0]), field_of([2.0, 5.0]), field_of(0.0), field_of(0.0)

    def differentiate(seed):
        with ti.ad.Tape(loss):
            with ti.ad.FwdMode(energy, x, seed()):
                energy[None] = x[0] ** 2 * x[1]
            loss[None] = energy.dual[None]

    for seed in (lambda: [v[0], v[1]], lambda: ti.Vector([v[0], v[1]]), lambda: np.ones(2) * v[0] + [0, 3]):
        differentiate(seed)
        assert (loss[None], v.grad.to_numpy().sum()) == (57, 15)
    for seed in (v.to_numpy, lambda: v.to_numpy().tolist(), lambda: v.to_numpy(np.float32), lambda: [float(v[0]), 1]):
        with pytest.raises(pullback.GradientError, match=r"to_numpy|float"):
            differentiate(seed)


def test_an_inner_derivative_under_no_grad_is_a_constant(machine_code):
    m, loss = Model(), field_of(0.0)

    @ti.ad.no_grad
    def find_gradient():
        with ti.ad.Tape(m.energy):
            steps_in_place(m)

    m.reset(START)
    find_gradient()
    expected = m.p.grad.to_numpy()
    m.reset(START)
    with ti.ad.Tape(loss):
        find_gradient()
        for i in range(4):
            loss[None] += m.p.grad[i] * m.p[i]
    np.testing.assert_allclose(m.p.grad.to_numpy(), expected)


def test_numbers_pass_into_and_out_of_an_inner_mode(machine_code):
    x, energy, loss = field_of(3.0), field_of(0.0), field_of(0.0)
    with ti.ad.Tape(loss):
        before = x[None] ** 2
        with ti.ad.Tape(energy):
            inside = ti.sin(x[None])
            energy[None] = before * x[None] ** 2
        loss[None] = x.grad[None] + inside
    # To the inner tape the earlier number is a constant, so its gradient is 2 x^3.
    assert loss[None] == pytest.approx(54 + np.sin(3))
    assert x.grad[None] == pytest.approx(54 + np.cos(3))


@pytest.mark.parametrize("outer, inner", PAIRS)
@pytest.mark.parametrize("lose", ["strip", "forget"])
def test_a_lost_derivative_is_an_error_in_an_inner_mode_too(machine_code, outer, inner, lose):
    m, plain = Model(), ti.field(float, 4)

    def program(m):
        m.load()
        if lose == "strip":
            m.advance(float(m.x[0]) / 7)
        else:
            plain.copy_from(m.x)
            m.y.copy_from(plain)
        m.measure()

    with pytest.raises(pullback.GradientError, match=r"lost its derivative|without needs_grad"):
        derivative(m, program, (outer, inner), (DIRECTION, OTHER))
    expected = by_differences(m, host_arithmetic, [inner], (DIRECTION, OTHER))
    assert derivative(m, host_arithmetic, (outer, inner), (DIRECTION, OTHER)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("outer", [backwards, forwards])
def test_an_inner_gradient_cannot_come_back_through_numpy(machine_code, outer):
    m, loss, result = Model(), field_of(0.0), field_of(0.0)
    m.reset(START)

    def program():
        with ti.ad.Tape(m.energy):
            steps_in_place(m)
        m.y.from_numpy(m.p.grad.to_numpy())
        weigh(m.y, OTHER, loss)

    with pytest.raises(pullback.GradientError, match="to_numpy"):
        outer(m, program, loss, DIRECTION, result)


@pytest.mark.parametrize("outer, inner", PAIRS)
def test_an_element_that_only_python_reads_has_a_fresh_gradient_each_time(machine_code, outer, inner):
    m = Model()

    def program(m):
        m.energy[None] = m.p[1] ** 3

    for _ in range(2):
        expected = 6 * START[1] * DIRECTION[1] * OTHER[1]
        assert derivative(m, program, (outer, inner), (DIRECTION, OTHER)) == pytest.approx(expected)


def test_an_inner_derivative_cannot_end_in_a_tensor(machine_code):
    energy, loss = field_of(0.0), field_of(0.0)
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)

    @ti.kernel
    def potential(values: ti.types.ndarray()):
        for i in values:
            energy[None] += values[i] ** 2

    with pytest.raises(pullback.Unsupported, match=r"values\.grad"), ti.ad.Tape(loss):
        potential.grad(x)
    with pytest.raises(pullback.Unsupported, match=r"values\.grad"), ti.ad.Tape(loss), ti.ad.Tape(energy):
        potential(x)
    with ti.ad.Tape(energy):
        potential(x)
    assert x.grad.tolist() == [2, 2]


def test_modes_nest_only_within_one_thread(machine_code):
    m, loss, errors = Model(), field_of(0.0), []

    def begin():
        try:
            with ti.ad.Tape(m.energy):
                pass
        except pullback.Unsupported as error:
            errors.append(str(error))

    with ti.ad.Tape(loss):
        thread = threading.Thread(target=begin)
        thread.start()
        thread.join()
        loss[None] = m.p[0]
    assert "another thread" in errors[0]
    assert m.p.grad[0] == 1
