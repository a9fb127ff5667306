"""Recovers the stiffness of a curtain from one snapshot of it in the wind, by gradient descent.

The simulation updates its state in place, as one would write it without a thought for gradients.
"""

import argparse
import math
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

import pullback.taichi as ti

# Only the picture needs matplotlib, which a plain install of Pullback does not bring.
if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = npt.NDArray[np.float32]

ROWS, COLUMNS = 32, 48
SPACING = 1 / (ROWS - 1)
STEPS, DT = 800, 1e-3
GRAVITY, WIND, DAMPING = 9.8, 5.0, 4.0
NEIGHBOURS = [(di, dj) for di in (-1, 0, 1) for dj in (-1, 0, 1) if di or dj]
TRUE_STIFFNESS, FIRST_GUESS = 40.0, 5.0
ITERATIONS, TOLERANCE = 16, 0.01

ti.init(arch=ti.cpu)
position = ti.Vector.field(3, ti.f32, (ROWS, COLUMNS), needs_grad=True)
velocity = ti.Vector.field(3, ti.f32, (ROWS, COLUMNS), needs_grad=True)
observed = ti.Vector.field(3, ti.f32, (ROWS, COLUMNS))
# A logarithm, so that no step can make the stiffness negative.
log_stiffness = ti.field(ti.f32, (), needs_grad=True)
loss = ti.field(ti.f32, (), needs_grad=True)


@ti.kernel
def hang():
    for i, j in position:
        # Each column is one spacing from the last, in a direction that swings to and fro to make the pleats.
        across = ti.Vector([0.0, 0.0])
        for k in range(j):
            heading = 0.9 * ti.cos((k + 0.5) * math.tau / 9.4)
            across += SPACING * ti.Vector([ti.cos(heading), ti.sin(heading)])
        position[i, j] = [across.x, across.y, -i * SPACING]
        velocity[i, j] = [0, 0, 0]


@ti.kernel
def advance():
    # The top row is fixed to the rail.
    for i, j in ti.ndrange((1, ROWS), COLUMNS):
        gust = WIND * ti.sin(math.pi * j / (COLUMNS - 1)) ** 2
        acceleration = ti.Vector([0.0, -gust, -GRAVITY])
        for di, dj in ti.static(NEIGHBOURS):
            if i + di < ROWS and 0 <= j + dj < COLUMNS:
                spring = position[i + di, j + dj] - position[i, j]
                stretch = spring.norm() - SPACING * math.hypot(di, dj)
                acceleration += ti.exp(log_stiffness[None]) / SPACING**2 * stretch * spring.normalized()
        velocity[i, j] = (velocity[i, j] + DT * acceleration) * math.exp(-DT * DAMPING)
    for i, j in position:
        position[i, j] += DT * velocity[i, j]


@ti.kernel
def compare():
    for i, j in position:
        loss[None] += (position[i, j] - observed[i, j]).norm_sqr() / (ROWS * COLUMNS)


def simulate() -> None:
    hang()
    for _ in range(STEPS):
        advance()


def snapshot(stiffness: float) -> Points:
    log_stiffness[None] = math.log(stiffness)
    simulate()
    return position.to_numpy()


def recover(iterations: int) -> list[float]:
    """The stiffness before the first iteration and after each."""
    guesses = [FIRST_GUESS]
    log_stiffness[None] = math.log(FIRST_GUESS)
    for step in range(1, iterations + 1):
        with ti.ad.Tape(loss):
            simulate()
            compare()
        if gradient := log_stiffness.grad[None]:
            # Polyak's step size, which needs no tuning when the least loss is known to be zero.
            log_stiffness[None] -= max(-0.5, min(0.5, loss[None] / gradient))
        guesses.append(math.exp(log_stiffness[None]))
        print(f"Step {step:2} of {iterations}: loss {loss[None]:.1e}, stiffness {guesses[-1]:.2f}", file=sys.stderr)
    return guesses


def draw_curtain(axes: "Axes", points: Points, hem: Points, colour: str, title: str) -> None:
    from matplotlib.colors import LightSource, to_rgb

    x, y, z = np.moveaxis(points, -1, 0)
    stripes = np.where((np.arange(ROWS) // 2 % 8 == 6)[:, None, None], to_rgb("#f6efe0"), to_rgb(colour))
    axes.plot_surface(
        x, y, z, facecolors=np.broadcast_to(stripes, points.shape), rstride=1, cstride=1, linewidth=0.3,
        lightsource=LightSource(315, 20),
    )  # fmt: skip
    axes.plot([-0.06, x.max() + 0.06], [0, 0], [0.02, 0.02], color="#3b3b3b", linewidth=4, solid_capstyle="round")
    axes.plot(*hem.T, color="#222222", linewidth=1.4, linestyle=":", zorder=10, label="observed hem")
    axes.set(xlim=(0, 1.25), ylim=(-0.6, 0.2), zlim=(-1.6, 0.2))
    axes.set_box_aspect((1.25, 0.8, 1.8), zoom=1.25)
    axes.view_init(elev=14, azim=-62)
    axes.set_axis_off()
    axes.set_title(title)


def draw(guesses: list[float], target: Points, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.9), layout="constrained")
    panels = [
        ("First guess", guesses[0], "#e08a4a"),
        ("Recovered", guesses[-1], "#3fa7a0"),
        ("Observed", TRUE_STIFFNESS, "#7f93c9"),
    ]
    for k, (title, stiffness, colour) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, 4, k, projection="3d")
        draw_curtain(axes, snapshot(stiffness), target[-1], colour, f"{title}: stiffness {stiffness:.1f}")
    figure.axes[1].legend(frameon=False, loc="lower center")
    axes = figure.add_subplot(1, 4, 4)
    axes.axhline(TRUE_STIFFNESS, color="#7f93c9", linestyle="--", label="true")
    axes.plot(guesses, "o-", color="#3fa7a0", label="estimate")
    axes.set(title="Gradient descent", xlabel="iteration", ylabel="stiffness", ylim=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("cloth.png"), metavar="FILE", help="default: %(default)s")
    parser.add_argument("--iterations", type=int, default=ITERATIONS, metavar="N", help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.iterations < 1:
        parser.error(f"--iterations is {arguments.iterations} but must be at least 1")
    if arguments.output.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        parser.error(f"--output is {arguments.output} but must end in .png, .jpg, .pdf or .svg")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is {arguments.output} but there is no folder {arguments.output.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    target = snapshot(TRUE_STIFFNESS)
    observed.from_numpy(target)
    guesses = recover(arguments.iterations)
    print(f"Stiffness: first guess {FIRST_GUESS:.2f}, recovered {guesses[-1]:.2f}, true {TRUE_STIFFNESS:.2f}")
    if find_spec("matplotlib"):
        draw(guesses, target, arguments.output)
        print(f"Picture: {arguments.output}")
    else:
        print("For a picture, run this again after: pip install matplotlib")
    if arguments.iterations >= ITERATIONS and not math.isclose(guesses[-1], TRUE_STIFFNESS, rel_tol=TOLERANCE):
        sys.exit(f"error: the stiffness was not recovered to within {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
