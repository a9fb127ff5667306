"""Times a Hessian-vector product of the cloth's loss by its initial velocities, beside its gradient and beside JAX."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from kernels import cloth

import pullback.taichi as ti

PROBLEM = cloth.Problem(size=36, steps=400, row=17)
MOST_GRADIENTS, LEAST_SPEED = 3, 2
# Of a result's norm.
TOLERANCE = 0.01
# Long enough for one contestant's threads to stop spinning before the next starts.
SETTLING_SECONDS = 0.05

Contestants = dict[str, Callable[[], Any]]


def in_pullback(start: np.ndarray, vector: np.ndarray) -> Contestants:
    model = cloth.kernel_cloth(ti, PROBLEM, tuned=True)
    initial = ti.Vector.field(3, ti.f32, start.shape[:2], needs_grad=True)
    initial.from_numpy(start)

    @ti.kernel
    def throw():
        for i, j in initial:
            model.velocity[0, i, j] = initial[i, j]

    def simulate() -> None:
        throw()
        model.simulate()

    def gradient() -> np.ndarray:
        with ti.ad.Tape(model.loss):
            simulate()
        return initial.grad.to_numpy()

    return {"pullback gradient": gradient, "pullback product": lambda: ti.ad.hvp(simulate, model.loss, initial, vector)}


def in_jax(start: np.ndarray, vector: np.ndarray) -> Contestants:
    """Forward over reverse, in each form that may be the fastest."""
    point, direction = (jax.numpy.moveaxis(array, 2, 0) for array in (start, vector))

    def form(recompute: bool, unroll: int) -> Contestants:
        loss = cloth.jax_loss(PROBLEM, recompute, unroll)
        gradient = jax.jit(jax.grad(lambda velocity: loss(cloth.STIFFNESS, cloth.DRAG, velocity)))
        product = jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,))[1])
        name = ", recomputing" * recompute + f", unrolled {unroll} times" * (unroll > 1)
        return {
            f"jax gradient{name}": lambda: np.moveaxis(np.asarray(gradient(point)), 0, 2),
            f"jax product{name}": lambda: np.moveaxis(np.asarray(product(point, direction)), 0, 2),
        }

    return form(False, 1) | form(True, 1) | form(True, 3)


def require_agreement(contestants: Contestants) -> None:
    results = {name: run() for name, run in contestants.items()}
    for name, result in results.items():
        ours = results["pullback gradient" if "gradient" in name else "pullback product"]
        error, norm = np.linalg.norm(result - ours), np.linalg.norm(ours)
        if not error < TOLERANCE * norm:
            sys.exit(f"error: {name} is {error:.3g} from Pullback's, of norm {norm:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use it with `taskset -c 0`")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    ti.init(arch=ti.cpu)
    jax.config.update("jax_platforms", "cpu")
    start, vector = np.random.default_rng(0).normal(0, 0.01, (2, PROBLEM.size, PROBLEM.size, 3)).astype(np.float32)
    contestants = in_pullback(start, vector) | in_jax(start, vector)
    require_agreement(contestants)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(arguments.rounds):
        for name, run in contestants.items():
            time.sleep(SETTLING_SECONDS)
            began = clock()
            run()
            times[name].append(clock() - began)

    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"\nCloth, {PROBLEM.size} x {PROBLEM.size}, {PROBLEM.steps} steps\n{'':46}{'median ms':>10}{'best ms':>10}")
    for name, median in medians.items():
        print(f"{name:46}{1e3 * median:10.1f}{1e3 * min(times[name]):10.1f}")
    ours = medians["pullback product"]
    cost = ours / medians["pullback gradient"]
    speed = min(median for name, median in medians.items() if name.startswith("jax product")) / ours
    print(
        f"Time over a gradient's: {cost:.2f}; at most {MOST_GRADIENTS}: {'met' if cost <= MOST_GRADIENTS else 'MISSED'}"
    )
    print(f"Speed over JAX's best: {speed:.2f}; at least {LEAST_SPEED}: {'met' if speed >= LEAST_SPEED else 'MISSED'}")
    if arguments.json:
        report = {"seconds": times, "time_over_gradient": cost, "speed_over_jax": speed}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
