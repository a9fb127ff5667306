"""Differentiates a cloth that is stepped by backward Euler, with conjugate gradients, in Pullback and in JAX.

Both have the same springs, keep the same five numbers of each one's Hessian, and solve for the change in velocity from
zero. Each runs in a process of its own. The tape's memory is also taken with a loose tolerance, which needs far fewer
iterations.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

SIZE, STEPS, TOLERANCE, LOOSE_TOLERANCE = 64, 50, 1e-6, 1e-2
SIDE, DT, GRAVITY, STIFFNESS, DRAG = 4.0, 0.02, 9.8, 20_000.0, 1.0
SPACING = SIDE / (SIZE - 1)
# The springs start stretched, so that none is ever compressed and the matrix stays positive definite.
REST = 0.9 * SPACING

# From a tolerance, the loss and its derivatives by stiffness and drag, with whatever else it can tell.
Model = Callable[[float], dict[str, float]]


def start() -> tuple[np.ndarray, np.ndarray]:
    """The positions, by axis, and which points are free: all but the edge."""
    i, j = np.indices((SIZE, SIZE), np.float32)
    return np.stack([i * SPACING, 0 * i, j * SPACING]), np.pad(np.ones((SIZE - 2, SIZE - 2), np.float32), 1)


def pullback_model() -> Model:
    import pullback.taichi as ti

    ti.init()
    position, velocity, impulse, change = (ti.Vector.field(3, ti.f32, (SIZE, SIZE), needs_grad=True) for _ in range(4))
    # A spring's Hessian times DT^2 is `across * I + along * d d'`, for its span d.
    spans = ti.Vector.field(3, ti.f32, (2, SIZE, SIZE), needs_grad=True)
    across, along = (ti.field(ti.f32, (2, SIZE, SIZE), needs_grad=True) for _ in range(2))
    stiffness, drag, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(3))
    free = ti.field(ti.f32, (SIZE, SIZE))
    free.from_numpy(start()[1])

    @ti.func
    def resistance(k, i, j, u):
        return across[k, i, j] * u + along[k, i, j] * spans[k, i, j].dot(u) * spans[k, i, j]

    @ti.func
    def pull(k, i, j):
        parting = velocity[i + 1 - k, j + k] - velocity[i, j]
        return across[k, i, j] * spans[k, i, j] / DT + resistance(k, i, j, parting)

    @ti.kernel
    def linearise() -> ti.f32:
        for i, j in ti.ndrange(SIZE - 1, SIZE - 1):
            for k in ti.static(range(2)):
                span = position[i + 1 - k, j + k] - position[i, j]
                inverse = ti.rsqrt(span.norm_sqr())
                spans[k, i, j] = span
                across[k, i, j] = DT**2 * stiffness[None] * (1 / REST - inverse)
                along[k, i, j] = DT**2 * stiffness[None] * inverse**3
        squares = 0.0
        for i, j in ti.ndrange((1, SIZE - 1), (1, SIZE - 1)):
            total = pull(0, i, j) - pull(0, i - 1, j) + pull(1, i, j) - pull(1, i, j - 1)
            total -= DT * (ti.Vector([0, GRAVITY, 0]) + drag[None] * velocity[i, j])
            impulse[i, j] = total
            squares += ti.ad.constant(total.norm_sqr())
        return ti.sqrt(squares)

    @ti.kernel
    def multiply(v: ti.template(), product: ti.template()):
        for i, j in v:
            total = (1 + DT * drag[None]) * v[i, j]
            if 0 < i < SIZE - 1 and 0 < j < SIZE - 1:
                for k in ti.static(range(2)):
                    total += resistance(k, i, j, v[i, j] - free[i + 1 - k, j + k] * v[i + 1 - k, j + k])
                    total += resistance(k, i - 1 + k, j - k, v[i, j] - free[i - 1 + k, j - k] * v[i - 1 + k, j - k])
            product[i, j] = total

    @ti.kernel
    def move():
        for i, j in position:
            velocity[i, j] += change[i, j]
            position[i, j] += DT * velocity[i, j]
            loss[None] += position[i, j].y ** 2 / SIZE**2

    matrix = ti.linalg.LinearOperator(multiply)

    def run(tolerance: float) -> dict[str, float]:
        position.from_numpy(np.moveaxis(start()[0], 0, -1))
        velocity.fill(0)
        stiffness[None], drag[None] = STIFFNESS, DRAG
        began = time.perf_counter()
        with ti.ad.Tape(loss) as tape:
            for _ in range(STEPS):
                size = linearise()
                change.fill(0)
                ti.linalg.MatrixFreeCG(matrix, impulse, change, tol=tolerance * size)
                move()
            turned = time.perf_counter()
        return {
            "backward": time.perf_counter() - turned,
            "forward": turned - began,
            "tape_bytes": tape.peak_bytes,
            "loss": loss[None],
            "by_stiffness": stiffness.grad[None],
            "by_drag": drag.grad[None],
        }

    return run


def jax_model(recompute: bool) -> Model:
    import jax
    import jax.numpy as jnp

    first, free = map(jnp.asarray, start())
    gravity = jnp.array([0, GRAVITY, 0]).reshape(3, 1, 1)

    def dot(a: Any, b: Any) -> Any:
        return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]

    def differences(u: Any) -> tuple[Any, Any]:
        return u[:, 1:, 1:-1] - u[:, :-1, 1:-1], u[:, 1:-1, 1:] - u[:, 1:-1, :-1]

    def on_points(down: Any, right: Any) -> Any:
        """Each spring is computed once and acts on both its ends."""
        return jnp.pad(down[:, 1:] - down[:, :-1] + right[:, :, 1:] - right[:, :, :-1], ((0, 0), (1, 1), (1, 1)))

    def loss(stiffness: Any, drag: Any, tolerance: Any) -> Any:
        def advance(state: Any, _: None) -> Any:
            position, velocity = state
            spans = differences(position)
            inverses = [jax.lax.rsqrt(dot(span, span)) for span in spans]
            across = [DT**2 * stiffness * (1 / REST - inverse) for inverse in inverses]
            along = [DT**2 * stiffness * inverse**3 for inverse in inverses]

            def resistance(u: Any) -> Any:
                springs = zip(across, along, spans, differences(u), strict=True)
                return on_points(*(a * w + b * dot(d, w) * d for a, b, d, w in springs))

            impulse = on_points(*(a * d / DT for a, d in zip(across, spans, strict=True))) + resistance(velocity)
            impulse -= DT * (gravity + drag * velocity) * free
            change, _ = jax.scipy.sparse.linalg.cg(
                lambda u: (1 + DT * drag) * u - resistance(u * free), impulse, tol=tolerance
            )
            position += DT * (velocity + change)
            return (position, velocity + change), jnp.mean(position[1] ** 2)

        body = jax.checkpoint(advance, prevent_cse=False) if recompute else advance
        return jax.lax.scan(body, (first, jnp.zeros_like(first)), length=STEPS)[1].sum()

    compiled = jax.jit(jax.value_and_grad(loss, argnums=(0, 1)))

    def run(tolerance: float) -> dict[str, float]:
        value, (by_stiffness, by_drag) = compiled(STIFFNESS, DRAG, tolerance)
        return {"loss": float(value), "by_stiffness": float(by_stiffness), "by_drag": float(by_drag)}

    return run


MAKERS = {"Pullback": pullback_model, "JAX": lambda: jax_model(False), "JAX, checkpointed": lambda: jax_model(True)}
models: dict[str, Model] = {}


def step(name: str, threads: int, tolerance: float = TOLERANCE) -> dict[str, float]:
    if name not in models:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
        os.environ["JAX_PLATFORMS"] = "cpu"
        models[name] = MAKERS[name]()
    # The last contestant's threads must have stopped spinning.
    time.sleep(0.05)
    began, used = time.perf_counter(), time.process_time()
    results = models[name](tolerance)
    return results | {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - used}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.threads < 1 or arguments.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")

    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in MAKERS}

        def run_each() -> dict[str, dict[str, float]]:
            return {name: worker.submit(step, name, arguments.threads).result() for name, worker in workers.items()}

        first = run_each()
        for name, results in first.items():
            for key in ("loss", "by_stiffness", "by_drag"):
                if not np.isclose(results[key], first["Pullback"][key], rtol=0.01, atol=0):
                    sys.exit(f"error: {key} is {results[key]:g} in {name} but {first['Pullback'][key]:g} in Pullback")
        rounds = [run_each() for _ in range(arguments.rounds)]
        loose = workers["Pullback"].submit(step, "Pullback", arguments.threads, LOOSE_TOLERANCE).result()

    rows = {name: {key: statistics.median(run[name][key] for run in rounds) for key in first[name]} for name in MAKERS}
    ours = rows["Pullback"]
    print(f"\nImplicit cloth, {SIZE} x {SIZE}, {STEPS} steps, {arguments.threads} threads")
    print(f"{'':20}{'ms':>10}{'CPU ms':>10}{'/ Pullback':>12}")
    for name, row in rows.items():
        seconds = row["seconds"]
        print(f"{name:20}{1e3 * seconds:10.1f}{1e3 * row['cpu_seconds']:10.1f}{seconds / ours['seconds']:12.2f}")
    print(f"Backward over forward: {ours['backward'] / ours['forward']:.2f}")
    for tolerance, row in (TOLERANCE, ours), (LOOSE_TOLERANCE, loose):
        print(f"Tolerance {tolerance:g}: forward {1e3 * row['forward']:.1f} ms, tape {row['tape_bytes'] / 1e6:.2f} MB")
    if arguments.json:
        arguments.json.write_text(json.dumps({"threads": arguments.threads, "loose": loose} | rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
