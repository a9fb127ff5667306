"""Rebuilds a knot of glass beads from photographs, by differentiating a volume renderer. Each step uses one view."""

import math

import numpy as np
import taichi as ti
from descent import Simulator, main, show_fields

SHORT = {"voxels": 24, "pixels": 48}
VIEWS, BEADS, BEAD_RADIUS, BEAD_DENSITY = 20, 30, 0.065, 5.0
CAMERA_DISTANCE, FIELD_OF_VIEW = 2.0, 0.55


def make(voxels: int = 128, pixels: int = 256) -> Simulator:
    # The volume is the cube from -0.5 to 0.5, and a ray takes a sample for each voxel's length.
    stride = 1 / voxels
    density = ti.field(float, (voxels, voxels, voxels), needs_grad=True)
    optical_depth = ti.field(float, (pixels, pixels), needs_grad=True)
    # The last photograph is never used for a step.
    photographs = ti.field(float, (VIEWS + 1, pixels, pixels))
    beads = ti.Vector.field(3, float, BEADS)
    view = ti.field(ti.i32, ())
    loss = ti.field(float, (), needs_grad=True)

    @ti.func
    def ray(v, i, j):
        # Cameras go round by the golden angle, and up and down.
        around, up = 2.39996 * v + 0.3, 0.8 * ti.sin(1.7 * v + 0.5)
        back = ti.Vector([ti.cos(around) * ti.cos(up), ti.sin(around) * ti.cos(up), ti.sin(up)])
        right = ti.Vector([-ti.sin(around), ti.cos(around), 0])
        screen = FIELD_OF_VIEW * ((ti.Vector([i, j]) + 0.5) / pixels - 0.5)
        return CAMERA_DISTANCE * back, (screen.x * right + screen.y * back.cross(right) - back).normalized()

    @ti.kernel
    def take_photographs():
        for b in beads:
            angle = math.tau * b / BEADS
            reach = 0.26 + 0.12 * ti.cos(3 * angle)
            beads[b] = [reach * ti.cos(2 * angle), 0.16 * ti.sin(3 * angle), reach * ti.sin(2 * angle)]
        for v, i, j in photographs:
            origin, direction = ray(v, i, j)
            glass = 0.0
            for b in range(BEADS):
                miss = (beads[b] - origin).cross(direction).norm_sqr()
                glass += 2 * ti.sqrt(ti.max(BEAD_RADIUS**2 - miss, 0))
            photographs[v, i, j] = 1 - ti.exp(-BEAD_DENSITY * glass)

    @ti.func
    def density_at(x, y, z):
        """Interpolates between the eight voxels around a point, which is given in voxels."""
        i, j, k = ti.min(int(x), voxels - 2), ti.min(int(y), voxels - 2), ti.min(int(z), voxels - 2)
        total = 0.0
        for a, b, c in ti.static(ti.ndrange(2, 2, 2)):
            weight = (1 - abs(i + a - x)) * (1 - abs(j + b - y)) * (1 - abs(k + c - z))
            total += weight * density[i + a, j + b, k + c]
        return total

    @ti.kernel
    def march():
        for i, j in optical_depth:
            origin, direction = ray(view[None], i, j)
            near, far = (-0.5 - origin) / direction, (0.5 - origin) / direction
            enter, leave = ti.min(near, far).max(), ti.max(near, far).min()
            first = (origin + (enter + stride / 2) * direction + 0.5) * (voxels - 1)
            hop = stride * direction * (voxels - 1)
            for n in range(int((leave - enter) / stride)):
                # Scalars, because Taichi 1.7 mis-differentiates a vector that is made inside a run-time loop.
                optical_depth[i, j] += stride * density_at(
                    first.x + n * hop.x, first.y + n * hop.y, first.z + n * hop.z
                )

    @ti.kernel
    def compare():
        for i, j in optical_depth:
            loss[None] += (1 - ti.exp(-optical_depth[i, j]) - photographs[view[None], i, j]) ** 2 / pixels**2

    def aim(v: int) -> None:
        view[None] = v
        optical_depth.fill(0)

    def forward() -> None:
        march()
        compare()

    def draw(figure) -> None:
        aim(VIEWS)
        march()
        pictures = {
            "Rendered from a new view": 1 - np.exp(-optical_depth.to_numpy()),
            "Photograph from there": photographs.to_numpy()[VIEWS],
            "A slice of the volume": density.to_numpy()[:, voxels // 2] / BEAD_DENSITY,
        }
        show_fields(figure, pictures, cmap="magma", vmin=0, vmax=1)

    take_photographs()
    return Simulator(
        loss, [density], forward, draw, rate=0.2, iterations=100, prepare=lambda k: aim(k % VIEWS), least=0
    )


if __name__ == "__main__":
    main(make, SHORT, __doc__)
