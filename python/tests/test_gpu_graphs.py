"""Launches that keep coming back go to the driver as graphs."""

import numpy as np
import pytest
import simulator
from support import assert_values, complex_step, field_of, integers_of, uniform

import pullback.taichi as ti

N, STEPS = 8, 400


def make_tape():
    x, y, loss = field_of(uniform(N)), field_of(np.zeros(N)), field_of(0.0)
    other = integers_of(np.arange(N) // 2)

    @ti.kernel
    def advance(rate: float):
        for i in x:
            y[i] = ti.sin(x[other[i]] * x[i])
        for i in x:
            x[i] += rate * y[i]

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 2

    def run(rate=1e-3, steps=STEPS):
        x.from_numpy(uniform(N))
        with ti.ad.Tape(loss):
            for step in range(steps):
                advance(rate * (1 + step % 3))
            measure()

    return run, x


def expected_gradient(rate, steps):
    def loss(x):
        for step in range(steps):
            x = x + rate * (1 + step % 3) * np.sin(x[np.arange(N) // 2] * x)
        return np.sum(x**2)

    return complex_step(loss, uniform(N))


@pytest.mark.simulated
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_repeated_tape_settles_into_a_few_calls(gpu, deterministic):
    ti.init(default_fp=ti.f64, deterministic=deterministic)
    run, x = make_tape()
    rounds, gradients = [], set()
    for _ in range(8):
        rounds.append(simulator.count(run))
        gradients.add(x.grad.to_numpy().tobytes())
    first, last = rounds[0], rounds[-1]
    assert last.kernels_run > 4 * STEPS and last.launch_calls < last.kernels_run / 100
    assert (last.node_updates, last.graph_instantiations, last.module_loads) == (0, 0, 0)
    assert last.copies_to_host <= first.copies_to_host <= 2
    assert len(gradients) == 1 or not deterministic
    assert_values(x.grad, expected_gradient(1e-3, STEPS))


def test_arguments_and_lengths_may_change_between_rounds(gpu):
    run, x = make_tape()
    for rate, steps in [(1e-3, 150)] * 4 + [(2e-3, 150), (1e-3, 150), (3e-3, 150), (1e-3, 97), (1e-3, 150)]:
        run(rate, steps)
        assert_values(x.grad, expected_gradient(rate, steps))


def test_a_graph_follows_a_range_that_changes(gpu):
    x = ti.field(int, 400)

    @ti.kernel
    def step(length: int, digit: int):
        for i in range(length):
            x[i] = (x[i] * 3 + digit) % 1009

    expected = np.zeros(400, int)
    for length in (5, 5, 5, 400, 1, 130):
        for digit in range(20):
            step(length, digit)
            expected[:length] = (expected[:length] * 3 + digit) % 1009
        np.testing.assert_array_equal(x.to_numpy(), expected)
