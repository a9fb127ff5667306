"""Taichi's autodiff API in its users' idioms. Runs on both implementations, and saves what they must agree on."""

import sys

import numpy as np
import taichi as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)
N, STEPS = 12, 5
results = {}
start = np.random.default_rng(0).uniform(0.5, 1.5, (STEPS + 1, N, 2))

x = ti.Vector.field(2, float)
grid, loss = ti.field(float), ti.field(float)
block = ti.root.dense(ti.i, STEPS + 1).dense(ti.j, N)
for k in range(2):
    block.place(x.get_scalar_field(k))
ti.root.dense(ti.i, 4).place(grid)
ti.root.place(loss)
ti.root.lazy_grad()
x.from_numpy(start)


@ti.kernel
def clear():
    for i in grid:
        grid[i] = 0
        grid.grad[i] = 0


@ti.kernel
def scatter(t: ti.i32):
    for p in range(N):
        grid[p % 4] += ti.sin(x[t, p][0]) * x[t, p][1]


@ti.kernel
def gather(t: ti.i32):
    for p in range(N):
        x[t + 1, p] = x[t, p] * ti.cos(0.2 * grid[(p + 1) % 4])


@ti.kernel
def measure():
    for p in range(N):
        loss[None] += x[STEPS, p].norm_sqr()
    for p in range(N):
        loss[None] += x[STEPS, p][0] * x[1, p][1]
        ti.stop_grad(x)


@ti.ad.grad_replaced
def advance(t):
    clear()
    scatter(t)
    gather(t)


@ti.ad.grad_for(advance)
def advance_grad(t):
    clear()
    scatter(t)
    gather.grad(t)
    scatter.grad(t)


@ti.ad.no_grad
@ti.kernel
def seed():
    for t, p in x.grad:
        x.grad[t, p] = x[t, p] * t


def save(name):
    results.update({f"{name} {k}": field.to_numpy() for k, field in enumerate([x, x.grad, grid, grid.grad, loss])})


with ti.ad.Tape(loss):
    for t in range(STEPS):
        advance(t)
    measure()
save("one grid")

with ti.ad.Tape(loss):
    for t in range(STEPS):
        advance(t)
    seed()
    measure()
save("seeded")

ti.ad.clear_all_gradients()
loss.grad[None] = 2
for _ in range(2):
    measure.grad()
for t in reversed(range(STEPS)):
    advance.grad(t)
save("by hand")

a, b = (ti.ndarray(float, N, needs_grad=True) for _ in range(2))
total = ti.ndarray(float, (), needs_grad=True)
a.from_numpy(start[0, :, 0])
b.copy_from(a)


@ti.kernel
def dot(first: ti.types.ndarray(), second: ti.types.ndarray(needs_grad=False), out: ti.types.ndarray()):
    for i in first:
        out[None] += first[i] ** 2 * second[i]


for _ in range(2):
    with ti.ad.Tape(total, clear_gradients=False):
        dot(a, b, total)
results.update(arrays=a.grad.to_numpy() + b.grad.to_numpy(), total=total.to_numpy(), kept=x.grad.to_numpy())

np.savez(sys.argv[1], **results)
