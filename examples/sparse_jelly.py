"""Finds how to throw a cube of jelly so that it bounces off the floor and then fills a flatter box in mid-air.

The material point method simulates it in three dimensions. The grid has 256^3 cells, of which only the blocks around
the jelly have memory, and it is emptied at every step. Particles are updated in place, and the tape sees to both.
"""

import argparse
from pathlib import Path

import numpy as np

import pullback.taichi as ti

CELLS, BLOCK, FLOOR = 256, 4, 100
DX, DT, GRAVITY = 1 / CELLS, 2e-4, 9.8
# Lame's constants, over the density.
SHEAR, BULK = 4.0, 4.0
# Of the jelly's middle, in cells.
START, TARGET = (100, FLOOR + 14, 128), (136, FLOOR + 16, 140)


@ti.data_oriented
class Jelly:
    def __init__(self, side: int) -> None:
        """It has `side` particles along each edge, two for each cell."""
        self.count = side**3
        offsets = (np.indices((side,) * 3).reshape(3, -1).T - (side - 1) / 2) / 2
        self.start, self.target, self.colour = (ti.Vector.field(3, float, self.count) for _ in range(3))
        self.start.from_numpy((START + offsets) * DX)
        self.target.from_numpy((TARGET + offsets * [1.15, 0.76, 1.15]) * DX)
        self.colour.from_numpy(0.55 + offsets / side * [1.6, 0.8, -1.6])

        self.throw, self.position, self.velocity = (
            ti.Vector.field(3, float, self.count, needs_grad=True) for _ in range(3)
        )
        self.slope, self.strain = (ti.Matrix.field(3, 3, float, self.count, needs_grad=True) for _ in range(2))
        self.loss = ti.field(float, (), needs_grad=True)
        self.grid_velocity = ti.Vector.field(3, float, needs_grad=True)
        self.grid_mass = ti.field(float, needs_grad=True)
        self.blocks = ti.root.pointer(ti.ijk, CELLS // BLOCK)
        self.blocks.dense(ti.ijk, BLOCK).place(self.grid_velocity, self.grid_mass)

    @ti.kernel
    def launch(self):
        for p in self.start:
            self.position[p], self.velocity[p] = self.start[p], self.throw[p]
            self.slope[p], self.strain[p] = ti.Matrix.zero(float, 3, 3), ti.Matrix.identity(float, 3)

    @ti.func
    def stencil(self, p):
        base = int(self.position[p] / DX - 0.5)
        within = self.position[p] / DX - base
        return base, within, [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]

    @ti.kernel
    def particles_to_grid(self):
        for p in self.start:
            base, within, weights = self.stencil(p)
            strain = self.strain[p] + DT * self.slope[p] @ self.strain[p]
            self.strain[p] = strain
            volume = strain.determinant()
            stress = SHEAR * strain @ strain.transpose() + ti.Matrix.diag(3, BULK * volume * (volume - 1) - SHEAR)
            affine = self.slope[p] - 4 * DT / DX**2 * stress
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                offset = ti.Vector([i, j, k])
                weight = weights[i].x * weights[j].y * weights[k].z
                self.grid_velocity[base + offset] += weight * (self.velocity[p] + affine @ (offset - within) * DX)
                self.grid_mass[base + offset] += weight

    @ti.kernel
    def update_grid(self):
        for cell in ti.grouped(self.grid_mass):
            v = self.grid_velocity[cell] / (self.grid_mass[cell] + 1e-6)
            v.y -= DT * GRAVITY
            if cell.y < FLOOR:
                v.y = max(v.y, 0)
            self.grid_velocity[cell] = v

    @ti.kernel
    def grid_to_particles(self):
        for p in self.start:
            base, within, weights = self.stencil(p)
            v, slope = ti.Vector.zero(float, 3), ti.Matrix.zero(float, 3, 3)
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                offset = ti.Vector([i, j, k])
                share = weights[i].x * weights[j].y * weights[k].z * self.grid_velocity[base + offset]
                v += share
                slope += 4 / DX * share.outer_product(offset - within)
            self.velocity[p], self.slope[p] = v, slope
            self.position[p] += DT * v

    @ti.kernel
    def measure(self):
        for p in self.start:
            self.loss[None] += ((self.position[p] - self.target[p]) / DX).norm_sqr() / self.count

    def step(self) -> None:
        self.blocks.deactivate_all()
        self.particles_to_grid()
        self.update_grid()
        self.grid_to_particles()

    def gradient(self, steps: int) -> np.ndarray:
        with ti.ad.Tape(self.loss):
            self.launch()
            for _ in range(steps):
                self.step()
            self.measure()
        return self.throw.grad.to_numpy()


def fit(jelly: Jelly, steps: int, iterations: int) -> None:
    """By gradient descent with momentum. In free flight, a rate of one would hit the target at once."""
    throw, change = np.tile([0.0, -1.5, 0.0], (jelly.count, 1)), 0.0
    rate = 0.3 * jelly.count * DX**2 / (2 * (steps * DT) ** 2)
    for iteration in range(iterations):
        jelly.throw.from_numpy(throw)
        change = 0.6 * change - rate * jelly.gradient(steps)
        throw = throw + change
        print(f"{iteration:3}: {jelly.loss[None] ** 0.5:.3f} cells from the target")


def show(jelly: Jelly, steps: int, output: Path, in_window: bool) -> None:
    """Plays the throw, and saves a picture with the jelly at five moments of it."""
    window = ti.ui.Window("Jelly", (900, 500), show_window=in_window)
    canvas, scene, camera = window.get_canvas(), window.get_scene(), ti.ui.Camera()
    middle = (np.array(START) + TARGET) / 2 * DX
    camera.position(*(middle + np.array([-0.03, 0.07, 0.2])))
    camera.lookat(*(middle - np.array([0, 0.015, 0])))
    camera.z_near(0.01)
    floor = np.array([[x, FLOOR * DX, z] for x, z in [(0, 0), (0, 1), (1, 0), (1, 0), (0, 1), (1, 1)]], np.float32)
    moments = []

    def draw(*bodies: np.ndarray) -> None:
        scene.set_camera(camera)
        scene.ambient_light((0.45, 0.45, 0.45))
        scene.point_light(pos=(0.3, 1.2, 1), color=(0.7, 0.7, 0.7))
        scene.mesh(floor, color=(0.75, 0.75, 0.72))
        scene.particles(jelly.target, radius=0.08 * DX, color=(0.1, 0.1, 0.1))
        for body in bodies:
            scene.particles(body, radius=0.32 * DX, per_vertex_color=jelly.colour)
        canvas.set_background_color((1, 1, 1))
        canvas.scene(scene)

    jelly.launch()
    for step in range(steps + 1):
        if step % (steps // 4) == 0:
            moments.append(jelly.position.to_numpy())
        if in_window and window.running and step % 4 == 0:
            draw(jelly.position.to_numpy())
            window.show()
        jelly.step()
    draw(*moments)
    window.save_image(str(output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16, help="particles along an edge")
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--output", type=Path, default=Path("jelly.png"))
    parser.add_argument("--window", action="store_true", help="also play the throw on the screen")
    arguments = parser.parse_args()
    if min(arguments.side, arguments.steps // 4, arguments.iterations) < 1:
        parser.error("--side and --iterations must be at least 1, and --steps at least 4")
    ti.init(arch=ti.cpu)
    jelly = Jelly(arguments.side)
    fit(jelly, arguments.steps, arguments.iterations)
    show(jelly, arguments.steps, arguments.output, arguments.window)


if __name__ == "__main__":
    main()
