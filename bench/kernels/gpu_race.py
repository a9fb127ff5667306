"""Runs implementations of one cloth against each other on a GPU.

Time on a GPU is scarce, so a contestant that fails, hangs or is wrong drops out, and the others go on.
"""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloth
import numpy as np
from race import TOLERANCE, Contestant, Worker, WorkerError, start

# For a first step, which compiles, and for a later one.
FIRST_PATIENCE, PATIENCE = 60, 20
# Pullback makes its graphs once it has seen a sequence repeat.
WARM_UPS = 2


def checked_values(problem: str, name: str, folder: Path) -> list[float]:
    """The loss and gradients of the last step."""
    with np.load(folder / "results.npz") as arrays:
        values = [float(array) for array in arrays.values()]
    if values and not np.allclose(values, cloth.EXPECTED[problem], rtol=TOLERANCE, atol=0):
        raise WorkerError(f"{name} on {problem} gave {values} and not {list(cloth.EXPECTED[problem])}")
    return values


def race(problem: str, contestants: dict[str, Contestant], threads: int, rounds: int) -> dict[str, dict[str, Any]]:
    """A row for each contestant: its times, or why it `failed`."""
    rows: dict[str, dict[str, Any]] = {}
    workers: dict[str, Worker] = {}

    @contextlib.contextmanager
    def dropping_out(name: str) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            rows[name] = {"failed": str(error)}
            workers.pop(name).kill()

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        # One at a time, so that each has the machine to itself while it compiles.
        for name, contestant in contestants.items():
            folder = Path(scratch, name)
            folder.mkdir()
            workers[name] = stack.enter_context(start(problem, contestant, threads, folder))
            # One that hung as it ended would hold up the next problem.
            stack.callback(workers[name].kill)
            with dropping_out(name):
                rows[name] = {"cold_seconds": workers[name].reply(FIRST_PATIENCE)["seconds"], "seconds": []}
                checked_values(problem, name, folder)
        for count in range(WARM_UPS + rounds):
            for name, worker in list(workers.items()):
                with dropping_out(name):
                    seconds = worker.step(PATIENCE)["seconds"]
                    rows[name]["values"] = checked_values(problem, name, Path(scratch, name))
                    if count >= WARM_UPS:
                        rows[name]["seconds"].append(seconds)
    for name in workers:
        rows[name]["median_seconds"] = statistics.median(rows[name]["seconds"])
    return rows
