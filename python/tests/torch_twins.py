"""Differentiable functions of every kind, each beside the same in PyTorch. All take a vector of N and one of STEPS."""

import numpy as np
import torch

import pullback.taichi as ti
from pullback.torch import differentiable

N, STEPS = 4, 3
Array = ti.types.ndarray()
TWINS = {}


def twin(make):
    TWINS[make.__name__] = make
    return make


@ti.kernel
def push(t: int, pushes: Array, x: Array, out: Array):
    for i in x:
        out[i] = ti.sin(x[i]) * pushes[t] + x[(i + 1) % N] ** 2


def plain_push(t, pushes, x):
    return x.sin() * pushes[t] + x.roll(-1) ** 2


def plain_pushes(x, pushes):
    for t in range(STEPS):
        x = plain_push(t, pushes, x)
    return x


@twin
def tensors():
    @differentiable
    def ours(x, pushes):
        now, spare = x.clone(), torch.empty(N, dtype=x.dtype)
        for t in range(STEPS):
            push(t, pushes, now, spare)
            now, spare = spare, now
        return now

    return ours, plain_pushes


@twin
def views():
    @differentiable
    def ours(x, pushes):
        states = torch.ones(N, STEPS + 1, dtype=x.dtype)
        columns = [states[:, t] for t in range(STEPS + 1)]
        push(0, pushes, x, columns[1])
        for t in range(1, STEPS):
            push(t, pushes, columns[t], columns[t + 1])
        return states[:, -1] * states[:, 0]

    return ours, plain_pushes


@twin
def rows_of_one_tensor():
    @ti.kernel
    def step(t: int, states: Array, u: Array):
        for i in u:
            states[t + 1, i] += ti.sin(states[t, i]) * u[i]

    @differentiable
    def ours(x, pushes):
        states = x.repeat(STEPS + 1, 1)
        for t in range(STEPS):
            step(t, states, states[t].clone().cos() * pushes[t])
        return states.prod(0)

    def theirs(x, pushes):
        states = [x]
        for t in range(STEPS):
            states.append(x + states[t].sin() * states[t].cos() * pushes[t])
        return torch.stack(states).prod(0)

    return ours, theirs


class Springs:
    """Its state is updated in place, and the gain is a constant that no call sets."""

    def __init__(self):
        self.state, self.gain = ti.Vector.field(2, float, N, offset=-1), ti.field(float, ())
        self.gain[None] = 0.5

    @ti.kernel
    def start(self, x: Array):
        for i in self.state:
            self.state[i] = [x[i + 1], 1]

    @ti.kernel
    def step(self, t: int, pushes: Array):
        for i in self.state:
            self.state[i][1] += pushes[t] * ti.sin(self.state[i][0])
            self.state[i][0] += self.gain[None] * self.state[i][1] ** 2

    def position(self):
        return self.state.to_torch()[:, 0].contiguous()


def plain_springs(x, pushes, control=lambda x, push: push):
    v = torch.ones_like(x)
    for t in range(STEPS):
        v = v + control(x, pushes[t]) * x.sin()
        x = x + 0.5 * v**2
    return x


@twin
def fields():
    springs = Springs()

    @differentiable
    def ours(x, pushes):
        springs.start(x)
        for t in range(STEPS):
            springs.step(t, pushes)
        return springs.position()

    return ours, plain_springs


@twin
def a_network_in_the_loop():
    springs, network = Springs(), torch.nn.Linear(N, 1).double()

    def control(x, push):
        return network(x).tanh() * push

    @differentiable
    def ours(x, pushes):
        springs.start(x)
        for t in range(STEPS):
            springs.step(0, control(springs.position(), pushes[t]))
        return springs.position()

    return ours, lambda x, pushes: plain_springs(x, pushes, control)


@twin
def state_by_time_and_ndarrays():
    states, last, picks = ti.field(float, (STEPS + 1, N)), ti.ndarray(float, N), ti.field(int, N)
    weights = np.zeros(N)

    @ti.kernel
    def step(t: int, u: Array, weights: Array, last: Array):
        for i in picks:
            picks[i] = (picks[i] + 1) % N
            states[t + 1, i] += ti.sin(states[t, picks[i]]) * u[i] * weights[i]
            last[i] = states[t + 1, i]

    @differentiable
    def ours(x, pushes):
        states.from_torch(x.expand(STEPS + 1, N))
        picks.from_numpy(np.arange(N))
        last.from_torch(x)
        for t in range(STEPS):
            weights[:] = np.arange(N) + t
            step(t, last.to_torch() * pushes[t], weights, last)
        return states.to_torch().prod(0) + picks.to_torch()

    def theirs(x, pushes):
        rows = [x]
        for t in range(STEPS):
            rows.append(x + rows[t].roll(-1 - t).sin() * rows[t] * pushes[t] * (torch.arange(N) + t))
        return torch.stack(rows).prod(0) + torch.arange(N).roll(-STEPS)

    return ours, theirs


@twin
def branches_and_bounds_from_data():
    values, count = ti.field(float, N), ti.field(int, ())

    @ti.kernel
    def update(x: Array, pushes: Array):
        count[None] = 1 + int(x[0] > 0) * 2
        for i in range(count[None]):
            if x[i] * pushes[0] > 0:
                values[i] = x[i] ** 3 * pushes[1]

    @differentiable
    def ours(x, pushes):
        values.fill(2)
        update(x, pushes)
        return values.to_torch()

    def theirs(x, pushes):
        return torch.where((torch.arange(N) < 1 + (x[0] > 0) * 2) & (x * pushes[0] > 0), x**3 * pushes[1], 2)

    return ours, theirs


@twin
def tracked_numbers():
    values = ti.field(float, N)

    @ti.kernel
    def scale(factor: float, u: Array) -> float:
        total = 0.0
        for i in values:
            values[i] *= factor * u[0]
            total += values[i] ** 2
        return total

    @differentiable
    def ours(x, pushes):
        values.from_torch(x)
        factor = values[0]
        for t in range(STEPS):
            factor = ti.cos(scale(factor, pushes[t:] * 1) + factor) / 2 + values[1]
            assert f"{factor:.3f}"
        values[2] = factor * factor
        return values.to_torch() * factor

    def theirs(x, pushes):
        factor = x[0]
        for t in range(STEPS):
            x = x * factor * pushes[t]
            factor = ((x**2).sum() + factor).cos() / 2 + x[1]
        return torch.where(torch.arange(N) == 2, factor * factor, x) * factor

    return ours, theirs


@twin
def custom_gradients():
    held = ti.field(float, N)

    @ti.ad.grad_replaced
    @ti.kernel
    def cube(x: Array):
        for i in x:
            held[i] += x[i] ** 3

    @ti.ad.grad_for(cube)
    @ti.kernel
    def cube_gradient(x: Array):
        for i in x:
            x.grad[i] += 3 * x[i] ** 2 * held.grad[i]

    @differentiable
    def ours(x, pushes):
        held.fill(0)
        cube(x)
        cube(held.to_torch() * pushes[0])
        return held.to_torch().sin()

    return ours, lambda x, pushes: (x**3 + (x**3 * pushes[0]) ** 3).sin()


@twin
def a_memory_limit():
    springs = Springs()

    @differentiable(memory_limit=16_000)
    def ours(x, pushes):
        springs.start(x)
        springs.gain[None] = 0.01
        small = pushes / 50
        for t in range(30):
            springs.step(t % STEPS, small)
        return springs.position()

    def theirs(x, pushes):
        v = torch.ones_like(x)
        for t in range(30):
            v = v + pushes[t % STEPS] / 50 * x.sin()
            x = x + 0.01 * v**2
        return x

    return ours, theirs


@twin
def calls_in_a_row():
    ours, theirs = fields()
    return (lambda x, pushes: ours(ours(x, pushes).sin(), pushes)), lambda x, p: theirs(theirs(x, p).sin(), p)
