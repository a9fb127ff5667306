"""A script for both Taichi and Pullback. It writes what it computes, by name, to the .npz file that it is given."""

import math
import sys

import numpy as np
import taichi as ti

ti.init(arch=ti.cpu, offline_cache=False, cpu_max_num_threads=2)
ARGUMENTS = [(7, 2, 2.5, 0.75), (-7, 2, -2.5, 0.3), (7, -3, 0.1, -1.5), (0, 5, 1.5, 1.5)]
results = {}
T = ti.template()
vec3 = ti.types.vector(3, ti.f32)


def recorded(function):
    """Runs a kernel body on a few arguments. It fills `out`, whose f64 shows each result's own precision."""
    kernel = ti.kernel(function)
    rows = np.zeros((len(ARGUMENTS), 16))
    for row, arguments in zip(rows, ARGUMENTS, strict=True):
        kernel(row, *arguments)
    results[function.__name__] = rows


@ti.func
def put(out: T, values: T):
    for k in ti.static(range(len(values))):
        out[k] = values[k]


@recorded
def division(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    put(out, [i / j, i // j, i % j, a // b, a % b, i // b, a % j, -i // j, i**3, a**2, a**-2, abs(a) ** b, j ** abs(i)])


@recorded
def conversions(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    v = ti.cast(ti.Vector([a, b]), ti.i32)
    typed: ti.f64 = i
    put(out, [int(a), float(i) / 3, v[0], v[1], ti.floor(a), ti.ceil(a), ti.round(a), ti.floor(a, ti.i32) // 2])
    out[10] = typed / 3
    out[11] = ti.sqrt(abs(i))


@recorded
def exact_promotion(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    wide, small = ti.cast(i, ti.f64), ti.cast(i, ti.u8)
    put(out, [wide * 0.1, wide * ti.f64(0.1), small + small, small + j, ti.cast(i, ti.u32) + j, ti.i8(i) * ti.i8(100)])
    out[10] = ti.i64(i) * 2**30 * 8
    out[11] = ti.i64(2**24 + 1) * i + ti.f32(0.0)
    out[12] = wide + 2 * math.pi / 7
    out[13] = i * 2**30


@recorded
def exact_logic(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    put(out, [i & j, i | j, i ^ j, ~i, i << 2, i >> 1, i < j, not i, i > 0 and j > 0, i > 0 or a > 0, -3 < i <= j])
    out[12] = i if a > b else b
    out[13] = ti.select(i > 0, a, j)
    out[14] = ti.min(i, j, a) + max(i, b)


@recorded
def matrices(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    v, m = vec3(a, b, j), ti.Matrix([[a, 1, i], [b, j, 0], [2, 1, 3]])
    whole = ti.Vector([i, j]) // 2
    w = m.inverse() @ v
    put(out, [v.norm(0.5), v.normalized(0.5).x, v.cross(w).y, v.xy.cross(w.zx), m.determinant(), m.trace(), w.sum()])
    out[10] = whole[0] + 10 * whole[1]
    out[11] = (m * m.transpose())[0, 1] + v.outer_product(w)[2, 1]
    out[12] = m[abs(i) % 3, abs(j) % 3] + m[1, :].max()
    out[13] = (v > 0).all() + 2 * (v > 2).any()
    out[14] = (ti.Matrix.diag(2, 3) / 2)[1, 1] + ti.Matrix.cols([v, w])[2, 0] + ti.Vector.unit(3, 1).dot(v)


@ti.func
def truncate(value: ti.i32, v) -> ti.f32:
    v[0] = 100
    return value


@recorded
def exact_statements(out: ti.types.ndarray(), i: int, j: int, a: float, b: float):
    v = ti.Vector([i, j])
    copy = v
    copy[0], copy[1] = copy[1], copy[0]
    old = ti.atomic_add(v[0], 5)
    least = ti.atomic_min(v[1], 1)
    order, shared = 0, 0
    ti.loop_config(serialize=True)
    for p, q in ti.ndrange((1, 3), (j, 4)):
        order = (order * 3 + p * 5 + q) % 1000
    for k in range(j, 9):
        if k == 6:
            continue
        shared += k
    put(out, [truncate(a, v), v[0], v[1], copy[0], copy[1], old, least, order, shared])


def layout():
    x = ti.Vector.field(2, ti.i32)
    ti.root.dense(ti.l, 3).dense(ti.i, 2).dense(ti.l, 2).place(x, offset=(-1, 4))

    @ti.kernel
    def number():
        for i, j in x:
            x[i, j] = [i, j]

    number()
    x[0, 5][1] -= 100
    results["exact_layout"] = x.to_numpy()


def gradients():
    n = 9
    x, y = (ti.Vector.field(2, ti.f32, n, needs_grad=True) for _ in range(2))
    gain, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
    x.from_numpy(np.linspace(-1, 1.25, 2 * n, dtype=np.float32).reshape(n, 2))
    gain[None] = 0.75

    @ti.kernel
    def layer():
        for i in x:
            y[i] = ti.tanh(gain[None] * x[i]) * x[(i + 1) % n].norm() + ti.max(x[i], 0.0) + ti.abs(x[i]) % 0.4

    @ti.kernel
    def reduce():
        for i in y:
            loss[None] += ti.atan2(y[i].x, y[i].y) + ti.min(gain[None], 0.75) + 2 * ti.max(0.75, gain[None])

    with ti.ad.Tape(loss):
        layer()
        reduce()
    results["gradients"] = np.concatenate([field.to_numpy().ravel() for field in (loss, gain.grad, x.grad, y.grad)])


layout()
gradients()
np.savez(sys.argv[1], **results)
