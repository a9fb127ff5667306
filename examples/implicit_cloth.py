"""Recovers the stiffness of a cloth that is stepped implicitly, from how it sags and bounces.

One function gives a spring's energy. Its gradient is the force and its Hessian the matrix of backward Euler, whose
steps are solved by conjugate gradients. A tape differentiates each solve at its solution, by one more solve.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from matplotlib.colors import LightSource
from matplotlib.figure import Figure
from scipy.optimize import minimize

import pullback.taichi as ti

DT, GRAVITY, DRAG = 0.02, 9.8, 1.0
# Along the threads, and across the squares between them.
SPRINGS = [(1, 0), (0, 1), (1, 1), (1, -1)]
# The square of the speed of sound in a thread. Explicit steps would have to be some twenty times as short.
TRUTH, FIRST_GUESS, TOLERANCE = 400.0, 20.0, 0.01


@ti.func
def energy(span, rest, stiffness):
    """For each unit of mass. A thread that is shorter than its `rest` goes slack, smoothly."""
    strain = span.norm() / rest - 1
    stretch = (strain + ti.sqrt(strain**2 + 0.02**2)) / 2
    return stiffness * stretch**2 / 2


@ti.data_oriented
class Cloth:
    """A square of side 1, held by its corners."""

    def __init__(self, points: int, steps: int) -> None:
        self.points, self.steps = points, steps
        self.position, self.velocity, self.momentum = (
            ti.Vector.field(3, float, (points, points), needs_grad=True) for _ in range(3)
        )
        # Each spring's Hessian, times the square of the time step.
        self.hessian = ti.Matrix.field(3, 3, float, (len(SPRINGS), points, points), needs_grad=True)
        self.stiffness, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        self.observed = ti.Vector.field(3, float, (steps, points, points))
        self.matrix = ti.linalg.LinearOperator(self.multiply)

    @ti.func
    def is_inside(self, i, j):
        return 0 <= i < self.points and 0 <= j < self.points

    @ti.func
    def freedom(self, i, j):
        return 1 - float((i == 0 or i == self.points - 1) and (j == 0 or j == self.points - 1))

    @ti.kernel
    def reset(self):
        for i, j in self.position:
            u, v = i / (self.points - 1), j / (self.points - 1)
            self.position[i, j] = [0.95 * u, 0.95 * v, 0.3 * (u - 0.5) * (v - 0.5)]
            self.velocity[i, j] = 0

    @ti.kernel
    def linearise(self):
        for i, j in self.momentum:
            self.momentum[i, j] = self.freedom(i, j) * (self.velocity[i, j] - DT * ti.Vector([0, 0, GRAVITY]))
        for i, j in self.position:
            for k in ti.static(range(len(SPRINGS))):
                di, dj = ti.static(SPRINGS[k])
                if self.is_inside(i + di, j + dj):
                    span = self.position[i + di, j + dj] - self.position[i, j]
                    rest = ti.sqrt(di**2 + dj**2) / (self.points - 1)
                    impulse = DT * ti.ad.grad(energy)(span, rest, self.stiffness[None])
                    self.hessian[k, i, j] = DT**2 * ti.ad.hessian(energy)(span, rest, self.stiffness[None])
                    self.momentum[i, j] += self.freedom(i, j) * impulse
                    self.momentum[i + di, j + dj] -= self.freedom(i + di, j + dj) * impulse

    @ti.kernel
    def multiply(self, v: ti.template(), product: ti.template()):
        for i, j in v:
            own, resistance = self.freedom(i, j) * v[i, j], ti.Vector([0.0, 0.0, 0.0])
            for k, sign in ti.static(ti.ndrange(len(SPRINGS), 2)):
                di, dj = ti.static(SPRINGS[k])
                a, b = i + (1 - 2 * sign) * di, j + (1 - 2 * sign) * dj
                if self.is_inside(a, b):
                    resistance += self.hessian[k, i - sign * di, j - sign * dj] @ (own - self.freedom(a, b) * v[a, b])
            product[i, j] = (1 + DT * DRAG) * v[i, j] + self.freedom(i, j) * resistance

    @ti.kernel
    def move(self, step: int):
        for i, j in self.position:
            self.position[i, j] += DT * self.velocity[i, j]
            miss = self.position[i, j] - self.observed[step, i, j]
            self.loss[None] += miss.norm_sqr() / (self.steps * self.points**2)

    def advance(self, step: int) -> None:
        self.linearise()
        # The last velocity is the first guess.
        ti.linalg.MatrixFreeCG(self.matrix, self.momentum, self.velocity, tol=1e-4)
        self.move(step)

    def film(self, stiffness: float) -> np.ndarray:
        self.stiffness[None] = stiffness
        self.reset()
        frames = []
        for step in range(self.steps):
            self.advance(step)
            frames.append(self.position.to_numpy())
        return np.stack(frames)

    def misfit(self, stiffness: float) -> tuple[float, float]:
        """The mean square distance from the observed cloth, and its derivative."""
        self.stiffness[None] = stiffness
        self.reset()
        with ti.ad.Tape(self.loss):
            for step in range(self.steps):
                self.advance(step)
        return self.loss[None], self.stiffness.grad[None]


def recover(cloth: Cloth) -> list[tuple[float, float]]:
    """Gives each stiffness that it tries, with its loss."""
    trials = []

    def objective(logarithm: np.ndarray) -> tuple[float, float]:
        stiffness = float(np.exp(logarithm[0]))
        loss, slope = cloth.misfit(stiffness)
        trials.append((stiffness, loss))
        print(f"stiffness {stiffness:8.2f}   loss {loss:.2e}")
        return loss / trials[0][1], slope * stiffness / trials[0][1]

    minimize(objective, np.log([FIRST_GUESS]), jac=True, method="L-BFGS-B", options={"gtol": 1e-4, "maxfun": 30})
    return trials


def draw(cloth: Cloth, trials: list[tuple[float, float]], found: float, path: Path) -> None:
    figure = Figure(figsize=(15, 4), layout="constrained")
    observed, middle = cloth.observed.to_numpy(), cloth.points // 2
    last = observed[-1]
    outline = np.concatenate([last[0], last[:, -1], last[-1, ::-1], last[::-1, 0]])
    heights = figure.add_subplot(1, 4, 3, title="Height of the middle", xlabel="seconds")
    times = DT * np.arange(1, cloth.steps + 1)
    cases = ("First guess", FIRST_GUESS, "#e8a35c"), ("Recovered", found, "#5fd0c8")
    for place, (name, stiffness, colour) in enumerate(cases, start=1):
        frames = cloth.film(stiffness)
        axes = figure.add_subplot(1, 4, place, projection="3d", computed_zorder=False)
        axes.plot_surface(*frames[-1].T, color=colour, rstride=1, cstride=1, lightsource=LightSource(300, 50))
        axes.plot(*outline.T, ":", color="#222222", zorder=10)
        axes.set(title=f"{name}: {stiffness:.1f}", zlim=(-0.7, 0.1))
        axes.set_box_aspect((1, 1, 0.8), zoom=1.25)
        axes.view_init(elev=20, azim=-60)
        axes.set_axis_off()
        heights.plot(times, frames[:, middle, middle, 2], color=colour, linewidth=3, label=name.lower())
    heights.plot(times, observed[:, middle, middle, 2], ":", color="#222222", label="observed")
    heights.legend(frameon=False)
    progress = figure.add_subplot(1, 4, 4, title="Loss", xlabel="trial", yscale="log")
    progress.plot([loss for _, loss in trials], "o-", color="#3fa7a0")
    for axes in heights, progress:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    print(f"Picture: {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("implicit_cloth.png"), help="default: %(default)s")
    parser.add_argument("--short", action="store_true", help="a small problem")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is {arguments.output} but there is no folder {arguments.output.parent}")
    ti.init()
    cloth = Cloth(points=12, steps=20) if arguments.short else Cloth(points=40, steps=50)
    cloth.observed.from_numpy(cloth.film(TRUTH))
    trials = recover(cloth)
    found = min(trials, key=lambda trial: trial[1])[0]
    print(f"Stiffness: first guess {FIRST_GUESS:g}, recovered {found:.2f}, true {TRUTH:g}")
    draw(cloth, trials, found, arguments.output)
    if abs(found / TRUTH - 1) > TOLERANCE:
        sys.exit(f"error: it was not recovered to within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
