"""Shows how the time to compile a kernel grows with its size.

For each family of kernels, at sizes that double, it takes the CPU time of the first call and of the first taped call,
with the disk cache off. The exponent is that of the size in the sum of the two: 1 is linear, and 2 quadratic.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import pullback.taichi as ti

ROWS = 40
Kernel = Callable[[], object]
# Takes the size, and the fields x[ROWS, size], order[ROWS, size] and y[ROWS].
Family = Callable[[int, Any, Any, Any], Kernel]


def arithmetic(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            value, step = x[i, 0], x[i, 1]
            for _ in ti.static(range(4 * size)):
                value = value * step + 0.25
            y[i] = value

    return kernel


def loads(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            total = 0.0
            for k in ti.static(range(size)):
                total += x[i, k] ** 2
            y[i] = total

    return kernel


def in_place(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            for k in ti.static(range(size)):
                y[i] = y[i] * x[i, k] + 0.25

    return kernel


def running_product(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            for k in ti.static(range(1, size)):
                x[i, k] = x[i, k] * x[i, k - 1]
            y[i] = x[i, size - 1]

    return kernel


def branches(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            value = 1.0
            for k in ti.static(range(size)):
                if order[i, k] % 2 == 0:
                    value *= x[i, k]
            y[i] = value

    return kernel


def early_breaks(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            value = 1.0
            for k in ti.static(range(size // 2)):
                if order[i, k] == 1:
                    break
                value *= x[i, k]
            y[i] = value

    return kernel


def early_returns(size: int, x: Any, order: Any, y: Any) -> Kernel:
    @ti.func
    def search(i):
        for k in ti.static(range(size // 2)):
            if order[i, k] == 1:
                return x[i, k] ** 2
        return 0.0

    def kernel():
        for i in y:
            y[i] = search(i)

    return kernel


def gathers(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            total = 0.0
            for k in ti.static(range(size)):
                total += x[i, order[i, k]] ** 2
            y[i] = total

    return kernel


def scatters(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            for k in ti.static(range(size)):
                y[order[i, k]] += x[i, k] ** 2

    return kernel


def inner_loops(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            value = 1.0
            for k in ti.static(range(size // 2)):
                for _ in range(order[i, k] + 2):
                    value *= x[i, k]
            y[i] = value

    return kernel


def carried_values(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for i in y:
            values = ti.Vector([x[i, k] for k in ti.static(range(size // 2))])
            for _ in range(order[i, 0] + 2):
                values *= values
            y[i] = values.sum()

    return kernel


def top_level_loops(size: int, x: Any, order: Any, y: Any) -> Kernel:
    def kernel():
        for k in ti.static(range(size // 4)):
            for i in y:
                y[i] += x[i, k] ** 2

    return kernel


def fields(size: int, x: Any, order: Any, y: Any) -> Kernel:
    inputs = [ti.field(float, ROWS, needs_grad=True) for _ in range(size)]

    def kernel():
        for i in y:
            for k in ti.static(range(size)):
                y[i] += inputs[k][i] ** 2

    return kernel


def inlining(size: int, x: Any, order: Any, y: Any) -> Kernel:
    @ti.func
    def repeat(value, times: ti.template()):
        if ti.static(times == 1):
            return ti.tanh(value)
        return repeat(repeat(value, times // 2), times - times // 2)

    def kernel():
        for i in y:
            y[i] = repeat(x[i, 0], size)

    return kernel


def matrix_product(size: int, x: Any, order: Any, y: Any) -> Kernel:
    matrices = ti.Matrix.field(size // 8, 8, float, ROWS, needs_grad=True)

    def kernel():
        for i in y:
            y[i] = (matrices[i].transpose() @ matrices[i]).sum()

    return kernel


FAMILIES: dict[str, Family] = {
    family.__name__: family
    for family in (
        *(arithmetic, loads, in_place, running_product, branches, early_breaks, early_returns, gathers, scatters),
        *(inner_loops, carried_values, top_level_loops, fields, inlining, matrix_product),
    )
}


def measure(family: Family, size: int) -> tuple[float, float]:
    """The CPU seconds of the first call, and of the first taped call with its backward pass."""
    ti.init(offline_cache=False, cpu_max_num_threads=1)
    x, y, loss = (ti.field(float, shape, needs_grad=True) for shape in ((ROWS, size), ROWS, ()))
    kernel = ti.kernel(family(size, x, ti.field(int, (ROWS, size)), y))

    @ti.kernel
    def add_up():
        for i in y:
            loss[None] += y[i]

    start = time.process_time()
    kernel()
    called = time.process_time()
    with ti.ad.Tape(loss):
        kernel()
        add_up()
    return called - start, time.process_time() - called


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 400, 800, 1600], help="two or more, from 8 up")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family {min(unknown)}")
    if len(set(options.sizes)) < 2 or min(options.sizes) < 8:
        parser.error(f"--sizes is {options.sizes} but must be two or more different sizes, each at least 8")

    print(f"{'first + taped, s':18}{''.join(f'{size:>15}' for size in options.sizes)}  exponent")
    for name in options.families:
        times = [measure(FAMILIES[name], size) for size in options.sizes]
        fit = statistics.linear_regression(list(map(math.log, options.sizes)), [math.log(sum(pair)) for pair in times])
        cells = "".join(f"{f'{first:.2f} + {taped:.2f}':>15}" for first, taped in times)
        print(f"{name:18}{cells}{fit.slope:10.2f}", flush=True)


if __name__ == "__main__":
    main()
