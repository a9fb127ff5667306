"""One problem on one implementation: `worker.py PROBLEM MODULE VARIANT DEVICE THREADS RESULTS`.

It makes one step and saves the loss and gradients in the file RESULTS. Then, and after a further step for each line of
its input, it prints the step's seconds and its own peak memory. A step ends by reading its results on the host, which
waits for a GPU.
"""

import importlib
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloth
import driver
import numpy as np

LAUNCHES = 10_000

# A step, and what gives its results from what it returned.
Model = tuple[Callable[[], Any], Callable[[Any], list[Any]]]


def empty_launches(ti: Any) -> Model:
    @ti.kernel
    def nothing():
        pass

    def step() -> None:
        for _ in range(LAUNCHES):
            nothing()

    return step, lambda _: []


def build(problem: str, module: str, variant: str, device: str, threads: int) -> Model:
    traits = variant.split()
    if module == "copy":
        return driver.copy_model(driver.REHEARSAL_BYTES if problem == "tiny_cloth" else driver.COPY_BYTES), lambda _: []
    if module == "jax":
        return cloth.jax_model(cloth.PROBLEMS[problem], "recompute" in traits, 8 if "unrolled" in traits else 1), list
    if module == "warp":
        return cloth.warp_model(cloth.PROBLEMS[problem], device), list
    ti = sys.modules["taichi"] = importlib.import_module(module)
    options = {"deterministic": True} if "deterministic" in traits else {}
    ti.init(arch=getattr(ti, device), enable_fallback=False, cpu_max_num_threads=threads, **options)
    if problem in cloth.PROBLEMS:
        return cloth.kernel_model(ti, cloth.PROBLEMS[problem], tuned="plain" not in traits), list
    if problem == "launch":
        return empty_launches(ti)
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/simulators"))
    simulator = importlib.import_module(problem).make()
    return simulator.step, lambda loss: [loss, *(field.grad.to_numpy() for field in simulator.parameters)]


def main(problem: str, module: str, variant: str, device: str, threads: str, results: str) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(threads)])
    # The peers greet on standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.filterwarnings("ignore", module="quadrants")
    step, results_of = build(problem, module, variant, device, int(threads))
    for count in range(sys.maxsize):
        start = time.perf_counter()
        returned = step()
        seconds = (time.perf_counter() - start) / (LAUNCHES if problem == "launch" else 1)
        # On a GPU, later steps replay graphs, which can go wrong in ways of their own.
        if count == 0 or device != "cpu":
            np.savez(results, *results_of(returned))
        # Unlike getrusage, this does not count the parent's memory.
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), file=replies, flush=True)
        if not sys.stdin.readline():
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
