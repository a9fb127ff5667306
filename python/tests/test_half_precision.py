"""`ti.f16`. NumPy's float16 rounds each operation as a kernel must."""

import numpy as np
import pytest
import torch
from support import assert_values, field_of, integers_of, uniform

import pullback
import pullback.taichi as ti
import pullback.torch as pt

N = 37
HALVES = ti.types.ndarray(dtype=ti.f16, ndim=1)
EVERY = np.arange(2**16, dtype=np.uint16).view(np.float16)


def halves(shape, seed=0, low=0.5, high=1.5):
    return uniform(shape, seed, low, high).astype(np.float16)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_every_half_is_widened_and_gives_its_bits(engine):
    values = EVERY[:: 37 if engine == "cuda" else 1].copy()
    wide, bits, back = np.zeros(len(values), np.float32), np.zeros(len(values), np.uint16), np.zeros_like(values)

    @ti.kernel
    def convert(a: HALVES, given: ti.types.ndarray(), wide: ti.types.ndarray(), bits: ti.types.ndarray(), b: HALVES):
        for i in a:
            wide[i] = a[i]
            bits[i] = ti.bit_cast(a[i], ti.u16)
            b[i] = ti.bit_cast(given[i], ti.f16)

    convert(values, values.view(np.int16).copy(), wide, bits, back)
    assert_same(wide, values.astype(np.float32))
    assert_same(back, values)
    assert_same(bits.view(np.float16), values)
    assert_same(np.signbit(back[values == 0]), np.signbit(values[values == 0]))


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_a_cast_rounds_once_to_nearest_even(engine, source):
    steps = np.append(EVERY[:0x7C00].astype(source), source(65536))
    ties = ((steps[:-1] + steps[1:]) / 2)[:: -41 if engine == "cuda" else -3]
    values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), source([1e30, np.inf, np.nan])])
    values = np.concatenate([values, -values])
    stored, held = np.zeros(len(values), np.float16), np.zeros_like(values)

    @ti.kernel
    def narrow(a: ti.types.ndarray(), stored: HALVES, held: ti.types.ndarray()):
        for i in a:
            stored[i] = a[i]
            held[i] = ti.cast(a[i], ti.f16)

    narrow(values, stored, held)
    with np.errstate(over="ignore"):
        assert_same(stored, values.astype(np.float16))
    assert_same(held, stored.astype(source))


def test_each_operation_rounds(engine):
    a, b = halves((N, 3)), halves((N, 3), 1)
    x, y, z = (ti.Vector.field(3, ti.f16, N) for _ in range(3))

    @ti.kernel
    def run(scale: ti.f16) -> ti.f16:
        for i in x:
            total = ti.sqrt(x[i] * y[i] + x[i]) / y[i] - scale
            for _ in range(5):
                total += y[(i * 7) % N] * 3
            z[i] = total if x[i][0] > 1 else -total
        return x[0][0] * scale

    x.from_numpy(a)
    y.from_numpy(b)
    scale = np.float16(0.1)
    expected = np.sqrt(a * b + a) / b - scale
    for _ in range(5):
        expected += b[np.arange(N) * 7 % N] * np.float16(3)
    assert run(0.1) == a[0, 0] * scale
    assert_same(z.to_numpy(), np.where(a[:, :1] > 1, expected, -expected))


def test_a_float_literal_or_a_division_by_an_integer_widens(interpreter):
    @ti.kernel
    def run(h: ti.f16, n: int) -> ti.types.vector(4, ti.f64):
        return ti.Vector([ti.f64(h * n), ti.f64(h * 1001.0), ti.f64(h / n), ti.f64(h**2)])

    h, wide = np.float16(1.001), np.float32(np.float16(1.001))
    assert run(h, 1001).to_list() == [h * np.float16(1001), wide * np.float32(1001), wide / np.float32(1001), h * h]


def test_atomics(engine):
    values, bins = halves(N * 9, low=-2, high=2), np.arange(N * 9) % 5
    x, where = field_of(values, ti.f16, False), integers_of(bins)
    own, counts, least, tickets = (ti.field(ti.f16, shape) for shape in (2 * N, 5, 5, N * 9))
    total, counter = ti.field(ti.f16, ()), ti.field(ti.f16, ())

    @ti.kernel
    def run() -> ti.f16:
        largest = ti.f16(-9)
        for i in range(N):
            for j in range(9):
                own[2 * i] += x[9 * i + j]
        for i in x:
            counts[where[i]] += 1
            total[None] += x[i]
        for i in x:
            ti.atomic_min(least[where[i]], x[i])
            ti.atomic_max(largest, x[i])
            tickets[i] = ti.atomic_add(counter[None], 1)
        return largest

    assert run() == values.max()
    assert_same(own.to_numpy()[::2], np.add.accumulate(values.reshape(N, 9), axis=1)[:, -1])
    assert_same(counts.to_numpy(), np.bincount(bins).astype(np.float16))
    assert_same(least.to_numpy(), np.array([values[bins == k].min() for k in range(5)]))
    assert_same(np.sort(tickets.to_numpy()), np.arange(N * 9, dtype=np.float16))
    # The interpreter makes no reductions.
    assert engine == "interpreter" or total[None] == np.float16(values.sum(dtype=np.float64))


def test_fields_structs_and_ndarrays_from_python(device, capsys):
    bodies = ti.Struct.field({"mass": ti.f16, "at": ti.types.vector(2, ti.float16)}, shape=3)
    array = ti.ndarray(ti.f16, 3)

    @ti.kernel
    def weigh(out: HALVES):
        for i in bodies:
            out[i] = bodies[i].mass * bodies[i].at.sum() + ti.random(ti.f16) // 1
        print(out[1])

    bodies.mass.fill(0.1)
    bodies.at[1] = 1e-7, 2049
    weigh(array)
    assert bodies.at[1].to_list() == [2.0**-23, 2048]
    assert_same(array.to_numpy(), np.array([0, 2048, 0], np.float16) * np.float16(0.1))
    assert capsys.readouterr().out == "204.750000\n"
    assert bodies.mass.to_torch().dtype is torch.float16
    bodies.mass.from_torch(torch.tensor([1, 2, 2049.0]))
    assert bodies.mass.to_numpy().tolist() == [1, 2, 2048]


class Shared:
    """Each of many terms gives `w` less gradient than a half can hold."""

    TERMS, TINY = 3000, 1e-8

    def __init__(self):
        self.w, self.y = field_of(halves(2), ti.f16), field_of(np.zeros(self.TERMS), ti.f16)
        self.loss = field_of(0.0)
        w, y, loss = self.w, self.y, self.loss

        @ti.kernel
        def run():
            for i in y:
                y[i] = w[i % 2] * w[i % 2]
            for i in y:
                loss[None] += y[i] * self.TINY

        self.run = run
        self.expected = self.TERMS * self.TINY * w.to_numpy().astype(float)


def test_small_gradients_add_up_on_a_tape_and_by_hand(engine):
    model = Shared()
    with ti.ad.Tape(model.loss):
        model.run()
    assert model.w.grad.dtype is ti.f32
    assert_values(model.w.grad, model.expected, 1e-4)
    ti.ad.clear_all_gradients()
    model.loss.grad[None] = 1
    model.run.grad()
    assert_values(model.w.grad, model.expected, 1e-4)


def test_small_tangents_and_second_derivatives(engine):
    model = Shared()
    with ti.ad.FwdMode(model.loss, model.w, seed=[1e-9, 0]):
        model.run()
    assert_values(model.loss.dual, 1e-9 * model.expected[0], 1e-4)
    with ti.ad.FwdMode(model.loss, model.w, seed=[1, 2]), ti.ad.Tape(model.loss):
        model.run()
    assert_values(model.w.grad.dual, np.array([1, 2]) * model.TERMS * model.TINY, 1e-4)


@pytest.mark.parametrize("memory_limit", [None, 4000])
def test_a_tape_winds_back_what_is_overwritten(engine, retain_grad, memory_limit):
    start = halves(N)
    x, gain, loss = field_of(start, ti.f16), field_of(1.01, ti.f16), field_of(0.0, ti.f16)

    @ti.kernel
    def step():
        for i in x:
            x[i] = x[i] * gain[None]

    states = [start]
    with ti.ad.Tape(loss, memory_limit=memory_limit, retain_grad=retain_grad):
        for _ in range(40):
            step()
            states.append(states[-1] * np.float16(1.01))
        loss[None] = 3 * x[5]
    assert_same(x.to_numpy(), states[-1])
    factor = float(np.float16(1.01))
    assert_values(gain.grad, 3 * sum(float(states[t][5]) * factor ** (39 - t) for t in range(40)), 1e-5)


def test_derivatives_of_a_func_and_through_a_decomposition(machine_code):
    x, out, loss = field_of(halves(4), ti.f16), field_of(np.zeros(4), ti.f32), field_of(0.0)

    @ti.func
    def cube(v):
        return v * v * v

    @ti.kernel
    def run():
        for i in x:
            out[i] = ti.ad.grad(cube)(x[i])
        rotation, _ = ti.polar_decompose(ti.Matrix([[x[0], 0], [0, x[0]]]) + ti.Matrix([[0, -x[1]], [x[1], 0]]))
        loss[None] = ti.f16(rotation[1, 0])

    with ti.ad.Tape(loss):
        run()
    a, b, *_ = values = x.to_numpy().astype(float)
    assert_values(out, 3 * values**2, 1e-3)
    assert_values(x.grad, np.array([-a * b, a * a, 0, 0]) / np.hypot(a, b) ** 3, 1e-5)


def test_a_derivative_through_bits_is_refused(interpreter):
    x, loss = field_of(1.5, ti.f16), field_of(0.0, ti.f32)

    @ti.kernel
    def run():
        loss[None] = ti.bit_cast(ti.bit_cast(x[None], ti.u16), ti.f16)

    with pytest.raises(pullback.GradientError, match="bit"), ti.ad.Tape(loss):
        run()


@ti.kernel
def weigh(w: HALVES, scale: float, total: ti.types.ndarray()):
    for _ in range(10):
        total[None] += w[0] * w[1] * scale


@pytest.mark.parametrize("way", ["tape", "by_hand", "differentiable"])
def test_the_gradient_of_a_tensor_is_rounded_once(machine_code, way):
    w = torch.tensor([0.3, 0.7], dtype=torch.float16, requires_grad=True)
    total = torch.zeros((), dtype=torch.float64, requires_grad=way != "differentiable")

    def run(w, total):
        for _ in range(300):
            weigh(w, 2e-9, total)
        return total

    if way == "tape":
        with ti.ad.Tape(total):
            run(w, total)
    elif way == "by_hand":
        run(w, total)
        total.grad.fill_(1)
        for _ in range(300):
            weigh.grad(w, 2e-9, total)
    else:
        total = pt.differentiable(run)(w, total)
        total.backward()
    assert total.item() == pytest.approx(6e-6 * (w[0] * w[1]).item(), rel=1e-9)
    assert w.grad.tolist() == (6e-6 * w.detach().double().flip(0)).half().tolist()


def test_a_tensor_passes_between_kernels_and_pytorch_on_a_tape(machine_code):
    w = torch.tensor([0.5, 0.75], dtype=torch.float16, requires_grad=True)
    total = torch.zeros((), dtype=torch.float64, requires_grad=True)
    with ti.ad.Tape(total):
        weigh(w, 1, total)
        weigh(w * 2, 1, total)
        weigh(w, 1, total)
    assert w.grad.tolist() == [60 * 0.75, 60 * 0.5]


def test_a_half_field_under_a_transform(machine_code):
    state = ti.field(ti.f16, 3)

    @ti.kernel
    def square():
        for i in state:
            state[i] = state[i] * state[i]

    @pt.differentiable
    def function(x):
        state.from_torch(x)
        square()
        scale = state.to_torch().sum()
        square()
        return state.to_torch().sum() + scale

    x = torch.tensor([0.5, 1.0, 1.5])
    torch.testing.assert_close(torch.func.grad(function)(x), 4 * x**3 + 2 * x)
    torch.testing.assert_close(torch.autograd.functional.hessian(function, x), torch.diag(12 * x**2 + 2))
