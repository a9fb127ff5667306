"""Times forces from `ti.ad.grad` of an energy against the same forces written by hand."""

import argparse
import itertools
import time
from collections.abc import Callable

import numpy as np

import pullback.taichi as ti

STIFFNESS, MU, LAMBDA = 100.0, 3.0, 5.0
NEIGHBOURS = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]

# The kernel with forces by hand, the one with forces from the energy, and the field that they add to.
Problem = tuple[Callable[[], None], Callable[[], None], ti.Field]


def lattice(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Points in space, one apart, and the same after a disturbance."""
    rest = np.indices((*shape, 1)[:3]).reshape(3, -1).T.astype(np.float32)
    return rest, rest + np.random.default_rng(0).uniform(-0.1, 0.1, rest.shape).astype(np.float32)


def field_of(values: np.ndarray, axes: int = 1) -> ti.Field:
    dtype = ti.f32 if values.dtype.kind == "f" else ti.i32
    shape, element = values.shape[:axes], values.shape[axes:]
    field = [ti.field, ti.Vector.field, ti.Matrix.field][len(element)](*element, dtype, shape)
    field.from_numpy(values)
    return field


@ti.func
def spring_energy(d, rest):
    return 0.5 * STIFFNESS * (d.norm() - rest) ** 2


@ti.func
def spring_gradient(d, rest):
    return STIFFNESS * (1 - rest / d.norm()) * d


def springs() -> Problem:
    """A list of springs, each of which adds to both its ends."""
    rest, moved = lattice((128, 128))
    numbers = np.arange(len(rest)).reshape(128, 128)
    sides = [numbers[1:, :-1], numbers[:-1, 1:], numbers[1:, 1:]]
    pairs = np.concatenate([np.stack([numbers[:-1, :-1].ravel(), side.ravel()], 1) for side in sides])
    x, force, ends = field_of(moved), field_of(0 * moved), field_of(pairs)
    lengths = field_of(np.linalg.norm(rest[pairs[:, 0]] - rest[pairs[:, 1]], axis=1))

    @ti.kernel
    def add(gradient: ti.template()):
        for s in ends:
            a, b = ends[s]
            g = gradient(x[a] - x[b], lengths[s])
            force[a] -= g
            force[b] += g

    derived = ti.ad.grad(spring_energy)
    return lambda: add(spring_gradient), lambda: add(derived), force


def cloth() -> Problem:
    """Each point of a grid sums its own springs in a run-time loop, which is inside the energy."""
    n = 128
    moved = lattice((n, n))[1].reshape(n, n, 3)
    x, force = field_of(moved, 2), field_of(0 * moved, 2)
    steps, lengths = field_of(np.array(NEIGHBOURS)), field_of(np.linalg.norm(NEIGHBOURS, axis=1))

    @ti.func
    def total(term: ti.template(), zero, p, at):
        for k in range(steps.shape[0]):
            other = at + steps[k]
            if (other >= 0).all() and (other < n).all():
                zero += term(p - x[other], lengths[k])
        return zero

    @ti.kernel
    def by_hand():
        for at in ti.grouped(x):
            force[at] -= total(spring_gradient, ti.Vector.zero(float, 3), x[at], at)

    @ti.kernel
    def from_energy():
        for at in ti.grouped(x):
            force[at] -= ti.ad.grad(total, 2)(spring_energy, 0.0, x[at], at)

    return by_hand, from_energy, force


@ti.func
def stvk_energy(f):
    strain = 0.5 * (f.transpose() @ f - ti.Matrix.identity(float, 3))
    return MU * (strain * strain).sum() + 0.5 * LAMBDA * strain.trace() ** 2


@ti.func
def stvk_stress(f):
    strain = 0.5 * (f.transpose() @ f - ti.Matrix.identity(float, 3))
    return f @ (2 * MU * strain + ti.Matrix.diag(3, LAMBDA * strain.trace()))


@ti.func
def neo_hookean_energy(f):
    log_volume = ti.log(f.determinant())
    return 0.5 * MU * ((f * f).sum() - 3) - MU * log_volume + 0.5 * LAMBDA * log_volume**2


@ti.func
def neo_hookean_stress(f):
    a, b, c = f[0, :], f[1, :], f[2, :]
    cofactors = ti.Matrix.rows([b.cross(c), c.cross(a), a.cross(b)])
    volume = a.dot(cofactors[0, :])
    return MU * f + (LAMBDA * ti.log(volume) - MU) / volume * cofactors


def solid(density: Callable[..., object], stress: Callable[..., object]) -> Problem:
    """Six tetrahedra to a cube. The energy is differentiated by all four corners."""
    n = 21
    rest, moved = lattice((n, n, n))
    origins = np.arange(n**3).reshape(n, n, n)[:-1, :-1, :-1].reshape(-1, 1)
    cells = np.concatenate([origins + np.cumsum([0, *path]) for path in itertools.permutations((1, n, n * n))])
    edges = (rest[cells[:, 1:]] - rest[cells[:, :1]]).transpose(0, 2, 1)
    x, force, corners = field_of(moved), field_of(0 * moved), field_of(cells)
    inverses, volumes = field_of(np.linalg.inv(edges)), field_of(np.abs(np.linalg.det(edges)) / 6)

    @ti.func
    def deformation(a, b, c, d, t):
        return ti.Matrix.cols([b - a, c - a, d - a]) @ inverses[t]

    @ti.func
    def energy(a, b, c, d, t):
        return volumes[t] * density(deformation(a, b, c, d, t))

    @ti.func
    def gradients(a, b, c, d, t):
        h = volumes[t] * stress(deformation(a, b, c, d, t)) @ inverses[t].transpose()
        return -(h[:, 0] + h[:, 1] + h[:, 2]), h[:, 0], h[:, 1], h[:, 2]

    @ti.kernel
    def add(by_corners: ti.template()):
        for t in corners:
            a, b, c, d = corners[t]
            found = by_corners(x[a], x[b], x[c], x[d], t)
            for k in ti.static(range(4)):
                force[corners[t][k]] -= found[k]

    derived = ti.ad.grad(energy, (0, 1, 2, 3))
    return lambda: add(gradients), lambda: add(derived), force


def material(density: Callable[..., object], stress: Callable[..., object]) -> Problem:
    """The stress of each particle, as in the material point method. There are no gathers to hide the arithmetic."""
    f = field_of(np.eye(3) + np.random.default_rng(0).uniform(-0.1, 0.1, (16384, 3, 3)))
    total = field_of(np.zeros((16384, 3, 3)))

    @ti.kernel
    def add(stress: ti.template()):
        for p in f:
            total[p] += stress(f[p])

    derived = ti.ad.grad(density)
    return lambda: add(stress), lambda: add(derived), total


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "springs": springs,
    "cloth": cloth,
    "stvk_elements": lambda: solid(stvk_energy, stvk_stress),
    "neo_hookean_elements": lambda: solid(neo_hookean_energy, neo_hookean_stress),
    "stvk_particles": lambda: material(stvk_energy, stvk_stress),
    "neo_hookean_particles": lambda: material(neo_hookean_energy, neo_hookean_stress),
}


def race(problem: Problem, repeats: int, clock: Callable[[], float]) -> list[float]:
    """The least seconds for a launch of each kernel, in turns, once they are found to agree."""
    *kernels, force = problem
    results = []
    for kernel in kernels:
        force.fill(0)
        kernel()
        results.append(force.to_numpy())
    np.testing.assert_allclose(results[1], results[0], rtol=0, atol=1e-4 * np.abs(results[0]).max())
    best = [np.inf, np.inf]
    for _, k in itertools.product(range(repeats), range(2)):
        start = clock()
        for _ in range(10):
            kernels[k]()
        ti.sync()
        best[k] = min(best[k], (clock() - start) / 10)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--threads", type=int, help="default: all. One thread is timed by its CPU time")
    parser.add_argument("--repeats", type=int, default=30, help="default: %(default)s")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    print("| Problem | By hand, us | From the energy, us | Ratio |\n|---|---|---|---|")
    for name in arguments.only:
        ti.init(cpu_max_num_threads=arguments.threads)
        by_hand, derived = race(PROBLEMS[name](), arguments.repeats, clock)
        print(f"| {name} | {1e6 * by_hand:.0f} | {1e6 * derived:.0f} | {derived / by_hand:.2f} |", flush=True)


if __name__ == "__main__":
    main()
