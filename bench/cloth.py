"""Times one optimisation step of a cloth, forward and backward, on Pullback, Taichi, Quadrants and JAX.

Each runs in a process of its own on the same CPUs. Their results must agree before they are timed, in turns.
PULLBACK_THREADS sets the thread count for all of them.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from cloth_models import Problem, Step, jax_model, kernel_model

PROBLEMS = [Problem(size=36, steps=1600, row=17), Problem(size=256, steps=100, row=2)]
BASELINE = "Pullback"
# The module, and whether the kernels are tuned or, for JAX, whether steps are recomputed.
CONTESTANTS = {
    BASELINE: ("pullback.taichi", False),
    "Pullback, tuned": ("pullback.taichi", True),
    "Taichi, tuned": ("taichi", True),
    "Quadrants, tuned": ("quadrants", True),
    "JAX": ("jax", False),
    "JAX, recomputing": ("jax", True),
}
PEERS = ("taichi", "quadrants", "jax")
# Sums of millions of f32 terms, added in different orders.
TOLERANCE = 0.01
# Long enough for one contestant's threads to stop spinning before the next starts.
SETTLING_SECONDS = 0.05

_step: Step


def prepare(name: str, problem: Problem, threads: int) -> tuple[float, float, float]:
    """Runs in a contestant's process. Compiles, warms up, and gives the results of a step."""
    global _step
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ.update(JAX_PLATFORMS="cpu", TI_SKIP_VERSION_CHECK="ON")
    # The peers greet on standard output, where the tables go.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.filterwarnings("ignore", module="quadrants")
    module, variant = CONTESTANTS[name]
    if module == "jax":
        _step = jax_model(problem, recompute=variant)
    else:
        _step = kernel_model(importlib.import_module(module), problem, threads, tuned=variant)
    _step()
    return _step()


def time_step() -> float:
    start = time.perf_counter()
    _step()
    return time.perf_counter() - start


def require_agreement(problem: Problem, results: dict[str, tuple[float, float, float]]) -> None:
    for name, result in results.items():
        pairs = zip(result, results[BASELINE], strict=True)
        if not all(ours != 0 and math.isclose(theirs, ours, rel_tol=TOLERANCE) for theirs, ours in pairs):
            sys.exit(f"error: on {problem}, {name} gives {result} but {BASELINE} gives {results[BASELINE]}")


def race(problem: Problem, threads: int, rounds: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in CONTESTANTS}
        results = {name: worker.submit(prepare, name, problem, threads).result() for name, worker in workers.items()}
        require_agreement(problem, results)
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(rounds):
            for name, worker in workers.items():
                time.sleep(SETTLING_SECONDS)
                times[name].append(worker.submit(time_step).result())
    return {
        name: {
            "median_seconds": statistics.median(seconds),
            "ratio_to_pullback": statistics.median(seconds) / statistics.median(times[BASELINE]),
            "seconds": seconds,
            **dict(zip(("loss", "stiffness_gradient", "drag_gradient"), results[name], strict=True)),
        }
        for name, seconds in times.items()
    }


def print_table(problem: Problem, threads: int, rows: dict[str, Any]) -> None:
    print(f"\nCloth, {problem}, {threads} threads")
    print(f"{'':24}{'median ms':>10}{'best ms':>10}{'/ Pullback':>12}{'d loss / d stiffness':>22}")
    for name, row in rows.items():
        print(
            f"{name:24}{1e3 * row['median_seconds']:10.1f}{1e3 * min(row['seconds']):10.1f}"
            f"{row['ratio_to_pullback']:12.2f}{row['stiffness_gradient']:22.4e}",
            flush=True,
        )


def main() -> None:
    # Imported here, so that the peers' processes do not load it.
    import pullback

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="default: %(default)s")
    parser.add_argument("--size", type=int, choices=[problem.size for problem in PROBLEMS], help="default: all")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds} but must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json is {arguments.json} but there is no folder {arguments.json.parent}")
    try:
        versions = {"pullback": pullback.__version__} | {peer: importlib.metadata.version(peer) for peer in PEERS}
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed; `make bench` installs it")

    threads = pullback.thread_count()
    problems = {}
    for problem in PROBLEMS:
        if arguments.size in (None, problem.size):
            problems[str(problem)] = race(problem, threads, arguments.rounds)
            print_table(problem, threads, problems[str(problem)])
    if arguments.json:
        report = {"threads": threads, "versions": versions, "problems": problems}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
