"""Finds the ripples on a pond that will run together into a flower."""

import taichi as ti
from descent import Simulator, main, show_fields

SHORT = {"cells": 48, "steps": 48}
# In cells per step, and per step.
SPEED, DAMPING = 0.5, 1e-3


def make(cells: int = 256, steps: int = 256) -> Simulator:
    height = ti.field(float, (steps + 2, cells, cells), needs_grad=True)
    ripples = ti.field(float, (cells, cells), needs_grad=True)
    target = ti.field(float, (cells, cells))
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def set_up():
        for i, j in target:
            x, y = (i + 0.5) / cells - 0.5, (j + 0.5) / cells - 0.5
            radius = ti.sqrt(x**2 + y**2)
            outline = 0.25 + 0.1 * ti.sin(5 * ti.atan2(y, x))
            target[i, j] = ti.exp(-(((radius - outline) / 0.025) ** 2)) - ti.exp(-((radius / 0.06) ** 2))

    @ti.kernel
    def release():
        # Two equal frames, so the water starts at rest. The banks stay at zero.
        for i, j in ti.ndrange((1, cells - 1), (1, cells - 1)):
            height[0, i, j] = ripples[i, j]
            height[1, i, j] = ripples[i, j]

    @ti.func
    def laplacian(t, i, j):
        around = height[t, i - 1, j] + height[t, i + 1, j] + height[t, i, j - 1] + height[t, i, j + 1]
        return around - 4 * height[t, i, j]

    @ti.kernel
    def advance(t: ti.i32):
        for i, j in ti.ndrange((1, cells - 1), (1, cells - 1)):
            rise = (1 - DAMPING) * (height[t - 1, i, j] - height[t - 2, i, j])
            height[t, i, j] = height[t - 1, i, j] + rise + SPEED**2 * laplacian(t - 1, i, j)

    @ti.kernel
    def compare():
        for i, j in target:
            loss[None] += (height[steps + 1, i, j] - target[i, j]) ** 2 / cells**2

    def forward() -> None:
        release()
        for t in range(2, steps + 2):
            advance(t)
        compare()

    def draw(figure) -> None:
        frames = height.to_numpy()
        pictures = {"Ripples found": frames[0], f"After {steps} steps": frames[-1], "Target": target.to_numpy()}
        show_fields(figure, pictures, cmap="RdBu", vmin=-1, vmax=1)

    set_up()
    return Simulator(loss, [ripples], forward, draw, rate=0.05, iterations=100, epsilon=0.1 / cells**2)


if __name__ == "__main__":
    main(make, SHORT, __doc__)
