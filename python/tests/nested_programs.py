"""Programs for the tests of nested modes. Each works `m.energy` out from `m.p`, and leaves `m.p` as it is."""

import numpy as np
from support import field_of, uniform

import pullback.taichi as ti

START = uniform(4, seed=11) * 0.5 + 0.9


@ti.data_oriented
class Model:
    def __init__(self):
        self.p, self.x, self.y = field_of(START), field_of(np.zeros(4)), field_of(np.zeros(4))
        self.path = ti.Vector.field(2, float, (9, 4), needs_grad=True)
        self.sheet = ti.field(float, (3, 4), needs_grad=True)
        self.order = ti.field(int, 4)
        self.energy = field_of(0.0)

    def reset(self, p):
        self.p.from_numpy(p)
        self.order.from_numpy(np.array([2, 0, 2, 1]))
        for field in self.x, self.y, self.path, self.sheet, self.energy:
            field.fill(0)

    @ti.kernel
    def load(self):
        for i in self.x:
            self.x[i] = ti.sin(self.p[i]) * self.p[(i + 1) % 4]

    @ti.kernel
    def advance(self, dt: float):
        for i in self.x:
            self.y[i] = ti.tanh(self.x[(i + 1) % 4] * self.p[i])
        for i in self.x:
            self.x[i] += dt * self.y[i] * ti.cos(self.x[i])

    @ti.kernel
    def measure(self):
        for i in self.x:
            self.energy[None] += (i + 1) * self.x[i] ** 2 / self.p[i] + self.y[i] ** 3

    @ti.kernel
    def total(self, power: float) -> float:
        found = 0.0
        for i in self.x:
            found += (1 + self.x[i] ** 2) ** power
        return found

    @ti.kernel
    def walk(self, t: int):
        for i in range(4):
            before = self.path[t - 1, i]
            self.path[t, i] = before + ti.Vector(
                [ti.cos(before.y * self.p[i]), self.p[3 - i] / (1 + before.norm_sqr())]
            )

    @ti.kernel
    def arrive(self):
        for i in range(4):
            self.x[i] = self.path[8, i].norm() / 8

    @ti.kernel
    def loop(self):
        for i in self.x:
            product, flip, count = self.p[i], False, 1
            for j in range(i + 2):
                for _ in range(count):
                    product = ti.sin(product) * self.p[j % 4] if flip else ti.sqrt(product + self.p[0])
                flip, count = not flip, count % 3 + 1
            self.x[i] = product

    @ti.kernel
    def repeat_in_place(self):
        for i in self.x:
            while self.x[i] < 3:
                self.x[i] = self.x[i] * self.p[i] + 0.6 + 0.1 * ti.sin(self.x[i])

    @ti.kernel
    def scan(self):
        for i in range(1, 4):
            self.x[i] = self.x[i - 1] * ti.cos(self.x[i]) + self.p[i]

    @ti.kernel
    def scatter(self):
        for i in self.x:
            self.y[self.order[i]] += self.x[i] * self.p[i]
        for i in self.x:
            self.order[i] = (self.order[i] + 1) % 4

    @ti.kernel
    def share_locals(self):
        scale, count = self.p[0] * self.p[1], self.order[0] + 1
        for i in range(count):
            scale += self.x[i] ** 2
        scale = ti.sqrt(scale)
        for i in range(count):
            self.y[i] = self.x[i] / scale

    @ti.kernel
    def extremes(self):
        for i in self.x:
            ti.atomic_max(self.y[0], self.x[i] * self.p[i])

    @ti.kernel
    def guarded(self):
        for i in self.x:
            gap = ti.max(self.x[i] - 5, 0)
            self.y[i] = ti.select(gap > 0, ti.sqrt(gap), self.x[i] * self.p[i] ** self.p[0])

    @ti.kernel
    def spread(self):
        for i, j in self.sheet:
            self.sheet[i, j] = ti.sin(i + self.x[j] * self.sheet[i, j]) + self.p[i]

    @ti.kernel
    def look_over_the_edge(self):
        for j in self.x:
            beyond = self.sheet[0, j + 1]
            outside = self.sheet[2, j + 1]
            self.x[j] = ti.select(j < 3, beyond * outside, self.x[j])

    @ti.ad.grad_replaced
    def square(self):
        self.square_kernel()

    @ti.ad.grad_for(square)
    def square_gradient(self):
        self.square_kernel.grad()

    @ti.kernel
    def square_kernel(self):
        for i in self.x:
            self.y[i] = self.x[i] ** 2 * self.p[i]

    @ti.ad.grad_replaced
    @ti.kernel
    def soften(self):
        for i in self.x:
            self.sheet[0, i] = 1 / (1 + ti.exp(-self.x[i]))
            self.y[i] += ti.log(1 + ti.exp(self.x[i]))

    # It uses a value that the call left, whose own gradient it ignores.
    @ti.ad.grad_for(soften)
    @ti.kernel
    def soften_gradient(self):
        for i in self.x:
            self.x.grad[i] += self.y.grad[i] * self.sheet[0, i]

    @ti.ad.no_grad
    @ti.kernel
    def clear_and_shift(self):
        for i in self.x:
            self.y[i] = 0.25
            self.x[i] += 0.125


def steps_in_place(m):
    m.load()
    for _ in range(12):
        m.advance(0.1)
    m.measure()


def steps_by_time(m):
    for t in range(1, 9):
        m.walk(t)
    m.arrive()
    m.measure()


def host_arithmetic(m):
    m.load()
    for _ in range(2):
        size = m.total(m.p[0] / 2)
        m.advance(0.3 / ti.sqrt(size) + m.x[1] * m.x[1])
        m.x[2] = m.x[2] / size
        m.x[0] = 0.5
    m.y.fill(m.p[1] ** 2)
    m.measure()
    m.energy[None] *= ti.exp(-m.p[2])


def partner_with_saved_values(m):
    m.load()
    m.soften()
    m.measure()


def _then(*names):
    def program(m):
        m.load()
        for name in (*names, *names):
            getattr(m, name)()
            m.measure()

    program.__name__ = "_".join(names)
    return program


PROGRAMS = [
    steps_in_place,
    steps_by_time,
    host_arithmetic,
    *map(_then, ["loop", "repeat_in_place", "scan", "scatter", "share_locals", "extremes", "guarded"]),
    _then("spread", "look_over_the_edge"),
    _then("square", "scan"),
    partner_with_saved_values,
    _then("scan", "square_kernel", "clear_and_shift"),
]
