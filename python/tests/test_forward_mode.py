import numpy as np
import pytest
from support import assert_values, assert_zero, complex_step, field_of, uniform

import pullback.taichi as ti

X = uniform(11)
DIRECTION = uniform(11, seed=1, low=-1)


def test_the_dual_is_the_derivative_along_the_seed(engine):
    x, state, peak, loss = field_of(X), field_of(np.zeros(11)), field_of(-9.0), field_of(0.0)

    @ti.kernel
    def simulate():
        gain = ti.sqrt(x[0])
        for i in x:
            state[i] = x[i]
            while state[i] < 4:
                state[i] = state[i] * 1.5 + ti.sin(x[i]) * gain
            ti.atomic_max(peak[None], state[i])
        for i in x:
            loss[None] += state[i] * peak[None]

    def model(x):
        state = x.copy()
        for i in range(len(x)):
            while state[i].real < 4:
                state[i] = state[i] * 1.5 + np.sin(x[i]) * np.sqrt(x[0])
        return np.sum(state * state[np.argmax(state.real)])

    with ti.ad.FwdMode(loss=loss, param=x, seed=DIRECTION):
        simulate()
    assert_values(loss, model(X))
    assert_values(loss.dual, complex_step(model, X) @ DIRECTION)
    assert_zero(x.dual)


def test_a_store_replaces_the_dual_and_each_block_starts_afresh(engine):
    x, y, loss = field_of(2.0), field_of(0.0), field_of(0.0)

    @ti.kernel
    def square():
        y[None] = x[None] ** 2

    @ti.kernel
    def add():
        loss[None] += y[None] * x[None]

    for _ in range(2):
        with ti.ad.FwdMode(loss, x):
            square()
            square()
            add()
            y[None] = 7
            add()
        assert loss.dual[None] == 3 * 2.0**2 + 7


def test_the_result_of_a_shared_atomic_is_that_of_running_in_order(engine):
    x, total, loss = field_of(X), field_of(0.0), field_of(0.0)

    @ti.kernel
    def running_sum():
        for i in x:
            loss[None] += ti.atomic_add(total[None], x[i])

    with ti.ad.FwdMode(loss, x, DIRECTION):
        running_sum()
    assert_values(loss.dual, np.cumsum(DIRECTION)[:-1].sum())


def test_a_field_that_is_seeded_inside_keeps_its_seed_when_it_gets_its_value(machine_code):
    x, other, loss = field_of(2.0), field_of(0.0), field_of(0.0)
    with ti.ad.FwdMode(loss, x):
        other.dual[None] = 10
        other[None] = 3
        loss[None] = x[None] * other[None]
    assert loss.dual[None] == 23


def test_bad_arguments_are_named(interpreter):
    x, loss = field_of(X), field_of(0.0)
    with pytest.raises(ValueError, match="seed is missing but must have one for each of the 11"):
        ti.ad.FwdMode(loss, x)
    with pytest.raises(ValueError, match="seed has 2 numbers"):
        ti.ad.FwdMode(loss, x, [1, 0])
    with pytest.raises(ValueError, match="has no gradient"):
        ti.ad.FwdMode(loss, field_of(1.0, needs_grad=False))
