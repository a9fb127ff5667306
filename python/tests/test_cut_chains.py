"""A gradient stops only where the user has said so."""

import numpy as np
import pytest
from support import field_of, integers_of, refused, uniform

import pullback
import pullback.taichi as ti

START = uniform(4)


def slopes(program, x, loss):
    """On a tape, and summed in forward mode."""
    with ti.ad.Tape(loss):
        program()
    loss[None] = 0
    with ti.ad.FwdMode(loss, x, np.ones(x.shape)):
        program()
    np.testing.assert_allclose(loss.dual[None], x.grad.to_numpy().sum())
    return x.grad.to_numpy()


def assert_refused_in_both_modes(program, x, loss, text):
    for mode in ti.ad.Tape(loss), ti.ad.FwdMode(loss, x, np.ones(x.shape)):
        with refused(pullback.GradientError, text), mode:
            program()


@ti.kernel
def square(source: ti.template(), scratch: ti.template()):
    for i in source:
        scratch[i] = source[i] ** 2  # here


@ti.kernel
def square_array(source: ti.template(), scratch: ti.types.ndarray()):
    for i in source:
        scratch[i] = source[i] ** 2  # here


@ti.kernel
def add_up(values: ti.template(), loss: ti.template()):
    for i in values:
        loss[None] += values[i]


@ti.kernel
def add_up_array(values: ti.types.ndarray(), loss: ti.template()):
    for i in values:
        loss[None] += values[i]


def test_a_chain_through_a_field_without_needs_grad_is_an_error(engine):
    x, y, loss, scratch, array = (
        field_of(START),
        field_of(START),
        field_of(0.0),
        ti.field(float, 4),
        ti.ndarray(float, 4),
    )

    def through_python():
        scratch[1] = x[0] * 2  # here
        add_up(scratch, loss)

    def out_through_python():
        square(x, scratch)
        loss[None] = scratch[2] + x[0]

    for program in (
        lambda: (square(x, scratch), add_up(scratch, loss)),
        lambda: (square(x, scratch), y.copy_from(scratch), add_up(y, loss)),
        lambda: (square_array(x, array), add_up_array(array, loss)),
        through_python,
        out_through_python,
    ):
        assert_refused_in_both_modes(program, x, loss, "scratch was created without needs_grad")


def test_pictures_targets_and_integers_raise_nothing(engine):
    x, loss, scratch, picture = field_of(START), field_of(0.0), ti.field(float, 4), ti.field(float, 4)
    rows = ti.field(float, (2, 4))

    @ti.kernel
    def keep_and_choose():
        for i in x:
            rows[1, i] = x[i]
        for i in x:
            loss[None] += rows[0, i] + (x[i] if picture[i] > 0 else 0.0) + int(picture[i]) + ti.floor(picture[i])

    def program():
        square(x, scratch)
        square(scratch, picture)
        scratch.fill(1)
        add_up(scratch, loss)
        keep_and_choose()

    np.testing.assert_allclose(slopes(program, x, loss), 1)


@pytest.mark.parametrize(
    ("needs_grad", "infer_grad", "variable", "flows"),
    [
        (True, False, "", True),
        (False, True, "", False),
        (None, True, "0", True),
        (None, False, "", False),
        (None, None, "1", True),
        (None, None, "0", False),
    ],
)
def test_the_user_says_whether_it_flows(monkeypatch, needs_grad, infer_grad, variable, flows):
    monkeypatch.setenv("PULLBACK_INFER_GRAD", variable)
    ti.init(default_fp=ti.f64, infer_grad=infer_grad)
    x, loss = field_of(START), field_of(0.0)
    scratch, other = (ti.field(float, 4, needs_grad=needs_grad) for _ in range(2))
    array = ti.ndarray(float, 4, needs_grad=needs_grad)

    def program():
        square(x, scratch)
        square_array(x, array)
        other[0] = 3 * x[0]
        for values in x, scratch, other:
            add_up(values, loss)
        add_up_array(array, loss)

    program()
    np.testing.assert_allclose(slopes(program, x, loss), 1 + flows * (4 * START + [3, 0, 0, 0]))


def test_a_bad_infer_grad_is_refused(monkeypatch):
    monkeypatch.setenv("PULLBACK_INFER_GRAD", "yes")
    with pytest.raises(pullback.InvalidArgument, match="PULLBACK_INFER_GRAD is 'yes' but must be 0 or 1"):
        ti.init()


def test_a_kernel_cannot_pass_a_gradient_through_a_numpy_array(engine):
    x, loss = field_of(START), field_of(0.0)

    @ti.kernel
    def through(scratch: ti.types.ndarray()):
        for i in x:
            scratch[i] = x[i] ** 2  # here
        for i in x:
            loss[None] += scratch[i]

    @ti.kernel
    def stopped(scratch: ti.types.ndarray(needs_grad=False)):
        for i in x:
            scratch[i] = x[i] ** 2
        for i in x:
            loss[None] += scratch[i] * x[i]

    assert_refused_in_both_modes(lambda: through(np.zeros(4)), x, loss, "no room for a gradient")
    np.testing.assert_allclose(slopes(lambda: stopped(np.zeros(4)), x, loss), START**2)


def test_under_no_grad_a_new_value_is_a_cut_and_an_update_is_not(engine):
    x, y, other, scratch, loss = field_of(START), field_of(START), field_of(START), field_of(START), field_of(0.0)
    chosen = integers_of([2, 0])

    @ti.kernel
    def clear_chosen():
        for k in chosen:
            y[chosen[k]] = other[k]

    @ti.kernel
    def clamp():
        for i in y:
            if y[i] > 1:
                y[i] = 1

    @ti.kernel
    def update():
        for i in y:
            y[i] = ti.floor(4 * y[i]) + x[i]
            y[i] += x[i]
            ti.atomic_min(y[i], 0.5)

    def print_and_reset():
        assert y[1] > 0
        y[1] = 0.5

    def halve():
        y[1] /= 2

    for change, passes in [
        (clear_chosen, [0, 1, 0, 1]),
        (clamp, START**2 <= 1),
        (update, 1),
        (lambda: (square(y, scratch), square(scratch, y)), 1),
        (lambda: square(other, y), 0),
        (lambda: y.fill(0), 0),
        (lambda: y.from_numpy(y.to_numpy() * 2), 1),
        (print_and_reset, [1, 0, 1, 1]),
        (halve, 1),
    ]:

        def program(change=change):
            square(x, y)
            ti.ad.no_grad(change)()
            add_up(y, loss)
            add_up(x, loss)

        np.testing.assert_allclose(slopes(program, x, loss), 1 + 2 * START * np.array(passes))


def test_seeds_that_are_mixed_with_earlier_gradients_are_refused(machine_code):
    x, y, loss = field_of(START), field_of(START), field_of(0.0)

    @ti.kernel
    def seed_some():
        for i in y:
            if x[i] > 1:
                y.grad[i] = 5  # here

    @ti.kernel
    def add_seeds():
        for i in y:
            y.grad[i] += 5  # here

    def add_seed():
        y.grad[0] += 5  # here

    def run(**options):
        with ti.ad.Tape(loss, **options):
            square(x, y)
            add_up(y, loss)
        return x.grad.to_numpy()

    for seed in seed_some, add_seeds, add_seed:
        run()
        seed()
        with refused(pullback.GradientError, "Clear scratch.grad before seeding"):
            run(clear_gradients=False)
    run()
    assert y.grad[0] == 1
    y.grad[0] = 5
    x.grad[1] *= 0.5
    np.testing.assert_allclose(run(clear_gradients=False), 2 * START * [7, 1.5, 2, 2])
    seed_some()
    y.grad.fill(0)
    x.grad.fill(0)
    seed_some()
    np.testing.assert_allclose(run(clear_gradients=False), 2 * START * (1 + 5 * (START > 1)))
