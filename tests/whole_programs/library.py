"""The fields and kernels that random programs draw on.

Pullback compiles this file. The model runs it as plain Python, with stand-ins for what it imports.
"""

import functools  # noqa: F401
import math  # noqa: F401

import numpy as np
import torch  # noqa: F401

import pullback.taichi as ti

N = 4
Field = ti.template()
Array = ti.types.ndarray()
Pair = ti.types.vector(2, ti.f64)

x, w, y, z, s, front, back, scratch = (ti.field(ti.f64, N, needs_grad=True) for _ in range(8))
fixed = ti.field(ti.f64, N, needs_grad=False)
plain = ti.field(ti.f64, N)
row = ti.ndarray(ti.f64, N, needs_grad=True)
fixed_row = ti.ndarray(ti.f64, N, needs_grad=False)
plain_row = ti.ndarray(ti.f64, N)
v = ti.Vector.field(2, ti.f64, N, needs_grad=True)
grid = ti.field(ti.f64, (2, N), needs_grad=True)
loss = ti.field(ti.f64, (), needs_grad=True)
index = ti.field(ti.i32, N)
target, rate, memory = y, 0.5, 0.5


@ti.kernel
def measure(f: Field, scale: ti.f64):
    for i in f:
        loss[None] += ti.sin(scale * f[i] + i)


@ti.kernel
def energy(f: Field) -> ti.f64:
    total = 0.0
    for i in f:
        total += ti.cos(f[i] + i) / N
    return total


@ti.kernel
def moments(scale: ti.f64) -> Pair:
    return ti.Vector([ti.sin(scale * y[0]), x[1] * ti.cos(z[2])])


@ti.kernel
def advance(f: Field, dt: ti.f64):
    for i in f:
        f[i] += ti.sin(dt) * ti.cos(f[i] * w[i])


@ti.kernel
def transform(source: Field, f: Field):
    for i in f:
        f[i] = ti.sin(source[i]) + 0.3 * x[i]


@ti.kernel
def accumulate(source: Field, f: Field):
    for i in f:
        f[i] += 0.5 * ti.tanh(source[i])


@ti.kernel
def clamp(f: Field):
    for i in f:
        if f[i] > 0.77:
            f[i] = 0.6


@ti.kernel
def assign(f: Field, k: ti.i32, value: ti.f64):
    f[k] = value


@ti.kernel
def add_stopped(f: Field):
    for i in f:
        ti.stop_grad(f)
        loss[None] += ti.sin(f[i]) * w[i]


@ti.kernel
def add_constant(f: Field):
    for i in f:
        loss[None] += ti.sin(ti.ad.constant(f[i] * x[i]) + f[i])


@ti.kernel
def spread(f: Field):
    for i in v:
        v[i] = ti.Vector([ti.sin(f[i]), v[i][0] * w[i]])


@ti.kernel
def measure_along(direction: Pair):
    for i in v:
        loss[None] += ti.sin(v[i].dot(direction) + i)


@ti.kernel
def export(f: Field, out: Array):
    for i in f:
        out[i] = ti.sin(f[i] + 1)


@ti.kernel
def absorb(values: Array, f: Field):
    for i in f:
        f[i] = 0.5 * f[i] + ti.sin(values[i])


@ti.kernel
def scale_array(values: Array, scale: ti.f64):
    for i in range(N):
        values[i] = ti.sin(values[i] * scale) + w[i]


@ti.kernel
def measure_array(values: Array):
    for i in range(N):
        loss[None] += ti.cos(values[i] + x[i])


@ti.kernel
def measure_detached(values: ti.types.ndarray(needs_grad=False)):
    for i in range(N):
        loss[None] += ti.cos(values[i] + x[i])


# What kernels capture, and programs bind again.


@ti.kernel
def damp():
    for i in target:
        target[i] = rate * target[i] + 0.2 * w[i]


@ti.data_oriented
class Body:
    @ti.kernel
    def step(self):
        for i in self.new:
            self.new[i] = self.rate * ti.sin(self.old[i]) + self.old[(i + 1) % N] * x[i]

    def swap(self):
        self.old, self.new = self.new, self.old


body = Body()


# Loops whose iterations meet.


@ti.kernel
def scan(f: Field, gain: ti.f64):
    for i in range(N - 1):
        f[i + 1] = ti.sin(f[i] * gain) + x[i]


@ti.kernel
def running_sum(f: Field):
    total = 0.0
    for i in f:
        total = total * 0.5 + f[i]
    loss[None] += ti.sin(total)


@ti.kernel
def gather(source: Field, f: Field):
    for i in f:
        f[i] = ti.sin(source[index[i]])


@ti.kernel
def scatter(source: Field, f: Field):
    for i in f:
        f[index[i]] = ti.cos(source[i])


@ti.kernel
def scatter_add(f: Field):
    for i in f:
        f[index[i]] += x[i] * w[i]


@ti.kernel
def store_one_value(f: Field):
    for i in f:
        f[index[i] // 2] = x[0] * w[1]


@ti.kernel
def store_argument(f: Field, value: ti.f64):
    for i in f:
        f[index[i] // 2] = value


@ti.kernel
def smooth(f: Field):
    for i in f:
        f[i] = 0.5 * f[(i + 1) % N] + ti.sin(f[(i + N - 1) % N])


@ti.kernel
def sweep(f: Field, colour: ti.i32):
    for i in f:
        if i % 2 == colour:
            f[i] = 0.5 * f[(i + 1) % N] + ti.sin(f[(i + N - 1) % N])


@ti.kernel
def raise_to(source: Field, f: Field):
    for i in f:
        f[index[i]] = ti.max(f[index[i]], ti.sin(source[i]) * w[i])


# Indices that may be bad.


@ti.kernel
def measure_at(f: Field, k: ti.i32):
    loss[None] += ti.sin(f[k])


@ti.kernel
def measure_neighbours(f: Field, k: ti.i32):
    for i in f:
        loss[None] += ti.sin(f[i] + ti.select(i + k < N, f[i + k], 0.0))


@ti.kernel
def store_in_grid(f: Field, k: ti.i32):
    for i in f:
        grid[0, i + k] = f[i]


@ti.kernel
def measure_grid(k: ti.i32):
    for i in range(N):
        loss[None] += ti.sin(grid[0, i + k] + i)


@ti.kernel
def pick(f: Field, k: ti.i32):
    loss[None] += ti.Vector([f[0], f[1] * x[1], 0.5])[k]


@ti.kernel
def divide(f: Field, k: ti.i32):
    loss[None] += ti.sin(f[3 // k])


# Custom gradients, all of them true.


@ti.ad.grad_replaced
def custom_transform(source, f):
    transform(source, f)


@ti.ad.grad_for(custom_transform)
def custom_transform_back(source, f):
    transform.grad(source, f)


@ti.ad.grad_replaced
@ti.kernel
def squash(f: Field):
    for i in f:
        f[i] = ti.tanh(f[i])


@ti.ad.grad_for(squash)
@ti.kernel
def squash_back(f: Field):
    for i in f:
        f.grad[i] *= 1 - f[i] ** 2


@ti.ad.grad_replaced
def through_scratch(f, *, scale):
    transform(f, scratch)
    measure(scratch, scale)


@ti.ad.grad_for(through_scratch)
def through_scratch_back(f, *, scale):
    transform(f, scratch)
    measure.grad(scratch, scale)
    transform.grad(f, scratch)


@ti.ad.grad_replaced
def forgetful(f):
    through_scratch(f, scale=0.7)


@ti.ad.grad_for(forgetful)
def forgetful_back(f):
    measure.grad(scratch, 0.7)
    transform.grad(f, scratch)


@ti.ad.grad_replaced
def nested(source, f):
    custom_transform(source, f)
    measure(f, 0.9)


@ti.ad.grad_for(nested)
def nested_back(source, f):
    measure.grad(f, 0.9)
    custom_transform.grad(source, f)


@ti.kernel
def project(f: Field, direction: Pair):
    loss[None] += ti.sin(f[0] * direction[0] + f[3] * direction[1])


@ti.ad.grad_replaced
def custom_along(f, direction):
    project(f, direction)


@ti.ad.grad_for(custom_along)
def custom_along_back(f, direction):
    project.grad(f, direction)


@ti.kernel
def weigh(f: Field, weights: Array):
    for i in f:
        loss[None] += weights[i] * f[i]


@ti.ad.grad_replaced
def custom_weigh(f, weights):
    weigh(f, weights)


@ti.ad.grad_for(custom_weigh)
def custom_weigh_back(f, weights):
    for i in range(N):
        f.grad[i] += weights[i] * loss.grad[None]


@ti.ad.no_grad
def quietly(function, *arguments):
    return function(*arguments)


def identity(value):
    return value


def store(f, k, value):
    f[k] = value


def halve(f, k):
    f[k] /= 2


def reset(values):
    """Leaves nothing of the last program. `values` has an array for each field, by name."""
    global target, rate, memory
    target, rate, memory = y, 0.5, 0.5
    body.old, body.new, body.rate, body.memory = front, back, 0.5, 0.5
    index.from_numpy(np.array([2, 0, 3, 1], dtype=np.int32))
    for name, array in values.items():
        globals()[name].from_numpy(array)
