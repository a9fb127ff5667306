"""A small cloth, whole: gathers, a run-time inner loop, accumulated forces and state indexed by time."""

import numpy as np
import pytest
from support import assert_values, complex_step, field_of, uniform

import pullback.taichi as ti

N, STEPS, DT, REST = 5, 12, 0.02, 0.25
PARAMETERS = np.array([30.0, 1.5])
START = REST * np.moveaxis(np.indices((N, N, 1))[..., 0], 0, -1) + uniform((N, N, 3), low=-0.05, high=0.05)
FREE = (np.arange(N) > 0)[:, None, None]


def reference_loss(parameters, position):
    stiffness, drag = parameters
    velocity = np.zeros_like(position)
    for _ in range(1, STEPS):
        force = np.array([0, 0, -9.8]) + 0 * stiffness * position
        for near, far in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
            d = position[far] - position[near]
            pull = stiffness * (1 / REST - 1 / np.sqrt(np.sum(d * d, -1, keepdims=True))) * d
            force[near] += pull
            force[far] -= pull
        velocity = FREE * (velocity + DT * force) * np.exp(-DT * drag)
        position = position + DT * velocity
    return np.sum(position[-1] ** 2)


BY_PARAMETERS = complex_step(lambda parameters: reference_loss(parameters, START), PARAMETERS)
BY_START = complex_step(lambda start: reference_loss(PARAMETERS, start), START)


@pytest.mark.parametrize("dummy_line", [False, True])
def test_the_gradient_is_true_with_and_without_a_dummy_line(engine, dummy_line):
    position, velocity, force = (ti.Vector.field(3, float) for _ in range(3))
    ti.root.dense(ti.ijk, (STEPS, N, N)).place(position, velocity, force)
    ti.root.lazy_grad()
    parameters, loss = field_of(PARAMETERS), field_of(0.0)

    @ti.kernel
    def advance(t: int):
        for i, j in ti.ndrange(N, N):
            if ti.static(dummy_line):
                force[t, i, j] += velocity[t - 1, i, j] * 0.0
            for k in range(4):
                other = ti.Vector([i, j]) + (2 * (k % 2) - 1) * ti.Vector.unit(2, k // 2)
                if (0 <= other < N).all():
                    d = position[t - 1, other] - position[t - 1, i, j]
                    force[t, i, j] += parameters[0] * (d.norm() / REST - 1) * d.normalized()
            if i > 0:
                velocity[t, i, j] = (velocity[t - 1, i, j] + DT * force[t, i, j]) * ti.exp(-DT * parameters[1])
            position[t, i, j] = position[t - 1, i, j] + DT * velocity[t, i, j]

    @ti.kernel
    def measure():
        for j in range(N):
            loss[None] += position[STEPS - 1, N - 1, j].norm_sqr()

    position.from_numpy(np.broadcast_to(START, (STEPS, N, N, 3)))
    for retain_grad in (True, False):
        force.fill([0, 0, -9.8])
        with ti.ad.Tape(loss, retain_grad=retain_grad):
            for t in range(1, STEPS):
                advance(t)
            measure()
        assert_values(loss, reference_loss(PARAMETERS, START))
        assert_values(parameters.grad, BY_PARAMETERS)
        gradient = position.grad.to_numpy()
        np.testing.assert_allclose(gradient[0], BY_START, atol=1e-11)
        np.testing.assert_allclose(gradient[-1, -1], 2 * retain_grad * position.to_numpy()[-1, -1], atol=1e-11)
