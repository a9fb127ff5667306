"""A mass-spring cloth that hangs from two corners, in Taichi's language, in Warp and in JAX.

Each model is a function that makes one optimisation step and gives the loss and its derivatives by stiffness and drag.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

Step = Callable[[], tuple[float, float, float]]

DT, SIDE, GRAVITY, STIFFNESS, DRAG = 1e-3, 4.0, 9.8, 1000.0, 1.0


@dataclasses.dataclass(frozen=True)
class Problem:
    size: int
    steps: int
    # The loss is the final length of this row. The corners' pull must reach it, or the gradients are only noise.
    row: int


PROBLEMS = {
    "cloth": Problem(size=36, steps=1600, row=17),
    "large_cloth": Problem(size=256, steps=100, row=2),
    # Only for a GPU, whose cache it exceeds. It takes 5 GB.
    "huge_cloth": Problem(size=1024, steps=100, row=8),
    # For the simulated driver and for sanitizers.
    "tiny_cloth": Problem(size=12, steps=300, row=1),
}
# From `jax_model` on the CPU with JAX_ENABLE_X64=1. A run on a GPU may have no second contestant to agree with.
EXPECTED = {
    "cloth": (4.698706, 5.96282e-04, -1.46336),
    "large_cloth": (3.993585, -8.89300e-07, 2.88457e-04),
    "huge_cloth": (3.994905, -1.50196e-06, 2.49823e-04),
    "tiny_cloth": (3.984938, -8.79169e-06, 4.30566e-03),
}


@dataclasses.dataclass(frozen=True)
class KernelCloth:
    # The first runs outside the tape.
    prepare: Callable[[], None]
    simulate: Callable[[], None]
    velocity: Any
    stiffness: Any
    drag: Any
    loss: Any


def kernel_cloth(ti: Any, problem: Problem, tuned: bool) -> KernelCloth:
    """`ti` is pullback.taichi, taichi or quadrants.

    The plain form loops over a point's springs at run time and adds their forces into a field. The `tuned` form unrolls
    that loop and adds into a local, which is faster everywhere and which the peers need. Quadrants refuses to
    differentiate the run-time loop. Taichi 1.7.4 gets it wrong: its reverse pass reads the components of a local vector
    as the loop's last trip left them, which here halves the stiffness gradient.
    """
    n, steps, row = dataclasses.astuple(problem)
    spacing = SIDE / (n - 1)
    position, velocity = (ti.Vector.field(3, ti.f32, (steps, n, n), needs_grad=True) for _ in range(2))
    # The tuned form should not pay for clearing the gradient of a field that it never uses.
    force = None if tuned else ti.Vector.field(3, ti.f32, (steps, n, n), needs_grad=True)
    stiffness, drag, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(3))
    # The rest length, zero where there is no spring, and the indices of the other end.
    springs = ti.Vector.field(3, ti.f32, (n, n, 4))

    @ti.kernel
    def set_up():
        stiffness[None] = STIFFNESS
        drag[None] = DRAG
        for t, i, j in position:
            position[t, i, j] = [1 + i * spacing, 1, 1 + j * spacing]
        for i, j, k in springs:
            a = i + int(k == 0) - int(k == 2)
            b = j + int(k == 3) - int(k == 1)
            if 0 <= a < n and 0 <= b < n:
                springs[i, j, k] = [spacing, a, b]

    @ti.kernel
    def reset_forces():
        for t, i, j in force:
            force[t, i, j] = [0, -GRAVITY, 0]

    @ti.func
    def pull(t, i, j, k, total: ti.template()):
        rest = springs[i, j, k][0]
        if rest != 0:
            d = position[t - 1, i, j] - position[t - 1, int(springs[i, j, k][1]), int(springs[i, j, k][2])]
            total += -stiffness[None] * (d.norm() / rest - 1) * d.normalized()

    @ti.kernel
    def advance(t: ti.i32):
        for i, j in ti.ndrange(n, n):
            total = ti.Vector([0, -GRAVITY, 0])
            if ti.static(tuned):
                for k in ti.static(range(4)):
                    pull(t, i, j, k, total)
            else:
                for k in range(4):
                    pull(t, i, j, k, force[t, i, j])
                total = force[t, i, j]
            if not (j == 0 and (i == 0 or i == n - 1)):
                velocity[t, i, j] = (velocity[t - 1, i, j] + total * DT) * ti.exp(-DT * drag[None])
                position[t, i, j] = position[t - 1, i, j] + velocity[t, i, j] * DT

    @ti.kernel
    def measure():
        loss[None] = (position[steps - 1, row, 0] - position[steps - 1, row, n - 1]).norm()

    def simulate() -> None:
        for t in range(1, steps):
            advance(t)
        measure()

    set_up()
    return KernelCloth((lambda: None) if tuned else reset_forces, simulate, velocity, stiffness, drag, loss)


def kernel_model(ti: Any, problem: Problem, tuned: bool) -> Step:
    cloth = kernel_cloth(ti, problem, tuned)

    def step() -> tuple[float, float, float]:
        cloth.prepare()
        with ti.ad.Tape(loss=cloth.loss):
            cloth.simulate()
        return cloth.loss[None], cloth.stiffness.grad[None], cloth.drag.grad[None]

    return step


def warp_model(problem: Problem, device: str) -> Step:
    """The tuned form. Both passes are captured once as a graph, which spares Warp its cost of launching from Python."""
    import numpy as np
    import warp as wp

    n, steps, row = dataclasses.astuple(problem)
    spacing = SIDE / (n - 1)
    wp.set_device(device)
    wp.set_module_options({"fast_math": True})
    grid, scalar = wp.array2d(dtype=wp.vec3), wp.array(dtype=float)

    @wp.kernel
    def advance(
        position: grid, velocity: grid, stiffness: scalar, drag: scalar, next_position: grid, next_velocity: grid
    ):
        i, j = wp.tid()
        here = position[i, j]
        total = wp.vec3(0.0, -GRAVITY, 0.0)
        for k in range(4):
            a = i + wp.static(int(k == 0) - int(k == 2))
            b = j + wp.static(int(k == 3) - int(k == 1))
            if a >= 0 and a < n and b >= 0 and b < n:
                d = here - position[a, b]
                total = total - stiffness[0] * (1.0 / spacing - 1.0 / wp.length(d)) * d
        v = wp.vec3()
        if j != 0 or (i != 0 and i != n - 1):
            v = (velocity[i, j] + total * DT) * wp.exp(-DT * drag[0])
        next_velocity[i, j] = v
        next_position[i, j] = here + v * DT

    @wp.kernel
    def measure(position: grid, loss: scalar):
        loss[0] = wp.length(position[row, 0] - position[row, n - 1])

    i, j = np.indices((n, n))
    start = np.dstack([1 + i * spacing, np.ones((n, n)), 1 + j * spacing])
    positions = wp.array(np.broadcast_to(start, (steps, n, n, 3)), wp.vec3, requires_grad=True)
    velocities = wp.zeros((steps, n, n), wp.vec3, requires_grad=True)
    states = [[positions[t], velocities[t]] for t in range(steps)]
    stiffness, drag, loss = (wp.array([value], float, requires_grad=True) for value in (STIFFNESS, DRAG, 0))

    with wp.ScopedCapture() as capture:
        for array in (positions, velocities, stiffness, drag):
            array.grad.zero_()
        with wp.Tape() as tape:
            for t in range(1, steps):
                wp.launch(advance, (n, n), [*states[t - 1], stiffness, drag], states[t])
            wp.launch(measure, 1, [states[-1][0]], [loss])
        tape.backward(loss)

    def step() -> tuple[float, float, float]:
        wp.capture_launch(capture.graph)
        return loss.numpy()[0], stiffness.grad.numpy()[0], drag.grad.numpy()[0]

    # The graph does not own its arrays.
    step.arrays = positions, velocities, tape
    return step


def jax_loss(problem: Problem, recompute: bool, unroll: int) -> Callable[..., Any]:
    """With `recompute`, the backward pass repeats each step rather than storing its intermediates.

    `unroll` steps make one trip of the loop, which spares a GPU launches.
    """
    import jax
    import jax.numpy as jnp

    n, steps, row = dataclasses.astuple(problem)
    spacing = SIDE / (n - 1)
    i, j = jnp.meshgrid(jnp.arange(n), jnp.arange(n), indexing="ij")
    start = jnp.stack([1 + i * spacing, jnp.ones((n, n)), 1 + j * spacing])
    free = jnp.ones((n, n)).at[0, 0].set(0).at[n - 1, 0].set(0)
    gravity = jnp.array([0, -GRAVITY, 0]).reshape(3, 1, 1)

    def loss(stiffness: Any, drag: Any, initial_velocity: Any = 0.0) -> Any:
        def tension(d: Any) -> Any:
            return stiffness * (1 / spacing - jax.lax.rsqrt(d[0] ** 2 + d[1] ** 2 + d[2] ** 2)) * d

        def advance(state: Any, _: None) -> Any:
            position, velocity = state
            # Each spring is computed once and acts on both its ends.
            down = jnp.pad(tension(position[:, 1:] - position[:, :-1]), ((0, 0), (1, 1), (0, 0)))
            across = jnp.pad(tension(position[:, :, 1:] - position[:, :, :-1]), ((0, 0), (0, 0), (1, 1)))
            force = gravity + down[:, 1:] - down[:, :-1] + across[:, :, 1:] - across[:, :, :-1]
            velocity = (velocity + force * DT) * jnp.exp(-DT * drag) * free
            return (position + velocity * DT, velocity), None

        first = start, jnp.zeros_like(start) + initial_velocity
        body = jax.checkpoint(advance, prevent_cse=False) if recompute else advance
        (position, _), _ = jax.lax.scan(body, first, length=steps - 1, unroll=unroll)
        return jnp.linalg.norm(position[:, row, 0] - position[:, row, n - 1])

    return loss


def jax_model(problem: Problem, recompute: bool, unroll: int) -> Step:
    import jax

    compiled = jax.jit(jax.value_and_grad(jax_loss(problem, recompute, unroll), argnums=(0, 1)))

    def step() -> tuple[float, float, float]:
        value, (by_stiffness, by_drag) = compiled(STIFFNESS, DRAG)
        return float(value), float(by_stiffness), float(by_drag)

    return step
