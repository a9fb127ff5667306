"""Finds how to throw a bar of jelly so that it bends into an arch in mid-air.

The jelly is simulated by the material point method: particles carry it, and exchange momentum on a grid.
"""

import numpy as np
import taichi as ti
from descent import Simulator, main

SHORT = {"cells": 32, "steps": 64}
DURATION, GRAVITY, WALL_CELLS = 0.256, 9.8, 3
# Lame's constants, over the density.
SHEAR, BULK = 0.8, 0.8


def make(cells: int = 128, steps: int = 256) -> Simulator:
    particles, dx, dt = cells * cells // 2, 1 / cells, DURATION / steps
    position = ti.Vector.field(2, float, (steps + 1, particles), needs_grad=True)
    velocity = ti.Vector.field(2, float, (steps + 1, particles), needs_grad=True)
    velocity_slope = ti.Matrix.field(2, 2, float, (steps + 1, particles), needs_grad=True)
    deformation = ti.Matrix.field(2, 2, float, (steps + 1, particles), needs_grad=True)
    grid_mass = ti.field(float, (steps, cells, cells), needs_grad=True)
    grid_momentum = ti.Vector.field(2, float, (steps, cells, cells), needs_grad=True)
    grid_velocity = ti.Vector.field(2, float, (steps, cells, cells), needs_grad=True)
    start = ti.Vector.field(2, float, particles)
    target = ti.Vector.field(2, float, particles)
    throw = ti.field(float, (particles, 2), needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def set_up():
        for p in start:
            along = (p // (cells // 2) + 0.5) * dx / 2
            up = (p % (cells // 2) + 0.5) * dx / 2
            start[p] = [0.12 + along, 0.2 + up]
            angle = (along - 0.25) / 0.4
            target[p] = ti.Vector([0.6, -0.12]) + (0.275 + up) * ti.Vector([ti.sin(angle), ti.cos(angle)])

    @ti.kernel
    def clear_grid():
        for t, i, j in grid_mass:
            grid_mass[t, i, j] = 0
            grid_momentum[t, i, j] = [0, 0]

    @ti.kernel
    def launch():
        for p in start:
            position[0, p] = start[p]
            velocity[0, p] = [throw[p, 0], throw[p, 1]]
            deformation[0, p] = [[1, 0], [0, 1]]

    @ti.kernel
    def particles_to_grid(t: ti.i32):
        for p in range(particles):
            base = int(position[t, p] / dx - 0.5)
            within = position[t, p] / dx - base
            weights = [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]
            strain = deformation[t, p] + dt * velocity_slope[t, p] @ deformation[t, p]
            deformation[t + 1, p] = strain
            rotation, _ = ti.polar_decompose(strain)
            volume = strain.determinant()
            stress = 2 * SHEAR * (strain - rotation) @ strain.transpose()
            stress += ti.Matrix.diag(2, BULK * volume * (volume - 1))
            affine = velocity_slope[t, p] - 4 * dt / dx**2 * stress
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset = ti.Vector([i, j])
                weight = weights[i].x * weights[j].y
                grid_momentum[t, base + offset] += weight * (velocity[t, p] + affine @ (offset - within) * dx)
                grid_mass[t, base + offset] += weight

    @ti.kernel
    def update_grid(t: ti.i32):
        for i, j in ti.ndrange(cells, cells):
            v = grid_momentum[t, i, j] / (grid_mass[t, i, j] + 1e-6)
            v.y -= dt * GRAVITY
            if (i < WALL_CELLS and v.x < 0) or (i >= cells - WALL_CELLS and v.x > 0):
                v.x = 0
            if (j < WALL_CELLS and v.y < 0) or (j >= cells - WALL_CELLS and v.y > 0):
                v.y = 0
            grid_velocity[t, i, j] = v

    @ti.kernel
    def grid_to_particles(t: ti.i32):
        for p in range(particles):
            base = int(position[t, p] / dx - 0.5)
            within = position[t, p] / dx - base
            weights = [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]
            v = ti.Vector.zero(float, 2)
            slope = ti.Matrix.zero(float, 2, 2)
            for i, j in ti.static(ti.ndrange(3, 3)):
                offset = ti.Vector([i, j])
                share = weights[i].x * weights[j].y * grid_velocity[t, base + offset]
                v += share
                slope += 4 / dx * share.outer_product(offset - within)
            velocity[t + 1, p] = v
            velocity_slope[t + 1, p] = slope
            position[t + 1, p] = position[t, p] + dt * v

    @ti.kernel
    def compare():
        for p in target:
            loss[None] += (position[steps, p] - target[p]).norm_sqr() / particles

    def forward() -> None:
        launch()
        for t in range(steps):
            particles_to_grid(t)
            update_grid(t)
            grid_to_particles(t)
        compare()

    def draw(figure) -> None:
        path, goal = position.to_numpy(), target.to_numpy()
        stripes = np.arange(particles) * 8 // particles
        for axes, t in zip(figure.subplots(1, 3), (0, steps * 2 // 3, steps), strict=True):
            axes.scatter(*goal.T, s=(200 * dx) ** 2, color="#dddddd", linewidths=0)
            axes.scatter(*path[t].T, s=(200 * dx) ** 2, c=stripes, cmap="viridis", linewidths=0)
            axes.set(title=f"Step {t}", xlim=(0, 1), ylim=(0, 0.9), aspect=1, xticks=[], yticks=[])

    set_up()
    return Simulator(loss, [throw], forward, draw, rate=0.08, iterations=60, prepare=lambda _: clear_grid())


if __name__ == "__main__":
    main(make, SHORT, __doc__)
