"""Trains a network to drive a crane, through a simulation of its rope: the load must come to rest over a target."""

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange
from training import argument_parser, parse

import pullback.taichi as ti
from pullback.torch import differentiable

KNOTS = 8  # The first is the trolley, and the last carries the load.
LINK = 0.1
LOAD = 3.0  # As a multiple of a knot's mass.
STIFFNESS = 4000.0
DASHPOT = 10.0
GRAVITY = 9.8
DT = 0.005
DECISIONS = 25
SUBSTEPS = 20
TOP_SPEED = 1.5


@ti.data_oriented
class Cranes:
    """A batch of ropes, each a chain of springs. The state is updated in place."""

    def __init__(self, batch: int) -> None:
        self.position = ti.Vector.field(2, float, (KNOTS, batch))
        self.velocity = ti.Vector.field(2, float, (KNOTS, batch))
        self.pull = ti.Vector.field(2, float, (KNOTS + 1, batch))

    @ti.kernel
    def hang(self):
        for k, b in self.position:
            carried = k * (KNOTS - 1 + LOAD) - k * (k + 1) / 2
            self.position[k, b] = [0, -k * LINK - carried * GRAVITY / STIFFNESS]
            self.velocity[k, b] = [0, 0]

    @ti.kernel
    def substep(self, speed: ti.types.ndarray()):
        for k, b in ti.ndrange((1, KNOTS), speed.shape[0]):
            link = self.position[k - 1, b] - self.position[k, b]
            along = link.normalized()
            closing = (self.velocity[k - 1, b] - self.velocity[k, b]).dot(along)
            self.pull[k, b] = (STIFFNESS * (link.norm() - LINK) + DASHPOT * closing) * along
        for k, b in self.position:
            if k == 0:
                self.velocity[k, b] = [speed[b], 0]
            else:
                mass = LOAD if k == KNOTS - 1 else 1.0
                self.velocity[k, b] += DT * ((self.pull[k, b] - self.pull[k + 1, b]) / mass - ti.Vector([0, GRAVITY]))
            self.position[k, b] += DT * self.velocity[k, b]

    @differentiable
    def drive(self, controller: nn.Module, targets: Tensor) -> Tensor:
        """Gives the knots' positions after each decision, as [decision, knot, crane, axis]."""
        self.hang()
        position, path = self.position.to_torch(), []
        for _ in range(DECISIONS):
            trolley, load, load_speed = position[0, :, 0], position[-1, :, 0], self.velocity.to_torch()[-1, :, 0]
            seen = torch.stack([targets - trolley, 4 * (load - trolley), load_speed], dim=1)
            speed = TOP_SPEED * controller(seen).squeeze(1)
            for _ in range(SUBSTEPS):
                self.substep(speed)
            position = self.position.to_torch()
            path.append(position)
        return torch.stack(path)


def make_controller() -> nn.Module:
    return nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1), nn.Tanh())


def miss(path: Tensor, targets: Tensor) -> Tensor:
    """The load's mean squared distance from its target over the last third of the time, so a swing counts too."""
    return (path[-DECISIONS // 3 :, -1, :, 0] - targets).square().mean()


def plot(losses: list[float], path: Tensor, target: float) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curve, scene = figure.subplots(1, 2, width_ratios=(2, 3))
    curve.semilogy(losses)
    curve.set(xlabel="step", ylabel="mean squared miss (m²)")
    for number, rope in enumerate(path):
        scene.plot(*rope.T, color="C0", alpha=0.15 + 0.85 * (number / len(path)) ** 3)
    scene.plot(*path[:, -1].T, "o-", color="C1", markersize=3, label="load")
    scene.axvline(target, color="0.5", linestyle="--", label="target")
    scene.set(aspect="equal", xlabel="x (m)", ylabel="y (m)", title="the trained controller, every 0.1 s")
    scene.legend()
    return figure


def main(arguments: list[str] | None = None) -> list[float]:
    options = parse(argument_parser(__doc__, steps=150, batch=32, output="crane_controller.png"), arguments)
    ti.init(arch=ti.cpu)
    torch.manual_seed(0)
    cranes = Cranes(options.batch)
    controller = make_controller()
    optimizer = torch.optim.Adam(controller.parameters(), 1e-2)
    losses = []
    with trange(options.steps, desc="training") as bar:
        for _ in bar:
            targets = 3 * torch.rand(options.batch) - 1.5
            loss = miss(cranes.drive(controller, targets), targets)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(controller.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
            bar.set_postfix(miss=f"{losses[-1] ** 0.5:.4f} m", refresh=False)
    print(f"The load missed its target by {losses[0] ** 0.5:.3f} m at first, and by {losses[-1] ** 0.5:.3f} m at last.")

    with torch.no_grad():
        path = cranes.drive(controller, torch.full([options.batch], 1.2))
    plot(losses, path[:, :, 0], 1.2).savefig(options.output)
    print(f"The plot is in {options.output}.")
    return losses


if __name__ == "__main__":
    main()
