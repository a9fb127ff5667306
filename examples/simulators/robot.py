"""Teaches a robot of 20 masses and 50 springs to run. A small neural network sets the springs' lengths."""

import itertools
import math

import numpy as np
import taichi as ti
from descent import Simulator, main

SHORT = {"steps": 150}
DT, GRAVITY, CELL = 2e-3, 4.0, 0.1
STIFFNESS, DASHPOT, DRAG, STROKE = 4000.0, 25.0, 0.5, 0.15
GROUND_STIFFNESS, GROUND_DAMPING, GROUND_SOFTNESS, FRICTION, SLIP_SPEED = 3000.0, 2.0, 0.004, 0.8, 0.15
CLOCKS, CLOCK_RATE, HIDDEN = 8, 12.0, 32
# A back of six squares on two feet of two.
SQUARES = [(i, 1) for i in range(6)] + [(0, 0), (1, 0), (4, 0), (5, 0)]


def skeleton() -> tuple[np.ndarray, np.ndarray]:
    """The masses' places, and the two masses of each spring: the squares' sides and diagonals, and a tendon."""
    corners = [[(i + a, j + b) for a in (0, 1) for b in (0, 1)] for i, j in SQUARES]
    points = sorted(set(itertools.chain(*corners)))
    pairs = sorted({pair for square in corners for pair in itertools.combinations(square, 2)} | {((2, 0), (4, 0))})
    return CELL * np.array(points), np.array([[points.index(end) for end in pair] for pair in pairs], np.int32)


def make(steps: int = 2000) -> Simulator:
    points, pairs = skeleton()
    masses, springs = len(points), len(pairs)
    position = ti.Vector.field(2, float, (steps + 1, masses), needs_grad=True)
    velocity = ti.Vector.field(2, float, (steps + 1, masses), needs_grad=True)
    force = ti.Vector.field(2, float, (steps, masses), needs_grad=True)
    centre = ti.Vector.field(2, float, steps + 1, needs_grad=True)
    hidden = ti.field(float, (steps, HIDDEN), needs_grad=True)
    action = ti.field(float, (steps, springs), needs_grad=True)
    ends = ti.Vector.field(2, ti.i32, springs)
    rest_length = ti.field(float, springs)
    # The network sees the clocks, and each mass's place in the body and velocity.
    weights_in = ti.field(float, (HIDDEN, CLOCKS + 4 * masses), needs_grad=True)
    bias_in = ti.field(float, HIDDEN, needs_grad=True)
    weights_out = ti.field(float, (springs, HIDDEN), needs_grad=True)
    bias_out = ti.field(float, springs, needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def clear():
        for t, i in force:
            force[t, i] = [0, 0]
        for t in centre:
            centre[t] = [0, 0]

    @ti.kernel
    def find_centre(t: ti.i32):
        for i in range(masses):
            centre[t] += position[t, i] / masses

    @ti.kernel
    def sense(t: ti.i32):
        for h in range(HIDDEN):
            total = bias_in[h]
            for k in ti.static(range(CLOCKS)):
                total += weights_in[h, k] * ti.sin(CLOCK_RATE * DT * t + math.tau * k / CLOCKS)
            for i in ti.static(range(masses)):
                offset = position[t, i] - centre[t]
                for axis in ti.static(range(2)):
                    total += weights_in[h, CLOCKS + 4 * i + axis] * 0.2 * offset[axis]
                    total += weights_in[h, CLOCKS + 4 * i + 2 + axis] * 0.02 * velocity[t, i][axis]
            hidden[t, h] = ti.tanh(total)

    @ti.kernel
    def decide(t: ti.i32):
        for s in range(springs):
            total = bias_out[s]
            for h in ti.static(range(HIDDEN)):
                total += weights_out[s, h] * hidden[t, h]
            action[t, s] = ti.tanh(total)

    @ti.kernel
    def pull(t: ti.i32):
        for s in range(springs):
            a, b = ends[s].x, ends[s].y
            span = position[t, b] - position[t, a]
            length = span.norm()
            direction = span / length
            stretch = length - rest_length[s] * (1 + STROKE * action[t, s])
            tension = STIFFNESS * stretch + DASHPOT * (velocity[t, b] - velocity[t, a]).dot(direction)
            force[t, a] += tension * direction
            force[t, b] -= tension * direction

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(masses):
            v = velocity[t, i]
            # Contact is smooth, so that the gradient knows of a footfall that is about to happen.
            height = position[t, i].y
            depth = (ti.sqrt(height**2 + GROUND_SOFTNESS**2) - height) / 2
            support = GROUND_STIFFNESS * depth * (1 - ti.tanh(GROUND_DAMPING * v.y))
            ground = support * ti.Vector([-FRICTION * ti.tanh(v.x / SLIP_SPEED), 1])
            v += DT * (force[t, i] + ground + ti.Vector([0, -GRAVITY]) - DRAG * v)
            velocity[t + 1, i] = v
            position[t + 1, i] = position[t, i] + DT * v

    @ti.kernel
    def measure():
        loss[None] = centre[0].x - centre[steps].x

    def forward() -> None:
        for t in range(steps):
            find_centre(t)
            sense(t)
            decide(t)
            pull(t)
            advance(t)
        find_centre(steps)
        measure()

    def draw(figure) -> None:
        from matplotlib.collections import LineCollection

        path, effort = position.to_numpy(), action.to_numpy()
        axes = figure.subplots()
        for t in np.linspace(0, steps - 1, 5).astype(int):
            axes.add_collection(LineCollection(path[t][pairs], array=effort[t], cmap="coolwarm", clim=(-1, 1)))
            axes.scatter(*path[t].T, s=8, color="#333333", zorder=3)
        axes.plot(*centre.to_numpy().T, ":", color="#333333", linewidth=1)
        axes.axhspan(-0.1, 0, color="#dddddd", zorder=0)
        axes.set(title="The run: blue springs contract, red ones extend", ylim=(-0.1, 0.6), aspect=1, yticks=[])

    ends.from_numpy(pairs)
    for i, point in enumerate(points):
        position[0, i] = point.tolist()
    for s, (a, b) in enumerate(pairs):
        rest_length[s] = math.dist(points[a], points[b])
    random = np.random.default_rng(0)
    for weights, scale in ((weights_in, 0.2), (weights_out, 0.1)):
        weights.from_numpy(random.normal(0, scale, weights.shape).astype(np.float32))
    network = [weights_in, bias_in, weights_out, bias_out]
    return Simulator(loss, network, forward, draw, rate=0.003, iterations=100, prepare=lambda _: clear())


if __name__ == "__main__":
    main(make, SHORT, __doc__)
