"""Gradients that meet the host: seeds, earlier tapes, host writes and indices that leave their axis."""

import numpy as np
import pytest
from support import assert_values, field_of, refused, uniform

import pullback
import pullback.taichi as ti

X = uniform(6)


@ti.kernel
def triple(source: ti.template(), target: ti.template()):
    for i in source:
        target[i] = 3 * source[i]


@ti.kernel
def total(values: ti.template(), loss: ti.template()):
    for i in values:
        loss[None] += values[i]


@pytest.mark.parametrize("by", ["kernel", "element", "fill"])
def test_seeds_are_carried_back_by_every_tape(engine, by):
    x, y, loss = field_of(X), field_of(X), field_of(0.0)

    @ti.kernel
    def seed():
        for i in y:
            y.grad[i] = 1

    for tapes in (1, 2, 3):
        if by == "element":
            for i in range(6):
                y.grad[i] = 1
        else:
            seed() if by == "kernel" else y.grad.fill(1)
        with ti.ad.Tape(loss, clear_gradients=False):
            triple(x, y)
        assert_values(x.grad, np.full(6, 3 * tapes))


def test_writing_one_gradient_does_not_make_seeds_of_the_others(engine):
    x, y, loss = field_of(X), field_of(X), field_of(0.0)
    for _ in range(2):
        y.grad[0] = 0
        with ti.ad.Tape(loss, clear_gradients=False):
            triple(x, y)
            total(y, loss)
    assert_values(x.grad, np.full(6, 6))


def test_earlier_gradients_can_be_read_and_cleared_inside_a_tape(interpreter):
    x, loss = field_of(X), field_of(0.0)
    with ti.ad.Tape(loss):
        total(x, loss)
    with ti.ad.Tape(loss, clear_gradients=False):
        assert x.grad[0] == 1
        x.grad[0] = 0
        total(x, loss)
    assert_values(x.grad, [1, 2, 2, 2, 2, 2])


def test_reading_one_component_does_not_make_an_update_of_another(interpreter):
    x, loss = field_of(2.0), field_of(0.0)
    v = ti.Vector.field(2, ti.f64, (), needs_grad=True)

    @ti.kernel
    def spread():
        v[None] = [x[None], 10 * x[None]]

    @ti.kernel
    def gather():
        loss[None] = v[None].sum()

    with ti.ad.Tape(loss):
        spread()
        assert v[None][0] == 2
        v[None][1] = 0
        gather()
    assert x.grad[None] == 1


def test_forward_mode_treats_the_host_and_cuts_as_a_tape_does(interpreter):
    x, hidden, loss = field_of([2.0]), field_of([0.0], needs_grad=False), field_of(0.0)
    with ti.ad.FwdMode(loss, x):
        x[0] = 5
        total(x, loss)
        loss[None] += 1
        x[0] = 7
        total(x, loss)
        triple(x, hidden)
        total(hidden, loss)
    assert loss.dual[None] == 1

    with ti.ad.FwdMode(x, x):
        triple(x, x)
    assert x.dual[0] == 3


def test_a_stray_index_that_meets_another_access_is_never_silent(engine):
    y, loss = field_of(np.ones((3, 2))), field_of(0.0)

    @ti.kernel
    def fill_rows():
        ti.loop_config(serialize=True)
        for i, j in ti.ndrange(2, 3):
            y[i, j] = i + j  # here
            loss[None] += y[i, j] ** 2

    with pytest.warns(pullback.PullbackWarning, match="another element of the field"):
        fill_rows()
        assert_values(y, [[0, 1], [1, 2], [3, 1]])
    with refused(pullback.GradientError, "leaves its axis"), ti.ad.Tape(loss):
        fill_rows()


def test_stray_reads_lose_no_gradient_on_threads(engine):
    ti.init(default_fp=ti.f64, check_out_of_bound=False)
    x, loss = field_of(np.ones((201, 8))), field_of(0.0)

    @ti.kernel
    def overlap():
        for i in range(200):
            for j in range(16):
                loss[None] += x[i, j]

    with ti.ad.Tape(loss):
        overlap()
    assert_values(x.grad, np.outer([1, *[2] * 199, 1], np.ones(8)))
