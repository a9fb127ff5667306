"""Times the material point method on a sparse grid against Taichi, and its backward pass against its forward pass.

Both run this file's kernels, each in a process of its own and on the tree that suits it best. They take turns.
"""

import argparse
import importlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

CELLS, PARTICLES, STEPS = 512, 100_000, 20
DROPS, PARTICLES_PER_CELL = 5, 8
DX, DT, GRAVITY, STIFFNESS = 1 / CELLS, 4e-5, 9.8, 400.0
# The lengths of the pointer nodes, and last that of the dense block.
TREES = ["64,8", "128,4", "8,8,8", "16,8,4"]


def drops(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Spinning balls of liquid, far apart, whose particles are in no order."""
    random = np.random.default_rng(0)
    radius = DX * (3 * count / DROPS / PARTICLES_PER_CELL / 4 / np.pi) ** (1 / 3)
    directions = random.normal(size=(count, 3))
    offsets = directions * (radius * random.random(count) ** (1 / 3) / np.linalg.norm(directions, axis=1))[:, None]
    centres = random.uniform(0.2, 0.8, (DROPS, 3))[random.integers(DROPS, size=count)]
    velocities = 4 * (0.5 - centres) + 30 * np.cross([0, 1, 0], offsets)
    return (centres + offsets).astype(np.float32), velocities.astype(np.float32)


def make(ti: Any, tree: list[int], count: int, differentiates: bool) -> Callable[[], list[float]]:
    """Gives a run, which gives its seconds and a number to compare."""
    position, velocity = (ti.Vector.field(3, float, count, needs_grad=differentiates) for _ in range(2))
    slope = ti.Matrix.field(3, 3, float, count, needs_grad=differentiates)
    volume = ti.field(float, count, needs_grad=differentiates)
    loss = ti.field(float, (), needs_grad=differentiates)
    grid_velocity = ti.Vector.field(3, float, needs_grad=differentiates)
    grid_mass = ti.field(float, needs_grad=differentiates)
    nodes = list(itertools.accumulate(tree[:-1], lambda node, length: node.pointer(ti.ijk, length), initial=ti.root))
    nodes[-1].dense(ti.ijk, tree[-1]).place(grid_velocity, grid_mass)
    start = drops(count)

    @ti.kernel
    def particles_to_grid():
        for p in position:
            base = int(position[p] / DX - 0.5)
            within = position[p] / DX - base
            weights = [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]
            affine = slope[p] - ti.Matrix.diag(3, DT * 4 * STIFFNESS * (volume[p] - 1) / DX**2)
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                offset = ti.Vector([i, j, k])
                weight = weights[i].x * weights[j].y * weights[k].z
                grid_velocity[base + offset] += weight * (velocity[p] + affine @ (offset - within) * DX)
                grid_mass[base + offset] += weight

    @ti.kernel
    def update_grid():
        for cell in ti.grouped(grid_mass):
            if grid_mass[cell] > 0:
                v = grid_velocity[cell] / grid_mass[cell] - ti.Vector([0, DT * GRAVITY, 0])
                grid_velocity[cell] = ti.select(((cell < 3) & (v < 0)) | ((cell > CELLS - 4) & (v > 0)), 0, v)

    @ti.kernel
    def grid_to_particles():
        for p in position:
            base = int(position[p] / DX - 0.5)
            within = position[p] / DX - base
            weights = [0.5 * (1.5 - within) ** 2, 0.75 - (within - 1) ** 2, 0.5 * (within - 0.5) ** 2]
            v, spin = ti.Vector.zero(float, 3), ti.Matrix.zero(float, 3, 3)
            for i, j, k in ti.static(ti.ndrange(3, 3, 3)):
                offset = ti.Vector([i, j, k])
                share = weights[i].x * weights[j].y * weights[k].z * grid_velocity[base + offset]
                v += share
                spin += 4 / DX * share.outer_product(offset - within)
            velocity[p], slope[p] = v, spin
            position[p] += DT * v
            volume[p] *= 1 + DT * spin.trace()

    @ti.kernel
    def measure():
        for p in position:
            loss[None] += (velocity[p].norm_sqr() + position[p].y) / count

    def forward() -> float:
        began = time.perf_counter()
        for _ in range(STEPS):
            nodes[1].deactivate_all()
            particles_to_grid()
            update_grid()
            grid_to_particles()
        measure()
        ti.sync()
        return time.perf_counter() - began

    def run() -> list[float]:
        position.from_numpy(start[0])
        velocity.from_numpy(start[1])
        slope.fill(0)
        volume.fill(1)
        loss[None] = 0
        if not differentiates:
            return [forward(), loss[None]]
        began = time.perf_counter()
        with ti.ad.Tape(loss):
            forward()
        return [time.perf_counter() - began, loss[None]]

    return run


def serve(module: str, tree: str, count: int, differentiates: bool) -> None:
    """Makes a run for each line of the input."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ti = importlib.import_module(module)
    ti.init(arch=ti.cpu)
    run = make(ti, [int(length) for length in tree.split(",")], count, differentiates)
    for _ in sys.stdin:
        seconds, loss = run()
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps({"seconds": seconds, "loss": loss, "peak_bytes": peak}), file=replies, flush=True)


def race(contestants: list[tuple[str, str, bool]], count: int, rounds: int) -> list[dict[str, Any]]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve", json.dumps([*each[:2], count, each[2]])], text=True, **pipes
        )
        for each in contestants
    ]

    def ask(worker: Any) -> dict[str, float]:
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline() or sys.exit(f"error: {' '.join(worker.args[1:])} failed"))

    # The first round compiles.
    replies = [[ask(worker) for worker in workers] for _ in range(rounds + 1)][1:]
    for worker in workers:
        worker.communicate()
    return [
        {"module": module, "tree": tree, "backward": backward, **runs[-1]}
        | {"seconds": statistics.median(run["seconds"] for run in runs)}
        for (module, tree, backward), runs in zip(contestants, zip(*replies, strict=True), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--particles", type=int, default=PARTICLES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trees", nargs="+", default=TREES, metavar="LENGTHS", help="such as 64,8")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(*json.loads(arguments.serve))
    if arguments.rounds < 1 or arguments.particles < 1:
        parser.error("--rounds and --particles must be at least 1")

    kinds = [("taichi", False), ("pullback.taichi", False), ("pullback.taichi", True)]
    contestants = [(module, tree, backward) for module, backward in kinds for tree in arguments.trees]
    rows = race(contestants, arguments.particles, arguments.rounds)
    print(f"{'':34}{'tree':>8}{'seconds':>10}{'peak MB':>10}")
    for row in rows:
        name = row["module"] + (", with backward" if row["backward"] else "")
        print(f"{name:34}{row['tree']:>8}{row['seconds']:10.3f}{row['peak_bytes'] / 1e6:10.0f}")
    if not np.allclose([row["loss"] for row in rows], rows[0]["loss"], rtol=1e-3):
        sys.exit(f"error: the losses differ: {[row['loss'] for row in rows]}")
    theirs, ours, both = (
        min((row for row in rows if (row["module"], row["backward"]) == kind), key=lambda row: row["seconds"])
        for kind in kinds
    )
    print(f"Speed over Taichi: {theirs['seconds'] / ours['seconds']:.2f}")
    print(f"Memory over Taichi: {ours['peak_bytes'] / theirs['peak_bytes']:.2f}")
    print(f"Forward and backward over forward: {both['seconds'] / ours['seconds']:.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "results": rows}, indent=2) + "\n")
    return None


if __name__ == "__main__":
    main()
