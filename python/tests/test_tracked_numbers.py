"""Values with derivatives that pass through Python, on a tape and in forward mode."""

import copy
import json
import math
import numbers

import numpy as np
import pytest
import torch
from support import central_differences, field_of, uniform

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

START = uniform(3, seed=4)


class Model:
    def __init__(self):
        self.x, self.y = field_of(START), ti.field(float, 3, needs_grad=True)
        self.v = ti.Vector.field(2, float, 2, needs_grad=True)
        self.plain, self.loss = field_of(np.full(3, 0.75), needs_grad=False), field_of(0.0)
        self.rate = math.sqrt(2)

    @property
    def half_rate(self):
        return self.rate / 2

    @ti.kernel
    def add(self, scale: float):
        for i in self.x:
            self.loss[None] += ti.sin(scale * self.x[i]) + self.y[i] ** 2

    @ti.kernel
    def add_along(self, direction: ti.types.vector(2, float)):
        self.loss[None] += direction[0] * self.x[0] + direction[1] ** 2 + self.v[0].dot(self.v[1])

    @ti.kernel
    def add_array(self, weights: ti.types.ndarray()):
        for i in self.x:
            self.loss[None] += weights[i] * self.x[i] ** 2

    @ti.kernel
    def add_rate(self):
        self.loss[None] += self.rate

    @ti.kernel
    def export(self, out: ti.types.ndarray()):
        for i in self.x:
            out[i] = 2 * self.x[i]

    @ti.kernel
    def advance(self, dt: float):
        for i in self.x:
            self.x[i] += dt * ti.cos(self.x[i])

    @ti.kernel
    def spread(self):
        for i in self.v:
            self.v[i] = [self.x[i], self.x[i + 1] ** 2]

    @ti.kernel
    def energy(self) -> float:
        total = 0.0
        for i in self.x:
            total += self.x[i] ** 2
        return total

    @ti.kernel
    def moments(self, weight: float) -> tuple[int, ti.types.vector(2, float)]:
        return 3, ti.Vector([weight * self.x[0], self.x[1] * self.x[2]])

    def run(self, program, start=START):
        self.x.from_numpy(start)
        for field in self.y, self.v, self.loss:
            field.fill(0)
        program(self)
        return self.loss[None]

    def on_tape(self, program, **options):
        self.run(lambda _: None)
        with ti.ad.Tape(self.loss, **options):
            program(self)
        return self.x.grad.to_numpy()

    def in_forward_mode(self, program):
        slopes = []
        for seed in np.eye(3):
            self.run(lambda _: None)
            with ti.ad.FwdMode(self.loss, self.x, seed):
                program(self)
            slopes.append(self.loss.dual[None])
        return np.array(slopes)

    def assert_true_gradient(self, program):
        expected = central_differences(lambda start: self.run(program, start), START)
        assert np.abs(expected).max() > 1e-3
        for found in (
            self.on_tape(program),
            self.on_tape(program, retain_grad=False),
            self.on_tape(program, memory_limit=4000),
            self.in_forward_mode(program),
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


def step_from_energy(m):
    for _ in range(20):
        m.advance(0.3 / m.energy())
    m.add(1)


def mean_in_python(m):
    m.add(2)
    m.loss[None] /= 10
    m.loss[None] += m.x[1] ** 2 - 1


def element_outlives_its_value(m):
    old = m.x[0]
    m.advance(0.5)
    m.x[0] = 0.25
    m.advance(old)
    m.add(old * m.x[1])


def input_is_read_and_then_reset(m):
    old = m.x[0]
    m.add(old)
    m.x[0] = 0.25
    m.add(1)


def swap_and_fill(m):
    m.x[0], m.x[2] = m.x[2], 3 * m.x[0]
    m.y.fill(m.x[0] * m.x[1])
    m.add(1)


def vectors(m):
    m.spread()
    m.v[1] = m.v[0].normalized() + m.v[1] * m.x[2]
    m.v[0][1] += ti.math.length(m.v[1])
    m.add_along(m.v[0] - 1)
    m.add_along([m.x[1], 2])


def results_in_a_tuple(m):
    count, pair = m.moments(m.x[2])
    m.add_along(pair / count)
    m.add(pair.max())


def builtins_and_operators(m):
    a, b, c = m.x[0], m.x[1], m.x[2]
    m.add(abs(-a) + min(a, b) * max(b, c) + sum([a, b, c]) / 4 + 2**a + b**c + (5 * a) % b + 7 % c + a // 0.3 + (+c))
    m.add(copy.deepcopy(a) * divmod(9 * a, c)[1])


def taichi_functions(m):
    a, b = m.x[0], m.x[1]
    m.add(ti.sqrt(a) + ti.atan2(a, b) + ti.max(a, 0.1, b) + ti.math.clamp(b, 0, 9) + ti.f64(a) + ti.floor(3 * a))
    m.add(ti.Matrix([[a, 1], [b, 3]]).inverse()[0, 1] + ti.select(a > 0, b, a) + ti.math.mix(a, b, 0.25))


def ufuncs(m):
    a, b = m.x[0], m.x[1]
    m.add(np.sqrt(a) + np.hypot(a, b) + np.log1p(a) * np.float64(2) + np.maximum(a, b) + np.square(b) + np.arctan(a))
    m.add(np.clip(a, 0, 9) + np.clip(b, 2, 3))
    m.spread()
    m.add(np.sum(np.exp(m.v[0]) * np.array([1.0, 2.0])) + np.linalg.norm(np.arange(3.0) * a))
    m.y.from_numpy(np.arange(3.0) * b)
    m.add_along(np.tanh(m.v[1]))
    m.add(1)


def long_sum(m):
    m.add(sum(m.x[k % 3] for k in range(30_000)) / 30_000)


FLOWING = [
    step_from_energy,
    mean_in_python,
    element_outlives_its_value,
    input_is_read_and_then_reset,
    swap_and_fill,
    vectors,
    results_in_a_tuple,
    builtins_and_operators,
    taichi_functions,
    ufuncs,
]


def test_a_number_keeps_its_derivative_through_python(engine):
    model = Model()
    for program in FLOWING:
        model.assert_true_gradient(program)


def test_a_long_calculation_needs_no_deep_stack(machine_code):
    model = Model()
    expected = central_differences(lambda start: model.run(lambda m: m.add(sum(start) / 3), start), START)
    np.testing.assert_allclose(model.on_tape(long_sum), expected, rtol=1e-6)


def test_the_checks_of_gradients_follow_numbers(machine_code):
    model = Model()
    for program in step_from_energy, vectors, mean_in_python:
        model.run(lambda _: None)
        assert ti.ad.gradcheck(lambda program=program: program(model), model.loss, [model.x])
        assert model.on_tape(program, grad_check=[model.x]).any()


def test_explain_follows_numbers(machine_code):
    model = Model()
    with ti.ad.Tape(model.loss) as tape:
        model.v[0] = [2 * model.energy(), 1]
        model.loss[None] = model.moments(model.y[1])[1][0]
    assert tape.explain(model.y).reaches_loss and tape.explain(model.x).reaches_loss
    assert not tape.explain(model.v).reaches_loss
    with ti.ad.Tape(model.loss) as tape:
        model.y[0] = model.energy()
        model.loss[None] = model.v[0][0]
    assert "is written by the host" in tape.explain(model.x)


def test_conjugate_gradients_with_step_sizes_from_python(machine_code):
    n = 6
    matrix = uniform((n, n)) @ uniform((n, n)).T + n * np.eye(n)
    a, b, loss = field_of(matrix, needs_grad=False), field_of(uniform(n, seed=1)), field_of(0.0)
    x, r, p, q = (ti.field(float, n, needs_grad=True) for _ in range(4))

    @ti.kernel
    def dot(u: ti.template(), w: ti.template()) -> float:
        total = 0.0
        for i in u:
            total += u[i] * w[i]
        return total

    @ti.kernel
    def combine(u: ti.template(), s: float, w: ti.template(), t: float):
        for i in u:
            u[i] = s * u[i] + t * w[i]

    @ti.kernel
    def multiply():
        for i in q:
            total = 0.0
            for j in range(n):
                total += a[i, j] * p[j]
            q[i] = total

    with ti.ad.Tape(loss):
        r.copy_from(b)
        p.copy_from(b)
        size = dot(r, r)
        for _ in range(n):
            multiply()
            alpha = size / dot(p, q)
            combine(x, 1, p, alpha)
            combine(r, 1, q, -alpha)
            size, old = dot(r, r), size
            if math.sqrt(size) < 1e-30:
                break
            combine(p, size / old, r, 1)
        loss[None] = x[0]
    np.testing.assert_allclose(b.grad.to_numpy(), np.linalg.inv(matrix)[0], rtol=1e-6)


def test_only_a_value_with_a_derivative_is_tracked(machine_code):
    model = Model()
    with ti.ad.Tape(model.loss):
        model.add(1)
        tracked = model.x[0]
        assert type(model.plain[0]) is float and type(model.x.grad[0]) is float
        assert type(ti.ad.no_grad(model.energy)()) is float and type(ti.ad.constant(tracked)) is float
        assert isinstance(tracked, numbers.Real) and not isinstance(tracked, float)
    assert type(model.x[0]) is float and type(tracked * 2) is float
    assert json.dumps(float(tracked)) == repr(START[0].item())
    np.testing.assert_array_equal(model.on_tape(lambda m: m.add(tracked)), model.on_tape(lambda m: m.add(START[0])))


def test_a_tracked_number_prints_and_compares_as_a_float(machine_code):
    def describe(number):
        texts = repr(number), str(number), f"{number:9.3e}", "%.2f" % number, round(number, 2), round(number)  # noqa: UP031
        return texts, hash(number), int(number), number < 2, 2 < number, number == START[0], math.floor(number)

    model = Model()
    with ti.ad.Tape(model.loss):
        model.add(1)
        found = describe(model.x[0]), str(ti.Vector([model.x[0], 1])), str(np.ones(2) * model.x[0])
    assert found == (describe(model.x[0]), str(ti.Vector([model.x[0], 1])), str(np.ones(2) * model.x[0]))


def test_looking_at_an_input_does_not_change_what_its_gradient_means(machine_code, retain_grad):
    def program(m):
        before = m.x[0]
        m.x[0] = 2.5
        assert before != 2.5
        m.add(1)

    model = Model()
    expected = np.cos([2.5, *START[1:]])
    np.testing.assert_allclose(model.on_tape(program, retain_grad=retain_grad), expected)
    np.testing.assert_allclose(model.in_forward_mode(program), expected)


def test_a_constant_is_a_cut(machine_code):
    def program(m):
        m.add(math.sqrt(ti.ad.constant(m.x[0])))
        m.add_array(ti.ad.constant(m.x) ** 2)
        m.add(ti.ad.constant(math.exp(m.x[1])))
        m.add(int(5 * m.x[2]))

    expected = sum(s * np.cos(s * START) for s in (START[0] ** 0.5, math.exp(START[1]), int(5 * START[2])))
    model = Model()
    for found in model.on_tape(program), model.in_forward_mode(program):
        np.testing.assert_allclose(found, expected + 2 * START**3)


def test_a_constant_in_a_kernel(engine):
    x, loss = field_of(3.0), field_of(0.0)

    @ti.kernel
    def measure():
        loss[None] = x[None] * ti.ad.constant(ti.Vector([x[None], 1.0]))[0]

    with ti.ad.Tape(loss):
        measure()
    assert (loss[None], x.grad[None]) == (9, 3)


def test_a_kernel_cannot_capture_a_tracked_number(machine_code):
    x, loss = field_of(3.0), field_of(0.0)

    @ti.kernel
    def measure():
        loss[None] = scale * x[None]

    with pytest.raises(pullback.Error, match="pass it as an argument"), ti.ad.Tape(loss):
        scale = x[None]
        measure()
    with ti.ad.Tape(loss):
        measure()
    assert x.grad[None] == 3


@ti.kernel
def accumulate(values: ti.types.ndarray(), state: ti.template()):
    for i in values:
        state[None] += values[i] ** 2


@ti.kernel
def product(values: ti.types.ndarray()) -> float:
    return values[0] * values[1]


@ti.kernel
def scale(values: ti.types.ndarray(), out: ti.types.ndarray(), factor: float):
    for i in values:
        out[i] = values[i] * factor


def test_a_number_flows_through_pytorch_beside_a_tensor_with_a_gradient(machine_code):
    model, weights = Model(), torch.ones(3, dtype=torch.float64, requires_grad=True)
    found = model.on_tape(lambda m: m.add_array(weights * m.x[0]))
    np.testing.assert_allclose(found, 2 * START[0] * START + [(START**2).sum(), 0, 0])
    np.testing.assert_allclose(weights.grad, START[0] * START**2)


def test_numbers_flow_inside_a_differentiable_function(engine):
    state = ti.field(float, ())

    @differentiable
    def function(x):
        state[None] = 0
        accumulate(x, state)
        early, result = state[None], product(x * 2)
        accumulate(x.sin(), state)
        state[None] *= result
        out = torch.zeros_like(x)
        scale(x + 1, out, ti.sqrt(early) / result)
        print(float(early), out)
        out[0] = result
        return early * out + torch.add(x, state[None]), early

    x = torch.tensor(START, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    with torch.no_grad():
        assert type(function(x)[1]) is float


def test_a_scratch_field_that_a_call_has_cleared_is_no_state(machine_code):
    state = ti.field(float, ())

    @ti.kernel
    def collect(out: ti.types.ndarray()):
        out[0] = state[None]
        state[None] = 0

    @differentiable
    def function(x):
        out = x.new_zeros(1)
        accumulate(x, state)
        collect(out)
        return out

    x = torch.tensor(START, requires_grad=True)
    (function(x) + function(2 * x)).backward()
    np.testing.assert_allclose(x.grad, 10 * START)


def test_a_stripped_value_cannot_reach_pytorch_inside_a_differentiable_function(machine_code):
    state = ti.field(float, ())

    def through_kernel(x):
        out = torch.zeros_like(x)
        scale(x, out, math.sqrt(state[None]))
        return out

    for finish in (
        through_kernel,
        lambda x: x * math.sqrt(state[None]),
        lambda x: x * torch.from_numpy(state.to_numpy()),
        lambda x: x * torch.tensor([state[None]]),
    ):
        x = torch.tensor(START, requires_grad=True)
        result = differentiable(lambda x, finish=finish: (state.fill(0), accumulate(x, state), finish(x))[-1])(x)
        with pytest.raises(pullback.GradientError, match=r"ti\.ad\.constant"):
            result.sum().backward()
