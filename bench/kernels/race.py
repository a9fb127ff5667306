"""Runs implementations of one problem against each other, each in a process of its own."""

import contextlib
import dataclasses
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Of a result's norm. They are sums of millions of f32 terms, added in different orders.
TOLERANCE = 0.01
# Long enough for one contestant's threads to stop spinning before the next starts.
SETTLING_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Contestant:
    module: str
    variant: str = ""
    # None for all.
    threads: int | None = None
    # Whether its first and cached runs are timed too.
    whole_runs: bool = False
    device: str = "cpu"
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


class WorkerError(Exception):
    pass


class Worker:
    def __init__(self, name: str, process: subprocess.Popen[str], log: Path) -> None:
        self._name, self._process, self._log = name, process, log

    def kill(self) -> None:
        self._process.kill()

    def reply(self, patience: float | None = None) -> dict[str, float]:
        if not select.select([self._process.stdout], [], [], patience)[0]:
            self.kill()
            raise WorkerError(f"{self._name} gave no result in {patience:g} s")
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise WorkerError(f"{self._name} failed:\n{self._log.read_text(errors='replace')[-3000:]}")

    def step(self, patience: float | None = None) -> dict[str, float]:
        time.sleep(SETTLING_SECONDS)
        # If it has died, its log says why.
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        return self.reply(patience)


@contextlib.contextmanager
def start(problem: str, contestant: Contestant, threads: int, folder: Path) -> Iterator[Worker]:
    """The contestant keeps its results, its output and its compiled kernels in `folder`."""
    caches = "PULLBACK_CACHE_DIR", "TI_OFFLINE_CACHE_FILE_PATH", "QD_OFFLINE_CACHE_FILE_PATH", "WARP_CACHE_PATH"
    environment = os.environ | {name: str(folder / name) for name in caches}
    environment |= {"TI_OFFLINE_CACHE": "1", "TI_SKIP_VERSION_CHECK": "ON", "JAX_PLATFORMS": contestant.device}
    environment |= contestant.environment
    command = [sys.executable, Path(__file__).with_name("worker.py"), problem, contestant.module, contestant.variant]
    command += [contestant.device, str(contestant.threads or threads), folder / "results.npz"]
    pipe = subprocess.PIPE
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True) as process,
    ):
        yield Worker(f"{folder.name} on {problem}", process, folder / "log")


def whole_run(problem: str, contestant: Contestant, threads: int, folder: Path) -> dict[str, float]:
    """A process that makes one step, from its start to its end."""
    began = time.perf_counter()
    with start(problem, contestant, threads, folder) as worker:
        peak = worker.reply()["peak_bytes"]
    return {"seconds": time.perf_counter() - began, "peak_bytes": peak}


def require_agreement(problem: str, folders: dict[str, Path]) -> None:
    results = {}
    for name, folder in folders.items():
        with np.load(folder / "results.npz") as arrays:
            results[name] = [array.astype(float) for array in arrays.values()]
    baseline = next(iter(results))
    for name, result in results.items():
        for k, (theirs, ours) in enumerate(zip(result, results[baseline], strict=True)):
            error, norm = np.linalg.norm(theirs - ours), np.linalg.norm(ours)
            if not error < TOLERANCE * norm:
                what = f"gradient {k}" if k else "the loss"
                sys.exit(f"error: on {problem}, {what} of {name} is {error:.3g} from {baseline}'s, of norm {norm:.3g}")


def race(problem: str, contestants: dict[str, Contestant], threads: int, rounds: int) -> dict[str, dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {name: {"seconds": []} for name in contestants}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folders = {name: Path(scratch, name) for name in contestants}
        for folder in folders.values():
            folder.mkdir()
        # The first of these finds an empty cache. The better of the other two counts.
        for kind in ("first_run", "cached_run", "cached_run"):
            for name, contestant in contestants.items():
                if contestant.whole_runs:
                    run = whole_run(problem, contestant, threads, folders[name])
                    rows[name][kind] = min(run, rows[name].get(kind, run), key=lambda run: run["seconds"])
        workers = {}
        for name, contestant in contestants.items():
            workers[name] = stack.enter_context(start(problem, contestant, threads, folders[name]))
            workers[name].reply()
        require_agreement(problem, folders)
        for worker in workers.values():
            worker.step()
        for _ in range(rounds):
            for name, worker in workers.items():
                reply = worker.step()
                rows[name]["seconds"].append(reply["seconds"])
                rows[name]["peak_bytes"] = reply["peak_bytes"]
    for row in rows.values():
        row["median_seconds"] = statistics.median(row["seconds"])
    return rows
