"""Recovers the pattern that was burnt into a plate from its temperature some time later, by Newton-CG and by Adam.

Heat erases fine detail far faster than coarse, so the loss is nearly flat in most directions. Conjugate gradients on
Hessian-vector products cope with that, and Adam does not. It gets as much work, at each of eight settings.
"""

import argparse
import dataclasses
import itertools
import math
from pathlib import Path

import numpy as np
import numpy.typing as npt
import scipy.optimize
from matplotlib.figure import Figure
from tqdm import tqdm

import pullback.taichi as ti

Vector = npt.NDArray[np.float64]

CELLS, STEPS, SPOKES = 48, 24, 12
# In cells squared per step, when it is cold. It rises by half as it gets hot.
DIFFUSIVITY = 0.12
# The work of a Hessian-vector product, in gradients.
PRODUCT_COST = 3
RATES, MOMENTA = (0.01, 0.03, 0.1, 0.3), (0.9, 0.97)

ti.init(default_fp=ti.f64)
temperature, change = (ti.field(float, (CELLS, CELLS), needs_grad=True) for _ in range(2))
observed = ti.field(float, (CELLS, CELLS))
loss = ti.field(float, (), needs_grad=True)


@ti.kernel
def conduct():
    for i, j in ti.ndrange((1, CELLS - 1), (1, CELLS - 1)):
        inflow = 0.0
        for di, dj in ti.static([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            here, there = temperature[i, j], temperature[i + di, j + dj]
            inflow += DIFFUSIVITY * (1.5 - 0.5 / (1 + (here + there) ** 2)) * (there - here)
        change[i, j] = inflow
    for i, j in temperature:
        temperature[i, j] += change[i, j]


@ti.kernel
def compare():
    for i, j in temperature:
        loss[None] += (temperature[i, j] - observed[i, j]) ** 2


def cool() -> None:
    for _ in range(STEPS):
        conduct()


def simulate() -> None:
    cool()
    compare()


def wheel() -> Vector:
    """Its spokes get finer towards the hub."""
    x, y = np.meshgrid(*[np.linspace(-1, 1, CELLS)] * 2)
    radius = np.hypot(x, y)
    spokes = 0.5 + 0.5 * np.tanh(6 * radius * np.cos(SPOKES * np.arctan2(y, x)))
    return spokes * (0.5 + 0.5 * np.tanh(25 * (0.8 - radius)))


@dataclasses.dataclass
class Run:
    """Counts an optimiser's work, and remembers its best point."""

    name: str
    objective: ti.ad.Objective
    work: int = 0
    best: Vector | None = None
    # The work and the least loss so far, after each evaluation.
    history: list[tuple[int, float]] = dataclasses.field(default_factory=list)

    @property
    def least(self) -> float:
        return self.history[-1][1] if self.history else math.inf

    def value_and_gradient(self, x: Vector) -> tuple[float, Vector]:
        self.work += 1
        value = self.objective.fun(x)
        self.best = x.copy() if value < self.least else self.best
        self.history.append((self.work, min(self.least, value)))
        return value, self.objective.jac(x)

    def hessp(self, x: Vector, p: Vector) -> Vector:
        self.work += PRODUCT_COST
        return self.objective.hessp(x, p)


def newton_cg(objective: ti.ad.Objective, iterations: int) -> Run:
    run, options = Run("Newton-CG", objective), {"maxiter": iterations, "xtol": 0}
    scipy.optimize.minimize(
        run.value_and_gradient, objective.x0, jac=True, hessp=run.hessp, method="Newton-CG", options=options
    )
    return run


def adam(objective: ti.ad.Objective, steps: int, rate: float, momentum: float) -> Run:
    """Its rate falls to zero along a cosine."""
    run = Run(f"Adam, rate {rate} and momentum {momentum}", objective)
    x, mean, square = objective.x0, 0.0, 0.0
    for step in range(1, steps + 1):
        _, gradient = run.value_and_gradient(x)
        mean = momentum * mean + (1 - momentum) * gradient
        square = 0.999 * square + 0.001 * gradient**2
        direction = mean / (1 - momentum**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        x = x - rate * (1 + math.cos(math.pi * step / steps)) / 2 * direction
    return run


def draw(newton: Run, adams: list[Run], path: Path) -> None:
    figure = Figure(figsize=(15, 3.6), layout="constrained")
    *panels, curves = figure.subplots(1, 5, width_ratios=[1, 1, 1, 1, 1.6])
    pictures = {"Observed": observed.to_numpy(), "Adam, at its best": adams[0].best, "Newton-CG": newton.best}
    for axes, (title, picture) in zip(panels, (pictures | {"The truth": wheel()}).items(), strict=True):
        axes.imshow(np.reshape(picture, (CELLS, CELLS)), cmap="inferno", vmin=0, vmax=1, interpolation="bicubic")
        axes.set_title(title)
        axes.set_axis_off()
    for run in adams[1:]:
        label = "Adam, other settings" if run is adams[1] else None
        curves.plot(*zip(*run.history, strict=True), color="#e08a4a", alpha=0.25, linewidth=1, label=label)
    curves.plot(*zip(*adams[0].history, strict=True), color="#e08a4a", label=adams[0].name)
    curves.step(
        *zip(*newton.history, strict=True), "o-", where="post", color="#3fa7a0", markersize=3, label=newton.name
    )
    curves.set(title="Least loss", xlabel=f"work in gradients; a Hessian product is {PRODUCT_COST}", yscale="log")
    curves.spines[["top", "right"]].set_visible(False)
    curves.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path("hot_plate.png"), metavar="FILE", help="default: %(default)s"
    )
    parser.add_argument("--iterations", type=int, default=10, metavar="N", help="of Newton-CG; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.iterations < 1:
        parser.error(f"--iterations is {arguments.iterations} but must be at least 1")
    if arguments.output.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg") or not arguments.output.parent.is_dir():
        parser.error(f"--output is {arguments.output} but must be a .png, .jpg, .pdf or .svg in a folder that exists")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    temperature.from_numpy(wheel())
    cool()
    # What it cooled to is also the first guess.
    observed.copy_from(temperature)
    objective = ti.ad.Objective(simulate, loss, temperature)

    newton = newton_cg(objective, arguments.iterations)
    settings = tqdm(list(itertools.product(RATES, MOMENTA)), desc="Tuning Adam", unit="run")
    adams = sorted((adam(objective, newton.work, *setting) for setting in settings), key=lambda run: run.least)
    print(f"Each had the work of {newton.work} gradients.")
    for run in (newton, adams[0]):
        print(f"{run.name}: loss {run.least:.2e} and error {np.std(run.best - wheel().ravel()):.3f}")
    draw(newton, adams, arguments.output)
    print(f"Picture: {arguments.output}")


if __name__ == "__main__":
    main()
