"""Recovers a cloth's stiffness, dashpot damping and drag together, from snapshots of it being shaken over a table.

The collision overwrites positions and velocities after they were read, and the springs are a run-time loop. Taichi runs
this file too, and finds the same loss but a wrong gradient.
"""

import sys
from collections.abc import Callable

import numpy as np
import taichi as ti
from descent import parse_arguments, save_picture
from tqdm import trange

SHORT = {"points": 10, "steps": 600}
DT, SIDE, GRAVITY, FRICTION, DROP = 1e-3, 4.0, 9.8, 0.3, 0.3
NEIGHBOURS = [(1, 0), (0, -1), (-1, 0), (0, 1)]
SNAPSHOTS, ITERATIONS, TOLERANCE = 20, 60, 0.02
NAMES = "stiffness", "dashpot", "drag"
TRUTH, FIRST_GUESS = np.array([6000.0, 130.0, 2.0]), np.array([2500.0, 50.0, 5.0])
# Beyond these, time steps of DT are unstable.
LARGEST = np.array([15000.0, 200.0, np.inf])


@ti.data_oriented
class Cloth:
    def __init__(self, points: int = 36, steps: int = 1600) -> None:
        self.points, self.steps = points, steps
        self.position, self.velocity, self.force = (
            ti.Vector.field(3, float, (steps + 1, points, points), needs_grad=True) for _ in range(3)
        )
        self.stiffness, self.dashpot, self.drag, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(4))
        # The rest length, zero where there is no spring, and the indices of the other end.
        self.springs = ti.Vector.field(3, float, (points, points, len(NEIGHBOURS)))
        # The velocities of the two corners that are held.
        self.trajectory = ti.Vector.field(3, float, (steps + 1, 2))
        self.target = ti.Vector.field(3, float, (SNAPSHOTS, points, points))
        self.set_up()

    @ti.kernel
    def set_up(self):
        spacing = SIDE / (self.points - 1)
        for i, j in ti.ndrange(self.points, self.points):
            self.position[0, i, j] = [i * spacing, DROP, j * spacing]
            for k in ti.static(range(len(NEIGHBOURS))):
                di, dj = NEIGHBOURS[k]
                if 0 <= i + di < self.points and 0 <= j + dj < self.points:
                    self.springs[i, j, k] = [spacing, i + di, j + dj]
        for t, hand in self.trajectory:
            time = t * DT
            # The dashpots show only in how fast ripples die out.
            shake = 2 * ti.sin(45 * time)
            # An ever faster pull keeps the cloth taut. Slack cloth crumples chaotically, which no gradient can follow.
            self.trajectory[t, hand] = [hand - 0.5, 1 + ti.sin(14 * time + 2 * hand), -3 * time - shake]

    @ti.kernel
    def reset_forces(self):
        for t, i, j in self.force:
            self.force[t, i, j] = [0, -GRAVITY, 0]

    @ti.func
    def add_spring_forces(self, t, i, j):
        for k in range(self.springs.shape[2]):
            spring = self.springs[i, j, k]
            if spring[0] != 0:
                a, b = int(spring[1]), int(spring[2])
                span = self.position[t - 1, i, j] - self.position[t - 1, a, b]
                direction = span.normalized()
                parting = (self.velocity[t - 1, i, j] - self.velocity[t - 1, a, b]).dot(direction)
                self.force[t, i, j] -= self.stiffness[None] * (span.norm() / spring[0] - 1) * direction
                self.force[t, i, j] -= self.dashpot[None] * parting * direction

    @ti.func
    def collide_with_table(self, t, i, j):
        if self.position[t, i, j].y < 0:
            # The table takes the speed that would carry the point into it, and brakes in proportion.
            push = -self.position[t, i, j].y / DT
            slip = self.velocity[t, i, j] * ti.Vector([1, 0, 1])
            change = ti.Vector([0, push, 0]) - slip * ti.min(1, FRICTION * push / slip.norm(1e-6))
            self.velocity[t, i, j] += change
            self.position[t, i, j] += DT * change

    @ti.kernel
    def advance(self, t: ti.i32):
        for i, j in ti.ndrange(self.points, self.points):
            self.add_spring_forces(t, i, j)
            if j == 0 and (i == 0 or i == self.points - 1):
                self.velocity[t, i, j] = self.trajectory[t, int(i > 0)]
                self.position[t, i, j] = self.position[t - 1, i, j] + DT * self.velocity[t, i, j]
            else:
                kept = ti.exp(-DT * self.drag[None])
                self.velocity[t, i, j] = (self.velocity[t - 1, i, j] + DT * self.force[t, i, j]) * kept
                self.position[t, i, j] = self.position[t - 1, i, j] + DT * self.velocity[t, i, j]
                self.collide_with_table(t, i, j)

    @ti.kernel
    def compare(self):
        for k, i, j in self.target:
            miss = self.position[(k + 1) * self.steps // SNAPSHOTS, i, j] - self.target[k, i, j]
            self.loss[None] += miss.norm_sqr() / (SNAPSHOTS * self.points**2)

    def simulate(self, values: np.ndarray) -> None:
        self.stiffness[None], self.dashpot[None], self.drag[None] = values.tolist()
        self.reset_forces()
        for t in range(1, self.steps + 1):
            self.advance(t)

    def snapshots(self, values: np.ndarray) -> np.ndarray:
        self.simulate(values)
        return self.position.to_numpy()[np.arange(1, SNAPSHOTS + 1) * self.steps // SNAPSHOTS]

    def misfit(self, logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss, and its gradient by the logarithms of the three values, which keep them positive and comparable."""
        values = np.exp(logarithms)
        with ti.ad.Tape(loss=self.loss):
            self.simulate(values)
            self.compare()
        return self.loss[None], values * [field.grad[None] for field in (self.stiffness, self.dashpot, self.drag)]


def minimise(function: Callable, point: np.ndarray, iterations: int) -> tuple[list[np.ndarray], list[float]]:
    """By Rprop, which gives each value a stride of its own, since their effects differ a thousandfold.

    Gives each point on the way, and its loss.
    """
    points, losses = [], []
    strides, last_signs = np.full(len(point), 0.1), np.zeros(len(point))
    with trange(iterations, desc="Descending", unit="step") as progress:
        for _ in progress:
            loss, gradient = function(point)
            points.append(point)
            losses.append(loss)
            progress.set_postfix(loss=f"{loss:.2e}")
            signs = np.sign(gradient)
            overshot = signs * last_signs < 0
            strides = np.minimum(0.2, strides * np.where(overshot, 0.5, np.where(last_signs, 1.2, 1)))
            last_signs = np.where(overshot, 0, signs)
            point = np.minimum(point - strides * last_signs, np.log(LARGEST))
    return points, losses


def draw(figure, cloth: Cloth, guesses: np.ndarray) -> None:
    from matplotlib.colors import LightSource

    target = cloth.target.to_numpy()[-1]
    outline = np.concatenate([target[0], target[:, -1], target[-1, ::-1], target[::-1, 0]])
    for k, (title, values) in enumerate({"First guess": guesses[0], "Recovered": guesses[-1]}.items(), start=1):
        axes = figure.add_subplot(1, 3, k, projection="3d", computed_zorder=False)
        x, height, z = np.moveaxis(cloth.snapshots(values)[-1], -1, 0)
        axes.plot_surface(*np.meshgrid([-0.5, 4.5], [-4, 4]), np.zeros((2, 2)), color="#e6d5b8", shade=False)
        axes.plot_surface(x, z, height, color="#5fd0c8", rstride=1, cstride=1, lightsource=LightSource(300, 50))
        axes.plot(*outline.T[[0, 2, 1]], ":", color="#222222", zorder=10, label="observed edge")
        axes.set_box_aspect((5, 8, 3), zoom=1.25)
        axes.set(title=title, zlim=(0, 3))
        axes.view_init(elev=22, azim=30)
        axes.set_axis_off()
    axes.legend(frameon=False, loc="lower center")
    axes = figure.add_subplot(1, 3, 3)
    axes.plot(guesses / TRUTH, label=NAMES)
    axes.axhline(1, color="#999999", linestyle="--", zorder=0)
    axes.set(title="Estimate over truth", xlabel="iteration")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def main() -> None:
    arguments = parse_arguments(__doc__, "cloth_on_table")
    ti.init(arch=ti.cpu)
    cloth = Cloth(**SHORT) if arguments.short else Cloth()
    cloth.target.from_numpy(cloth.snapshots(TRUTH))
    path, losses = minimise(cloth.misfit, np.log(FIRST_GUESS), arguments.iterations or ITERATIONS)
    guesses = np.exp(path)
    for name, first, found, true in zip(NAMES, FIRST_GUESS, guesses[-1], TRUTH, strict=True):
        print(f"{name}: first guess {first:g}, recovered {found:.5g}, true {true:g} ({found / true - 1:+.2%})")
    save_picture(lambda figure: draw(figure, cloth, guesses), losses, arguments.output)
    if not arguments.iterations and not np.allclose(guesses[-1], TRUTH, rtol=TOLERANCE, atol=0):
        sys.exit(f"error: not all three were recovered to within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
