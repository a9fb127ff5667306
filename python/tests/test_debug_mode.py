"""What `debug=True` finds in machine code, and that it changes no value."""

import numpy as np
import pytest
from support import assert_values, field_of, refused, uniform

import pullback
import pullback.taichi as ti


@pytest.fixture
def debug(engine):
    ti.init(debug=True)


def test_an_infinity_is_traced_although_the_gradient_that_met_it_is_gone(debug, retain_grad):
    x, loss = field_of([4.0, 1.0, 0.0] * 7, ti.f32), field_of(0.0, ti.f32)

    @ti.kernel
    def in_place(rounds: int):
        scale = loss[None] + 2
        for i in x:
            value = x[i] * scale
            for k in range(rounds):
                if k == 1:
                    value = ti.sqrt(value)  # here
                value *= ti.exp(value * 0.01)
            x[i] = value + (i < 20) * 1.0

    @ti.kernel
    def measure():
        loss[None] += x[20]

    with refused(pullback.GradientError, "kernel in_place, a NaN reaches x.grad[20]. It first arises"):
        with ti.ad.Tape(loss, retain_grad=retain_grad):
            in_place(3)
            measure()
    with ti.ad.Tape(loss):
        measure()
    assert_values(x.grad, np.arange(21) == 20)


def test_a_gradient_that_was_not_finite_before_is_blamed_on_its_read(debug):
    x, y = field_of([1.0, 2.0], ti.f32), field_of([0.0, 0.0], ti.f32)

    @ti.kernel
    def double():
        for i in x:
            value = 2 * x[i]
            y[i] = value  # here

    y.grad[1] = np.inf
    with refused(pullback.GradientError, "an infinity reaches x.grad[1]. It comes from a value that is not finite"):
        double.grad()


def test_values_and_gradients_have_the_same_bits_with_and_without(machine_code):
    def run(debug):
        ti.init(debug=debug, deterministic=True)
        x, w, loss = (field_of(each, ti.f32) for each in (uniform((300, 301)), 0.3, 0.0))

        @ti.kernel
        def measure():
            for i, j in x:
                assert ti.exp(x[i, j]) < 9
                loss[None] += ti.sin(w[None] * x[i, j]) * ti.select(j > 0, x[i, j - 1], 1)

        with ti.ad.Tape(loss):
            measure()
        assert loss[None] > 0
        return [field.to_numpy().tobytes() for field in (loss, w.grad, x.grad)]

    assert run(True) == run(False)
