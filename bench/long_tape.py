"""Differentiates a long in-place wave simulation for a wave speed per cell, with and without a limit on the tape.

Each run is a process of its own, so that its peak memory can be measured. The unlimited tape runs at two lengths, a
factor of ten apart, to show how time and memory grow.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import pullback.taichi as ti

SIZE = 256
MEGABYTE = 10**6
LIMIT = 256 * MEGABYTE


def differentiate(steps: int, limit: int | None) -> dict[str, Any]:
    ti.init()
    height, velocity, speed = (ti.field(ti.f32, (SIZE, SIZE), needs_grad=True) for _ in range(3))
    loss = ti.field(ti.f32, (), needs_grad=True)

    @ti.kernel
    def advance():
        for i, j in ti.ndrange((1, SIZE - 1), (1, SIZE - 1)):
            curvature = height[i - 1, j] + height[i + 1, j] + height[i, j - 1] + height[i, j + 1] - 4 * height[i, j]
            velocity[i, j] += speed[i, j] ** 2 * curvature
        for i, j in height:
            height[i, j] += velocity[i, j]

    @ti.kernel
    def measure():
        for i, j in height:
            loss[None] += height[i, j] ** 2

    def run(count: int) -> ti.ad.Tape:
        x, y = np.mgrid[:SIZE, :SIZE] / SIZE
        height.from_numpy(np.sin(np.pi * x) * np.sin(2 * np.pi * y))
        velocity.fill(0)
        speed.from_numpy(0.4 + 0.1 * x * y)
        with ti.ad.Tape(loss, memory_limit=limit) as tape:
            for _ in range(count):
                advance()
            measure()
        return tape

    run(3)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    tape = run(steps)
    return {
        "microseconds_per_step": 1e6 * (time.perf_counter() - start) / steps,
        "tape_megabytes": tape.peak_bytes / MEGABYTE,
        "process_growth_megabytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / MEGABYTE,
        "gradient": speed.grad.to_numpy(),
    }


def in_own_process(steps: int, limit: int | None) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(differentiate, steps, limit).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--steps", type=int, default=20_000, help="an unlimited tape takes 0.27 MB for each")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.steps < 10 or arguments.rounds < 1:
        parser.error("--steps must be at least 10 and --rounds at least 1")

    cases = {
        "no limit, a tenth of the steps": (arguments.steps // 10, None),
        "no limit": (arguments.steps, None),
        f"limit of {LIMIT // MEGABYTE} MB": (arguments.steps, LIMIT),
    }
    rounds = [{name: in_own_process(*case) for name, case in cases.items()} for _ in range(arguments.rounds)]
    _, whole, limited = (run["gradient"] for run in rounds[0].values())
    difference = float(np.linalg.norm(limited - whole) / np.linalg.norm(whole))
    if not difference < 1e-3:
        sys.exit(f"error: the gradients with and without the limit differ by {difference:.1e} of their norm")

    columns = ("microseconds_per_step", "tape_megabytes", "process_growth_megabytes")
    rows = {name: {key: statistics.median(run[name][key] for run in rounds) for key in columns} for name in cases}
    print(f"\nWave, {SIZE} x {SIZE}, {arguments.steps} steps in place; the gradients differ by {difference:.1e}")
    print(f"{'':32}{'us per step':>12}{'/ no limit':>12}{'tape MB':>10}{'process growth MB':>19}")
    for name, row in rows.items():
        per_step, tape, growth = row.values()
        print(f"{name:32}{per_step:12.1f}{per_step / rows['no limit'][columns[0]]:12.2f}{tape:10.0f}{growth:19.0f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"steps": arguments.steps, "cases": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
