"""`ti.ad.hvp` and `ti.ad.Objective`, against the same arithmetic in NumPy."""

import re

import matplotlib.image
import numpy as np
import pytest
import scipy.optimize
from support import ROOT, assert_values, assert_zero, complex_step, field_of, run_python, uniform

import pullback
import pullback.taichi as ti

N, STEPS = 3, 40


class Orbits:
    """Points that a matrix turns, with a speed that starts from what a field held before."""

    def __init__(self):
        self.gain, self.loss = field_of(0.0), field_of(0.0)
        self.points = ti.Vector.field(2, float, N, needs_grad=True)
        self.turn = ti.Matrix.field(2, 2, float, (), needs_grad=True)
        self.speed = field_of(uniform(N))
        self.params = [self.gain, self.points, self.turn]
        self.x = uniform(1 + 2 * N + 4, 1)
        for field, part in zip(self.params, self.split(self.x), strict=True):
            field.from_numpy(part)
        self.runs = 0

    @staticmethod
    def split(x):
        return [x[0], x[1:-4].reshape(N, 2), x[-4:].reshape(2, 2)]

    @ti.kernel
    def advance(self, dt: float):
        for i in self.points:
            self.points[i] += dt * self.speed[i] * ti.sin(self.turn[None] @ self.points[i])
            self.speed[i] *= ti.cos(dt * self.points[i].x)

    @ti.kernel
    def measure(self):
        for i in self.points:
            self.loss[None] += self.points[i].norm_sqr()

    def compute(self):
        self.runs += 1
        for _ in range(STEPS):
            self.advance(self.gain[None] ** 2 / STEPS)
        self.measure()

    def value(self, x):
        gain, points, turn = self.split(x)
        speed, dt = uniform(N), gain**2 / STEPS
        for _ in range(STEPS):
            points = points + dt * speed[:, None] * np.sin(points @ turn.T)
            speed = speed * np.cos(dt * points[:, 0])
        return np.sum(points**2)

    def product(self, x, vector):
        return (complex_step(self.value, x + 1e-5 * vector) - complex_step(self.value, x - 1e-5 * vector)) / 2e-5


@pytest.mark.parametrize("memory_limit", [None, 24_000])
@pytest.mark.parametrize("device", ["machine_code", "gpu"])
def test_the_product_agrees_with_differences_of_the_gradient(device, memory_limit, request):
    request.getfixturevalue(device)
    it = Orbits()
    vector = uniform(it.x.shape, 2, -1, 1)
    parts = ti.ad.hvp(it.compute, it.loss, it.params, it.split(vector), memory_limit=memory_limit)
    assert [part.shape for part in parts] == [(), (N, 2), (2, 2)]
    np.testing.assert_allclose(np.concatenate([part.ravel() for part in parts]), it.product(it.x, vector), rtol=1e-6)
    assert_values(it.speed, uniform(N), 0)
    assert_values(it.points, it.split(it.x)[1], 0)
    assert_zero(it.points.grad)


def test_one_parameter_needs_no_list_and_the_vector_may_be_a_field(interpreter):
    x, loss = field_of([1.0, 2.0], ti.f32), field_of(0.0)

    def compute():
        loss[None] = x[0] ** 3 * x[1]

    product = ti.ad.hvp(compute, loss, x, x)
    assert product.dtype == np.float32 and product.tolist() == [18, 3]


def test_an_objective_gives_flat_derivatives_from_one_run(machine_code):
    it = Orbits()
    objective = ti.ad.Objective(it.compute, it.loss, it.params)
    np.testing.assert_array_equal(objective.x0, it.x)
    for runs, x in enumerate([it.x / 2, it.x], start=1):
        assert objective.fun(x) == pytest.approx(it.value(x), rel=1e-12)
        np.testing.assert_allclose(objective.jac(x), complex_step(it.value, x), rtol=1e-10)
        assert it.runs == runs
    np.testing.assert_allclose(objective.hessp(it.x / 2, it.x), it.product(it.x / 2, it.x), rtol=1e-6)
    np.testing.assert_array_equal(objective.x0, it.x)
    objective.assign(2 * it.x)
    assert_values(it.turn, 2 * it.split(it.x)[2], 0)


def test_a_gradient_is_not_taken_from_a_run_on_other_fields(interpreter):
    x, weight, loss = field_of(1.0), field_of(2.0), field_of(0.0)
    objective = ti.ad.Objective(lambda: loss.fill(weight[None] * x[None]), loss, x)
    assert objective.fun([3]) == 6
    weight[None] = 5
    assert objective.jac([3]) == [5]


def test_what_the_simulation_overwrites_is_no_parameter(interpreter):
    x, loss = field_of([1.0, 2.0]), field_of(0.0)

    def compute():
        x[0] = 3
        loss[None] = x[0] * x[1]

    assert ti.ad.Objective(compute, loss, x).jac([1, 2]).tolist() == [0, 3]


@pytest.mark.parametrize("method", ["Newton-CG", "trust-krylov"])
def test_scipy_fits_a_noisy_simulation(machine_code, method):
    x, loss = field_of(np.ones(4)), field_of(0.0)
    drawn = ti.field(float, 4)

    @ti.kernel
    def compute():
        for i in x:
            drawn[i] = 1 + ti.random()
            loss[None] += (ti.exp(x[i]) - drawn[i]) ** 2

    objective = ti.ad.Objective(compute, loss, x)
    result = scipy.optimize.minimize(
        objective.fun, objective.x0, jac=objective.jac, hessp=objective.hessp, method=method
    )
    compute()
    assert_values(drawn, np.exp(result.x), 1e-4)


def test_bad_arguments_are_named(interpreter):
    x, loss, plain = field_of([1.0, 2.0]), field_of(0.0), ti.field(float, 2, name="plain")
    for arguments, kind, text in [
        ((None, loss, x, [1, 1]), TypeError, "must be a function"),
        ((print, x, loss, 1), pullback.InvalidArgument, "has 2 numbers"),
        ((print, loss, x.grad, [1, 1]), TypeError, "must be a field"),
        ((print, loss, plain, [1, 1]), pullback.InvalidArgument, "plain has no gradient"),
        ((print, loss, [x, x], [[1, 1]] * 2), pullback.InvalidArgument, "each once"),
        ((print, loss, [x], np.ones(2)), pullback.InvalidArgument, "an array for each"),
        ((print, loss, x, [1, 1, 1]), pullback.InvalidArgument, r"has shape \(3,\)"),
        ((print, loss, x, [1j, 1]), TypeError, "real numbers"),
    ]:
        with pytest.raises(kind, match=text):
            ti.ad.hvp(*arguments)
    with pytest.raises(pullback.InvalidArgument, match=r"x has shape \(1,\)"):
        ti.ad.Objective(print, loss, x).fun([1])


def test_an_error_leaves_the_fields_as_they_were(interpreter):
    x, loss = field_of([1.0, 2.0]), field_of(0.0)
    with pytest.raises(ZeroDivisionError):
        ti.ad.Objective(lambda: x.fill(0) or 1 / 0, loss, x).hessp([5, 6], [1, 1])
    assert_values(x, [1, 2])


def test_newton_cg_beats_adam_in_the_example(tmp_path):
    done = run_python(ROOT / "examples/hot_plate.py", "--iterations", 6, "--output", "plate.png", folder=tmp_path)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    newton, adam = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert newton < adam
    assert matplotlib.image.imread(tmp_path / "plate.png").std() > 0.05


def test_swapped_buffers_are_swapped_back(machine_code):
    @ti.data_oriented
    class Buffers:
        def __init__(self):
            self.now, self.next, self.gain, self.loss = (field_of(value) for value in (1.0, 7.0, 2.0, 0.0))

        @ti.kernel
        def advance(self, now: ti.template(), next: ti.template()):
            next[None] = now[None] * self.gain[None]

        def run(self):
            for _ in range(3):
                self.advance(self.now, self.next)
                self.now, self.next = self.next, self.now
            self.loss[None] = self.now[None]

    buffers = Buffers()
    objective = ti.ad.Objective(lambda: buffers.run(), buffers.loss, buffers.gain)
    assert [objective.fun(np.array([gain])) for gain in (2.0, 3.0)] == [8, 27]
    assert ti.ad.hvp(buffers.run, buffers.loss, buffers.gain, 1.0) == 12
    assert buffers.now[None] == 1
