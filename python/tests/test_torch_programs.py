"""Random programs that mix launches with PyTorch's operators, views and grad modes, against PyTorch alone."""

import random

import pytest
import torch
from torch.testing import assert_close
from torch_cases import QUIET
from torch_kernels import Array, Saving, wave

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = [QUIET, pytest.mark.usefixtures("interpreter")]

N, PROGRAMS = 3, 150


@ti.kernel
def update(x: Array, y: Array):
    for i in x:
        y[i] = ti.cos(y[i]) * x[i]


@ti.kernel
def drain(field: ti.template(), y: Array):
    for i in y:
        y[i] += field[i] ** 2


@ti.kernel
def measure(x: Array, loss: Array):
    for i in x:
        loss[None] += (i + 1) * ti.sin(x[i])


class Kernels:
    store, update, measure, sine = map(staticmethod, (wave, update, measure, Saving.apply))

    def __init__(self, field):
        self.load = field.from_torch
        self.drain = lambda y: drain(field, y)
        field.fill(0)


class Operators:
    store = staticmethod(lambda x, y: y.copy_(x.clone().sin()))
    update = staticmethod(lambda x, y: y.copy_(y.clone().cos() * x.clone()))
    measure = staticmethod(lambda x, loss: loss.add_((torch.arange(1, N + 1) * x.clone().sin()).sum()))
    sine = staticmethod(torch.sin)
    field = torch.zeros(N)

    def load(self, x):
        self.field = x.clone()

    def drain(self, y):
        y.add_(self.field**2)


def run(seed, steps, inputs, loss):
    choose, tensors, rows = random.Random(seed), list(inputs), {}

    def pick():
        """A place, and a tensor for it: the whole, a new view or one that was used before."""
        k, row, is_new = choose.randrange(len(tensors)), choose.randrange(2), choose.random() < 0.6
        if tensors[k].ndim == 1:
            return (k, 0), tensors[k] if is_new else tensors[k][:]
        if is_new or (k, row) not in rows:
            rows[k, row] = tensors[k][row]
        return (k, row), rows[k, row]

    def add(tensor):
        tensors.append(tensor)
        if choose.random() < 0.9:
            steps.measure(tensor.view(-1)[:N], loss)

    for _ in range(choose.randrange(2, 12)):
        (source, x), (target, y) = pick(), pick()
        match choose.randrange(10):
            case 0 | 1 if source != target:
                steps.store(x, y)
            case 2 | 3 if source != target:
                steps.update(x, y)
            case 4:
                add(torch.stack([x, y]) if choose.random() < 0.5 else x.clone().exp() + y)
            case 5:
                add(steps.sine(x.clone()) * 1)
            case 6 if target[0] >= len(inputs):
                y.add_(3 * x)
            case 7:
                steps.load(x)
            case 8:
                steps.drain(y)
            case 9:
                with torch.no_grad():
                    steps.store(x, constant := torch.zeros_like(x))
                add(constant * y.clone())
    for _ in range(3):
        steps.measure(pick()[1], loss)
    return loss


def make_inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in (N, N, (2, N))]


def outcome(loss, inputs):
    return [loss.detach(), *(torch.zeros_like(each) if each.grad is None else each.grad for each in inputs)]


def by_backward(function, seed, steps):
    inputs = make_inputs(seed)
    loss = function(seed, steps, [each * 1 for each in inputs], torch.zeros((), dtype=torch.float64))
    loss.backward()
    return outcome(loss, inputs)


def test_in_a_differentiable_function():
    field = ti.field(ti.f64, N)
    for seed in range(PROGRAMS):
        expected = by_backward(run, seed, Operators())
        assert_close(by_backward(differentiable(run), seed, Kernels(field)), expected, msg=f"program {seed}")


def test_on_a_tape():
    field, refusals = ti.field(ti.f64, N, needs_grad=True), 0
    for seed in range(PROGRAMS):
        inputs, loss = make_inputs(seed), torch.zeros((), dtype=torch.float64, requires_grad=True)
        try:
            with ti.ad.Tape(loss, clear_gradients=True):
                run(seed, Kernels(field), inputs, loss)
        except pullback.GradientError:
            refusals += 1
        else:
            assert_close(outcome(loss, inputs), by_backward(run, seed, Operators()), msg=f"program {seed}")
    assert refusals < PROGRAMS / 10
