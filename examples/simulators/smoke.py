"""Finds the gust that blows a ball of smoke into a star. The air is incompressible, and wraps around at the edges."""

import math

import taichi as ti
from descent import Simulator, main, show_fields

SHORT = {"cells": 64, "steps": 12}
PRESSURE_ITERATIONS = 6


def make(cells: int = 128, steps: int = 50) -> Simulator:
    # Velocities are in cells per step.
    carried = ti.Vector.field(2, float, (steps + 1, cells, cells), needs_grad=True)
    velocity = ti.Vector.field(2, float, (steps, cells, cells), needs_grad=True)
    divergence = ti.field(float, (steps, cells, cells), needs_grad=True)
    # Each step's iterations start from the last step's result.
    pressure = ti.field(float, (steps * PRESSURE_ITERATIONS + 1, cells, cells), needs_grad=True)
    smoke = ti.field(float, (steps + 1, cells, cells), needs_grad=True)
    target = ti.field(float, (cells, cells))
    # The stream function of the first velocity, which therefore has no divergence.
    gust = ti.field(float, (cells // 8, cells // 8), needs_grad=True)
    stream = ti.field(float, (1, cells, cells), needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def set_up():
        for i, j in target:
            x, y = (i + 0.5) / cells - 0.5, (j + 0.5) / cells - 0.5
            radius = ti.sqrt(x**2 + y**2)
            smoke[0, i, j] = 0.5 + 0.5 * ti.tanh((0.25 - radius) / 0.02)
            target[i, j] = 0.5 + 0.5 * ti.tanh((0.24 + 0.1 * ti.sin(5 * ti.atan2(y, x)) - radius) / 0.025)
        for i, j in gust:
            gust[i, j] = 0.002 * ti.sin(math.tau * (i + 2 * j) / gust.shape[0] + 1)

    @ti.func
    def sample(field: ti.template(), t, point):
        corner = ti.floor(point)
        right, up = point.x - corner.x, point.y - corner.y
        i, j = int(corner.x) % cells, int(corner.y) % cells
        next_i, next_j = (i + 1) % cells, (j + 1) % cells
        below = (1 - right) * field[t, i, j] + right * field[t, next_i, j]
        above = (1 - right) * field[t, i, next_j] + right * field[t, next_i, next_j]
        return (1 - up) * below + up * above

    @ti.func
    def slope(field: ti.template(), t, i, j):
        across = field[t, (i + 1) % cells, j] - field[t, (i - 1) % cells, j]
        upwards = field[t, i, (j + 1) % cells] - field[t, i, (j - 1) % cells]
        return ti.Vector([across, upwards]) / 2

    @ti.kernel
    def blow():
        for i, j in ti.ndrange(cells, cells):
            x, y = (i % 8 + 0.5) / 8, (j % 8 + 0.5) / 8
            weights_x = [0.5 * (1 - x) ** 2, 0.75 - (x - 0.5) ** 2, 0.5 * x**2]
            weights_y = [0.5 * (1 - y) ** 2, 0.75 - (y - 0.5) ** 2, 0.5 * y**2]
            total = 0.0
            for a, b in ti.static(ti.ndrange(3, 3)):
                knot = gust[(i // 8 + a) % gust.shape[0], (j // 8 + b) % gust.shape[1]]
                total += weights_x[a] * weights_y[b] * knot
            stream[0, i, j] = total * cells**2 / steps
        for i, j in ti.ndrange(cells, cells):
            uphill = slope(stream, 0, i, j)
            carried[0, i, j] = [uphill.y, -uphill.x]

    @ti.kernel
    def find_divergence(t: ti.i32):
        for i, j in ti.ndrange(cells, cells):
            across = carried[t, (i + 1) % cells, j].x - carried[t, (i - 1) % cells, j].x
            upwards = carried[t, i, (j + 1) % cells].y - carried[t, i, (j - 1) % cells].y
            divergence[t, i, j] = (across + upwards) / 2

    @ti.kernel
    def relax(t: ti.i32, k: ti.i32):
        for i, j in ti.ndrange(cells, cells):
            across = pressure[k, (i + 1) % cells, j] + pressure[k, (i - 1) % cells, j]
            upwards = pressure[k, i, (j + 1) % cells] + pressure[k, i, (j - 1) % cells]
            pressure[k + 1, i, j] = (across + upwards - divergence[t, i, j]) / 4

    @ti.kernel
    def project(t: ti.i32):
        for i, j in ti.ndrange(cells, cells):
            velocity[t, i, j] = carried[t, i, j] - slope(pressure, (t + 1) * PRESSURE_ITERATIONS, i, j)

    @ti.kernel
    def advect(t: ti.i32):
        for i, j in ti.ndrange(cells, cells):
            origin = ti.Vector([i, j]) - velocity[t, i, j]
            carried[t + 1, i, j] = sample(velocity, t, origin)
            smoke[t + 1, i, j] = sample(smoke, t, origin)

    @ti.kernel
    def compare():
        for i, j in target:
            loss[None] += (smoke[steps, i, j] - target[i, j]) ** 2 / cells**2

    def forward() -> None:
        blow()
        for t in range(steps):
            find_divergence(t)
            for k in range(t * PRESSURE_ITERATIONS, (t + 1) * PRESSURE_ITERATIONS):
                relax(t, k)
            project(t)
            advect(t)
        compare()

    def draw(figure) -> None:
        frames = smoke.to_numpy()
        pictures = {f"Step {t}": frames[t] for t in (0, steps // 2, steps)} | {"Target": target.to_numpy()}
        show_fields(figure, pictures, cmap="bone", vmin=0, vmax=1)

    set_up()
    return Simulator(loss, [gust], forward, draw, rate=3e-4, iterations=60, epsilon=1e-3)


if __name__ == "__main__":
    main(make, SHORT, __doc__)
