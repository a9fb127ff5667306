"""What the simulators share: their shape, the optimiser and the command line."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import taichi as ti

MEAN_DECAY, SQUARE_DECAY = 0.9, 0.99


@ti.kernel
def adam(value: ti.template(), mean: ti.template(), square: ti.template(), rate: float, least: float, epsilon: float):
    for index in ti.grouped(value):
        gradient = value.grad[index]
        mean[index] = MEAN_DECAY * mean[index] + (1 - MEAN_DECAY) * gradient
        square[index] = SQUARE_DECAY * square[index] + (1 - SQUARE_DECAY) * gradient**2
        value[index] = ti.max(value[index] - rate * mean[index] / (ti.sqrt(square[index]) + epsilon), least)


@dataclasses.dataclass
class Simulator:
    """A loss, and the scalar fields by which to lower it."""

    loss: Any
    parameters: list[Any]
    # Launches the kernels that compute the loss.
    forward: Callable[[], None]
    # Draws the last forward pass on a matplotlib figure.
    draw: Callable[[Any], None]
    # About how far a parameter moves in one step.
    rate: float
    iterations: int
    # Runs before each forward pass, outside the tape, with the number of the iteration.
    prepare: Callable[[int], None] = lambda iteration: None
    # No parameter goes below this.
    least: float = -1e30
    # Gradients smaller than this move their parameters less.
    epsilon: float = 1e-12

    def __post_init__(self) -> None:
        self.iteration = 0
        self._moments = [[ti.field(float, field.shape) for _ in range(2)] for field in self.parameters]

    def evaluate(self) -> float:
        """The loss alone."""
        self.prepare(self.iteration)
        self.loss[None] = 0
        self.forward()
        return self.loss[None]

    def step(self) -> float:
        """One whole optimisation step. Gives the loss before it, and leaves that loss's gradients in `.grad`."""
        self.prepare(self.iteration)
        with ti.ad.Tape(loss=self.loss):
            self.forward()
        self.iteration += 1
        warm_up = math.sqrt(1 - SQUARE_DECAY**self.iteration) / (1 - MEAN_DECAY**self.iteration)
        for field, (mean, square) in zip(self.parameters, self._moments, strict=True):
            adam(field, mean, square, self.rate * warm_up, self.least, self.epsilon)
        return self.loss[None]


def parse_arguments(description: str, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path(f"{name}.png"), metavar="FILE", help="default: %(default)s")
    parser.add_argument("--iterations", type=int, metavar="N", help="default: enough to converge")
    parser.add_argument("--short", action="store_true", help="a small problem, which takes seconds")
    arguments = parser.parse_args()
    if arguments.iterations is not None and arguments.iterations < 1:
        parser.error(f"--iterations is {arguments.iterations} but must be at least 1")
    if arguments.output.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        parser.error(f"--output is {arguments.output} but must end in .png, .jpg, .pdf or .svg")
    if not arguments.output.parent.is_dir():
        parser.error(f"--output is {arguments.output} but there is no folder {arguments.output.parent}")
    return arguments


def save_picture(draw: Callable[[Any], None], losses: list[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    scene, progress = figure.subfigures(1, 2, width_ratios=[3, 1])
    draw(scene)
    axes = progress.subplots()
    axes.plot(losses, color="#3fa7a0")
    axes.set(title="Loss", xlabel="iteration", yscale="log" if min(losses) > 0 else "linear")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    print(f"Picture: {path}")


def show_fields(figure: Any, pictures: dict[str, Any], **style: Any) -> None:
    """Draws arrays side by side, with the first index to the right and the second upwards."""
    for axes, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(picture.T, origin="lower", **style)
        axes.set_title(title)
        axes.set_axis_off()


def main(make: Callable[..., Simulator], short: dict[str, int], description: str) -> None:
    from tqdm import trange

    arguments = parse_arguments(description, Path(make.__code__.co_filename).stem)
    ti.init(arch=ti.cpu)
    simulator = make(**short) if arguments.short else make()
    losses = []
    with trange(arguments.iterations or simulator.iterations, desc="Descending", unit="step") as progress:
        for _ in progress:
            losses.append(simulator.step())
            progress.set_postfix(loss=f"{losses[-1]:.3g}")
    losses.append(simulator.evaluate())
    print(f"Loss: first {losses[0]:.6g}, last {losses[-1]:.6g}")
    save_picture(simulator.draw, losses, arguments.output)
