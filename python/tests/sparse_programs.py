"""Random sequences of steps on a sparse grid, and the same steps on dense arrays with masks."""

import dataclasses
import itertools

import numpy as np
import torch

import pullback.taichi as ti

SIZE, MARGIN = 24, 2
# Each divides the grid into cells of the sizes that follow the kinds.
TREES = [
    [("pointer", 4), ("dense", 1)],
    [("pointer", 12), ("pointer", 3), ("dense", 1)],
    [("pointer", 8), ("bitmasked", 1)],
    [("dense", 6), ("pointer", 2), ("dense", 1)],
    [("bitmasked", 4), ("dense", 1)],
    [("bitmasked", 8), ("pointer", 4), ("bitmasked", 2), ("dense", 1)],
    [("pointer", 1)],
]
STEPS = ["splat", "splat", "bend", "blur", "grow", "gather", "gather", "drop", "clear", "poke", "measure"]


def draw_steps(seed, count=14):
    """Each has a point of the grid, for those that need one."""
    random = np.random.default_rng(seed)
    names = ["splat", *random.choice(STEPS, count), "gather", "measure"]
    return [(name, tuple(int(each) for each in random.integers(MARGIN, SIZE - MARGIN, 2))) for name in names]


def particles(seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, 5)


def offset_of(p):
    return (p * 2) % 3 - 1, p % 3 - 1


@ti.data_oriented
class Grid:
    def __init__(self, tree, first=0):
        self.first = first
        self.u, self.v = ti.field(float, needs_grad=True), ti.Vector.field(2, float, needs_grad=True)
        node, outer, self.nodes = ti.root, SIZE, []
        for kind, cell in tree:
            node, outer = getattr(node, kind)(ti.ij, outer // cell), cell
            if kind != "dense":
                self.nodes.append((node, cell))
        node.place(self.u, self.v, offset=(first, first))
        self.top, self.top_cell = self.nodes[0]
        self.weight = ti.field(float, 5, needs_grad=True)
        self.loss = ti.field(float, (), needs_grad=True)

    @ti.func
    def is_inner(self, cell):
        return all(cell - self.first >= 1) and all(cell - self.first < SIZE - 1)

    @ti.kernel
    def splat(self, i: int, j: int):
        for p in self.weight:
            centre = ti.Vector([i + (p * 2) % 3 - 1, j + p % 3 - 1]) + self.first
            for a, b in ti.static(ti.ndrange((-1, 2), (-1, 2))):
                self.u[centre + ti.Vector([a, b])] += self.weight[p] * (0.3 + 0.1 * a - 0.05 * b)

    @ti.kernel
    def bend(self, i: int, j: int):
        for cell in ti.grouped(self.u):
            self.u[cell] = ti.sin(self.u[cell] + self.v[cell].x) + 0.1 * self.weight[0]

    @ti.kernel
    def blur(self, i: int, j: int):
        for a, b in self.u:
            if self.is_inner(ti.Vector([a, b])):
                self.v[a, b] = [self.u[a - 1, b] * self.u[a, b] + self.u[a + 1, b], self.u[a, b + 1]]

    @ti.kernel
    def grow(self, i: int, j: int):
        for a, b in self.u:
            if self.is_inner(ti.Vector([a, b])):
                self.v[a + 1, b - 1].y += 0.5 * self.u[a, b] + 0.1

    @ti.kernel
    def gather(self, i: int, j: int):
        for p in self.weight:
            centre = ti.Vector([i + (p * 2) % 3 - 1, j + p % 3 - 1]) + self.first
            total = 0.0
            for a, b in ti.static(ti.ndrange((-1, 2), (-1, 2))):
                total += self.u[centre + ti.Vector([a, b])] + self.v[centre + ti.Vector([a, b])].y
            self.weight[p] += 0.1 * ti.cos(total)

    @ti.kernel
    def drop(self, i: int, j: int):
        ti.deactivate(self.top, [i // self.top_cell, j // self.top_cell])

    def clear(self, i, j):
        self.top.deactivate_all()

    def poke(self, i, j):
        self.u[i + self.first, j + self.first] = 2 * self.weight[1]

    @ti.kernel
    def measure(self, i: int, j: int):
        for cell in ti.grouped(self.v):
            self.loss[None] += 0.1 * (self.u[cell] * self.v[cell].sum() + self.u[cell] ** 2 + self.weight[2])
        for p in self.weight:
            self.loss[None] += self.weight[p] ** 2

    @ti.kernel
    def find_active(self, mask: ti.types.ndarray()):
        for cell in ti.grouped(self.u):
            mask[cell - self.first] += 1

    def mask(self):
        mask = np.zeros((SIZE, SIZE), np.int32)
        self.find_active(mask)
        return mask

    def run(self, steps):
        for name, point in steps:
            getattr(self, name)(*point)


@dataclasses.dataclass
class Dense:
    """In PyTorch, which gives the derivatives."""

    tree: list
    weight: torch.Tensor

    def __post_init__(self):
        cells = [cell for kind, cell in self.tree if kind != "dense"]
        self.top_cell, self.cell = cells[0], cells[-1]
        self.u, self.v = (torch.zeros(SIZE, SIZE, *shape, dtype=torch.float64) for shape in [(), (2,)])
        self.active = torch.zeros(SIZE, SIZE, dtype=torch.bool)
        self.inner = torch.zeros_like(self.active)
        self.inner[1:-1, 1:-1] = True
        self.loss = 0

    def _block(self, i, j, cell):
        return slice(i // cell * cell, i // cell * cell + cell), slice(j // cell * cell, j // cell * cell + cell)

    def _stencil(self, p, i, j):
        di, dj = offset_of(p)
        return [(a, b, i + di + a, j + dj + b) for a, b in itertools.product((-1, 0, 1), repeat=2)]

    def splat(self, i, j):
        for p in range(5):
            for a, b, x, y in self._stencil(p, i, j):
                self.u[x, y] += self.weight[p] * (0.3 + 0.1 * a - 0.05 * b)
                self.active[self._block(x, y, self.cell)] = True

    def bend(self, i, j):
        self.u = torch.where(self.active, torch.sin(self.u + self.v[..., 0]) + 0.1 * self.weight[0], self.u)

    def blur(self, i, j):
        u = self.u
        new = torch.stack([u.roll(1, 0) * u + u.roll(-1, 0), u.roll(-1, 1)], -1)
        self.v = torch.where((self.active & self.inner)[..., None], new, self.v)

    def grow(self, i, j):
        sources = self.active & self.inner
        self.v[..., 1] += torch.where(sources, 0.5 * self.u + 0.1, 0).roll((1, -1), (0, 1))
        for a, b in sources.nonzero().tolist():
            self.active[self._block(a + 1, b - 1, self.cell)] = True

    def gather(self, i, j):
        totals = [sum(self.u[x, y] + self.v[x, y, 1] for _, _, x, y in self._stencil(p, i, j)) for p in range(5)]
        self.weight = self.weight + 0.1 * torch.cos(torch.stack(totals))

    def _empty(self, where):
        self.u[where], self.v[where], self.active[where] = 0, 0, False

    def drop(self, i, j):
        self._empty(self._block(i, j, self.top_cell))

    def clear(self, i, j):
        self._empty(...)

    def poke(self, i, j):
        self.u[i, j] = 2 * self.weight[1]
        self.active[self._block(i, j, self.cell)] = True

    def measure(self, i, j):
        terms = self.u * self.v.sum(-1) + self.u**2 + self.weight[2]
        self.loss = self.loss + 0.1 * terms[self.active].sum() + (self.weight**2).sum()

    def run(self, steps):
        for name, point in steps:
            self.u, self.v, self.active = self.u.clone(), self.v.clone(), self.active.clone()
            getattr(self, name)(*point)
        return self.loss
