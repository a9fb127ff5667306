"""Times the reverse of kernels that decompose a matrix, where its singular values are apart and near rest."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback
import pullback.taichi as ti

COUNT = 16384


@ti.func
def corotated_stress(f: Any) -> Any:
    return (f - ti.polar_decompose(f)[0]) @ f.transpose()


@ti.func
def hencky_energy(f: Any) -> Any:
    s = ti.svd(f)[1]
    return ti.Matrix.diag(f.n, ti.log(ti.Vector([s[k, k] for k in range(f.n)])).norm_sqr())


@ti.func
def hencky_strain(f: Any) -> Any:
    u, s, _ = ti.svd(f)
    for k in ti.static(range(f.n)):
        s[k, k] = ti.log(s[k, k])
    return u @ s @ u.transpose()


def nanoseconds(function: Callable[[Any], Any], n: int, strain: float) -> float:
    ti.init()
    matrices, results = (ti.Matrix.field(n, n, float, COUNT, needs_grad=True) for _ in range(2))
    matrices.from_numpy(np.eye(n) + np.random.default_rng(0).uniform(-strain, strain, (COUNT, n, n)))

    @ti.kernel
    def apply() -> None:
        for i in matrices:
            results[i] = function(matrices[i])

    times = []
    for _ in range(10):
        results.grad.fill(1)
        start = time.process_time()
        apply.grad()
        times.append(time.process_time() - start)
    return min(times) / COUNT * 1e9


def main() -> None:
    pullback.set_thread_count(1)
    for function in (corotated_stress, hencky_energy, hencky_strain):
        for n in (2, 3):
            apart, at_rest = (nanoseconds(function, n, strain) for strain in (0.2, 1e-5))
            print(f"{function.__name__}, {n} x {n}: {apart:.0f} ns apart, {at_rest:.0f} ns near rest")


if __name__ == "__main__":
    main()
