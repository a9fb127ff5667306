"""What the partner of a call with a custom gradient finds."""

import math

import numpy as np
import pytest
import torch
from support import field_of, integers_of, uniform

import pullback
import pullback.taichi as ti

START = uniform(4) / 4


def paired(call, partner):
    marked = ti.ad.grad_replaced(call)
    ti.ad.grad_for(marked)(partner)
    return marked


@ti.kernel
def add_up(values: ti.template(), loss: ti.template()):
    for i in values:
        loss[None] += values[i]


@pytest.mark.parametrize("memory_limit", [None, 3000])
def test_a_partner_finds_state_as_its_call_left_it(engine, memory_limit):
    x, loss = field_of(START), field_of(0.0)

    @ti.kernel
    def step():
        for i in x:
            x[i] = ti.exp(x[i] - 1.5)

    @ti.kernel
    def step_back():
        for i in x:
            x.grad[i] *= x[i]

    with ti.ad.Tape(loss, memory_limit=memory_limit):
        for _ in range(6):
            paired(step, step_back)()
        add_up(x, loss)
    values, slope = START, 1
    for _ in range(6):
        values = np.exp(values - 1.5)
        slope = slope * values
    np.testing.assert_allclose([x.to_numpy(), x.grad.to_numpy()], [values, slope])


def test_a_partner_that_reads_lost_scratch_is_stopped(engine):
    x, scratch, loss = field_of(START), field_of(START), field_of(0.0)

    @ti.kernel
    def prepare(rate: float):
        for i in x:
            scratch[i] = ti.exp(rate * x[i])

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += scratch[i] ** 2

    def call(rate):
        prepare(rate)
        measure()

    def forgetful(rate):
        measure.grad()
        prepare.grad(rate)

    def careful(rate):
        prepare(rate)
        forgetful(rate)

    for partner in forgetful, lambda rate: scratch[0], lambda rate: scratch.to_numpy():
        with pytest.raises(pullback.GradientError, match="of call reads scratch in"), ti.ad.Tape(loss):
            paired(call, partner)(1)
            paired(call, partner)(2)
    with ti.ad.Tape(loss):
        paired(call, careful)(1)
        paired(call, careful)(2)
    np.testing.assert_allclose(x.grad.to_numpy(), 2 * np.exp(2 * START) + 4 * np.exp(4 * START))


def test_a_partner_finds_what_python_wrote_before_its_call(machine_code):
    x, scale, loss = field_of(START), field_of(0.0, needs_grad=False), field_of(0.0)

    def partner():
        x.grad[0] += scale[None]

    with ti.ad.Tape(loss):
        for t in 1, 2:
            scale[None] = t
            paired(lambda: add_up(x, loss), partner)()
    assert (x.grad[0], scale[None]) == (3, 2)


def test_a_partner_gets_its_arguments_as_they_were(machine_code):
    x, loss = field_of(START), field_of(0.0)
    array, tensor, vector, nest, log = np.zeros(2), torch.zeros(2), ti.Vector([0.0, 0.0]), [{"a": [0]}], []
    live = ti.Vector.field(2, float, ())

    def partner(array, tensor, vector, view, log, *, nest):
        log.append([array[0], tensor[0].item(), vector[0], view[0], nest[0]["a"][0]])

    marked = paired(lambda *arguments, nest: add_up(x, loss), partner)
    with ti.ad.Tape(loss):
        for t in 1, 2, 2:
            array[0] = tensor[0] = vector[0] = live[None][0] = nest[0]["a"][0] = t
            marked(array, tensor, vector, live[None], log, nest=nest)
        array[0] = 7
    assert log == [[2] * 5, [2] * 5, [1] * 5]


def test_a_derivative_cannot_cross_a_custom_call_as_a_number(machine_code):
    x, loss = field_of(2.0), field_of(0.0)

    @ti.kernel
    def add(scale: float):
        loss[None] += scale * x[None]

    @ti.kernel
    def cube() -> float:
        return x[None] ** 3

    marked = paired(lambda scale: add(math.sqrt(scale)), lambda scale: add.grad(math.sqrt(scale)))
    for program in lambda: marked(x[None]), lambda: marked(math.exp(x[None])), lambda: add(paired(cube, cube.grad)()):
        with pytest.raises(pullback.GradientError, match=r"ti\.ad\.constant"), ti.ad.Tape(loss):
            program()
    with ti.ad.Tape(loss):
        marked(ti.ad.constant(x[None]) * 8)
        add(ti.ad.no_grad(lambda number: number * 2)(x[None]))
    assert x.grad[None] == 8


@pytest.mark.parametrize("is_marked", [False, True])
def test_an_input_keeps_its_gradient_where_the_tape_cannot_tell_what_was_touched(engine, retain_grad, is_marked):
    w, loss, order = field_of(np.zeros(30)), field_of(0.0), integers_of(np.arange(30))

    @ti.kernel
    def use(t: int):
        loss[None] += w[order[t]] ** 2 + 0 * w[0]

    step = paired(use, use.grad) if is_marked else use
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        for t in range(30):
            w[t] = t
            step(t)
        w[0] = 4
        step(0)
    np.testing.assert_array_equal(w.grad.to_numpy(), 2 * np.arange(30))


class Stepper:
    def __init__(self):
        self.x, self.loss, self.scratch = field_of(2.0), field_of(0.0), ti.field(float, ())
        self.settings, self.cursor, self.size = {"dt": 1.0}, 0, 0.0

    @ti.kernel
    def add(self, dt: float):
        self.loss[None] += dt * self.x[None] + self.scratch[None]

    def advance(self):
        self.add(self.settings["dt"] + self.cursor)

    @ti.ad.grad_replaced
    def step(self):
        self.advance()
        self.cursor += 1

    @ti.ad.grad_for(step)
    def step_back(self):
        self.cursor -= 1
        self.add.grad(self.settings["dt"] + self.cursor)

    @ti.ad.grad_replaced
    def measure(self):
        root = math.sqrt(self.x[None])
        self.size = 2 * root
        self.scratch[None] = root

    @ti.ad.grad_for(measure)
    def measure_back(self):
        pass


def test_a_partner_cannot_use_a_setting_that_has_changed_since_its_call(machine_code):
    stepper = Stepper()
    with ti.ad.Tape(stepper.loss):
        stepper.step()
        stepper.step()
    assert stepper.x.grad[None] == 3
    with pytest.raises(pullback.GradientError, match=r"self.settings\['dt'\], which step"), ti.ad.Tape(stepper.loss):
        for dt in 1.0, 2.0:
            stepper.settings["dt"] = dt
            stepper.step()


def test_a_call_cannot_leave_a_result_where_its_partner_finds_no_gradient(machine_code):
    stepper = Stepper()
    with pytest.raises(pullback.GradientError, match="which measure computes"), ti.ad.Tape(stepper.loss):
        stepper.measure()
        stepper.add(1)
    with pytest.raises(pullback.GradientError, match=r"measure stored in self\.size"), ti.ad.Tape(stepper.loss):
        stepper.measure()
        stepper.scratch.fill(0)
        stepper.add(stepper.size / 2)
    with ti.ad.Tape(stepper.loss):
        stepper.measure()
        stepper.scratch.fill(0)
        stepper.add(stepper.settings["dt"] / 2)
    assert stepper.x.grad[None] == 0.5


def test_a_partner_may_work_a_python_buffer_out_again_but_not_miss_a_change_to_one(machine_code):
    x, loss, buffer, weight = field_of(2.0), field_of(0.0), np.zeros(1), np.ones(1)

    def square():
        buffer[0] = x[None]
        loss[None] += weight[0] * buffer[0] ** 2

    def square_back():
        buffer[0] = x[None]
        x.grad[None] += 2 * weight[0] * buffer[0] * loss.grad[None]

    marked = paired(square, square_back)
    with ti.ad.Tape(loss, retain_grad=False):
        marked()
        x[None] *= 2
        marked()
    assert x.grad[None] == 20
    with pytest.raises(pullback.GradientError, match="weight, which square and its"), ti.ad.Tape(loss):
        marked()
        weight[0] = 3
