"""Times kernels that were compiled for all shapes against the same kernels compiled for one.

The code for all shapes should take at most 10% longer. The two take turns on the same arrays, on one thread.
"""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pullback.taichi as ti

TARGET = 1.1
Array: Any = ti.types.ndarray()
Points: Any = ti.types.ndarray(dtype=ti.math.vec3, ndim=1)


def scale(x: Array, y: Array) -> None:
    for i in x:
        y[i] = 2 * x[i] * x[i] + 1


def soften(x: Array, y: Array) -> None:
    for i in x:
        y[i] = ti.tanh(x[i]) / x.shape[0]


def gather(x: Array, y: Array, index: Array) -> None:
    for i in y:
        y[i] = x[index[i]] * x[i]


def ring(x: Array, y: Array) -> None:
    n = x.shape[0]
    for i in range(n):
        y[i] = (x[(i + 1) % n] - x[(i - 1) % n]) ** 2


def pairs(x: Array, y: Array) -> None:
    for i in x:
        total = 0.0
        for j in range(x.shape[0]):
            total += 1 / (1 + (x[i] - x[j]) ** 2)
        y[i] = total


def stencil(x: Array, y: Array) -> None:
    for i, j in ti.ndrange((1, x.shape[0] - 1), (1, x.shape[1] - 1)):
        y[i, j] = x[i, j] * (x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1] - 4 * x[i, j])


def image(x: Array, y: Array) -> None:
    for i, j in x:
        y[i, j] = 2 * x[i, j] * x[i, j] + 1


def vectors(x: Points, y: Points) -> None:
    for i in x:
        y[i] = x[i].normalized(1e-3)


def columns(x: Array, y: Array) -> None:
    for i in range(x.shape[0]):
        y[i, 0] = x[i, 0] * x[i, 1] + x[i, 2]


def splat(x: Points, y: Array) -> None:
    for p in x:
        corner = int(x[p].xy * 60)
        for i, j in ti.static(ti.ndrange(3, 3)):
            y[corner[0] + i, corner[1] + j] += x[p].z * (x[p].x + i) * (x[p].y + j)


@dataclasses.dataclass
class Problem:
    function: Callable[..., None]
    shape: tuple[int, ...]
    element: Any = ti.f32

    def arrays(self, extra: int) -> list[Any]:
        """Each long axis is longer by `extra`."""
        shape = tuple(length + extra if length > 64 else length for length in self.shape)
        random = np.random.default_rng(0)
        x = ti.ndarray(self.element, shape, needs_grad=True)
        x.from_numpy(random.random(x.to_numpy().shape))
        y = ti.ndarray(*((ti.f32, (64, 64)) if self.function is splat else (self.element, shape)), needs_grad=True)
        if self.function is not gather:
            return [x, y]
        index = ti.ndarray(ti.i32, shape)
        index.from_numpy(random.permutation(shape[0]))
        return [x, y, index]


# Code for one shape gains most where rows are a whole number of vectors, and the data stay in the cache.
PROBLEMS = [
    *(Problem(function, (length,)) for function in (scale, soften, gather, ring) for length in (50_003, 65_536)),
    Problem(scale, (4_000_000,)),
    Problem(pairs, (1001,)),
    *(Problem(stencil, shape) for shape in ((250, 258), (301, 203), (2000, 2000))),
    *(Problem(image, shape) for shape in ((256, 256), (301, 203), (601, 100), (5000, 12), (20_001, 3))),
    *(Problem(vectors, (length,), ti.math.vec3) for length in (20_003, 16_384)),
    Problem(columns, (20_003, 3)),
    Problem(splat, (20_003,), ti.math.vec3),
]


def best_seconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    best = [float("inf")] * len(calls)
    for call in calls:
        call()
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for k, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[k] = min(best[k], time.perf_counter() - start)
    return best


def compare(problem: Problem, seconds: float) -> dict[str, list[float]]:
    """Gives the times of the code for one shape and of that for all, in each direction."""
    kernels = ti.kernel(problem.function), ti.kernel(problem.function)
    for extra in (1, 2):
        kernels[1](*problem.arrays(extra))
    arrays = problem.arrays(0)
    return {
        "forward": best_seconds([functools.partial(kernel, *arrays) for kernel in kernels], seconds),
        "backward": best_seconds([functools.partial(kernel.grad, *arrays) for kernel in kernels], seconds),
    }


def call_seconds(seconds: float) -> list[float]:
    """Of a call on small NumPy arrays: with the first shape again, and with a new length each time."""
    kernel, count = ti.kernel(soften), 100
    x, y = np.ones((2, count + 1), np.float32)
    same, new = [(x[:1], y[:1])] * count, [(x[:n], y[:n]) for n in range(2, count + 2)]

    def call_all(arguments: list[Any]) -> None:
        for pair in arguments:
            kernel(*pair)

    return [total / count for total in best_seconds([lambda: call_all(same), lambda: call_all(new)], seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--filter", default="", metavar="TEXT", help="only the kernels whose names contain this")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each comparison")
    arguments = parser.parse_args()
    if not arguments.seconds > 0:
        parser.error("--seconds must be positive")
    ti.init(arch=ti.cpu, cpu_max_num_threads=1)
    rows = []

    def report(name: str, one: float, every: float) -> None:
        verdict = "" if every <= TARGET * one else f"  above {TARGET:g}"
        print(f"{name:40}{1e6 * one:14.1f}{1e6 * every:14.1f}{every / one:8.2f}{verdict}", flush=True)
        rows.append({"name": name, "one_shape_seconds": one, "all_shapes_seconds": every, "ratio": every / one})

    print(f"{'':40}{'one shape us':>14}{'all shapes us':>14}{'ratio':>8}")
    for problem in PROBLEMS:
        if arguments.filter in problem.function.__name__:
            for direction, times in compare(problem, arguments.seconds).items():
                report(f"{problem.function.__name__} {'x'.join(map(str, problem.shape))} {direction}", *times)
    report("a call with a new length", *call_seconds(arguments.seconds))
    if arguments.json:
        arguments.json.write_text(json.dumps({"version": 1, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
