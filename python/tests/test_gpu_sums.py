"""Sums and atomics on a GPU, where thousands of threads meet."""

from fractions import Fraction

import numpy as np
import pytest
import simulator
from support import assert_gpu_agrees, field_of, integers_of, on_cpu_and_gpu, uniform

import pullback.taichi as ti

FLOATS = pytest.mark.parametrize(("dtype", "kind"), [(ti.f32, np.float32), (ti.f64, np.float64)], ids=["f32", "f64"])
N = 600


def scatter(dtype, terms, places, cells):
    values, index, sums = field_of(terms, dtype), integers_of(places), ti.field(dtype, cells)

    @ti.kernel
    def add():
        for i in values:
            sums[index[i]] += values[i]

    add()
    return sums.to_numpy()


@FLOATS
def test_repeatable_sums_agree_with_exact_arithmetic(gpu, dtype, kind):
    ti.init(deterministic=True)
    limits, random = np.finfo(kind), np.random.default_rng(0)
    scales = [limits.smallest_subnormal * 20, limits.tiny, 1e-20, 1, 1e20, limits.max / 1024]
    rows = [random.normal(size=100) * float(scale) for scale in scales]
    rows.append(random.normal(size=100) * 10.0 ** random.integers(-30, 30, 100))
    rows.append(np.concatenate([rows[3][:49], -rows[3][:49], [1e-7, 1e-9]]))
    rows.append([limits.max, limits.max, -limits.max, -limits.max / 2] + [0] * 96)
    terms = np.array(rows, kind)
    sums = scatter(dtype, terms.T.ravel(), np.arange(terms.size) % len(rows), len(rows))
    # A term is rounded to units of 2^(e + h - 61), and a double's remainder to 2^(h - 61) of those.
    step = Fraction(2) ** (terms.size.bit_length() - 61)
    for row, found in zip(terms.tolist(), sums.tolist(), strict=True):
        exact = sum(map(Fraction, row))
        unit = Fraction(max(map(abs, row))) * (step if kind is np.float32 else step**2)
        assert exact != 0 and abs(Fraction(found) - exact) <= len(row) * unit / 2 + abs(exact) * Fraction(
            float(limits.eps)
        )


@FLOATS
@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_and_infinities_reach_only_their_cells(gpu, dtype, kind, deterministic):
    ti.init(deterministic=deterministic)
    inf, nan, most = np.inf, np.nan, np.finfo(kind).max
    pairs = [(1, 2), (inf, 1), (-inf, -inf), (inf, -inf), (nan, 1), (inf, nan), (most, most), (-most, -most), (3, 4)]
    terms = np.concatenate([np.transpose(pairs).ravel(), np.ones(20 * len(pairs))]).astype(kind)
    sums = scatter(dtype, terms, np.arange(terms.size) % len(pairs), len(pairs))
    np.testing.assert_array_equal(sums, [23, inf, -inf, nan, nan, nan, inf, -inf, 27])


def test_a_histogram_of_millions_of_terms_does_not_drift(gpu):
    bins, each = ti.field(ti.f32, 2), 1 << 20

    @ti.kernel
    def count():
        for i in range(2 * each):
            bins[i & 1] += ti.f32(0.1)

    count()
    np.testing.assert_allclose(bins.to_numpy(), each * float(np.float32(0.1)), rtol=1e-7)


def scatters():
    x, y, loss = field_of(uniform(N), ti.f32), field_of(np.zeros(7), ti.f32), field_of(0.0, ti.f32)
    index = integers_of(np.random.default_rng(0).integers(0, 7, N))

    @ti.kernel
    def run():
        for i in x:
            y[index[i]] += x[i] * x[index[i]]
        for i in x:
            loss[None] += ti.sin(y[index[i]] / 50) * x[i]

    return run, x, loss, [y]


def ping_pong():
    x, loss = field_of(uniform((2, N)), ti.f32), field_of(0.0, ti.f32)

    @ti.kernel
    def advance(t: int):
        for i in range(N):
            x[(t + 1) % 2, i // 5] += 0.1 * ti.sin(x[t % 2, i] * x[t % 2, i // 9])

    @ti.kernel
    def measure():
        for i in range(N):
            loss[None] += x[1, i] ** 2

    def run():
        for t in range(3):
            advance(t)
        measure()

    return run, x, loss, []


def extremes():
    x, loss = field_of(np.round(uniform(N), 1), ti.f32), field_of(0.0, ti.f32)
    low, high = field_of(np.full(3, 9.0), ti.f32), field_of(np.zeros(3), ti.f32)

    @ti.kernel
    def run():
        for i in x:
            ti.atomic_min(low[i % 3], x[i])
            ti.atomic_max(high[i % 3], x[i])
        for i in low:
            loss[None] += low[i] * high[i]

    return run, x, loss, [low, high]


def tickets():
    x, loss, cursor, order = field_of(uniform(N), ti.f32), field_of(0.0, ti.f32), integers_of(0), ti.field(int, N)

    @ti.kernel
    def run():
        for i in x:
            order[i] = ti.atomic_add(cursor[None], 1)
        for i in x:
            loss[None] += x[i] * order[i]

    return run, x, loss, [order]


def differentiate(make):
    run, x, loss, others = make()
    with ti.ad.Tape(loss):
        run()
    return [field.to_numpy() for field in (x.grad, x, loss, *others)]


def outcomes(make, seeds, **options):
    ti.init(**options)
    found = set()
    for seed in range(seeds):
        simulator.put("seed", seed)
        found.add(b"".join(array.tobytes() for array in differentiate(make)))
    return found


@pytest.mark.simulated
@pytest.mark.parametrize("make", [scatters, ping_pong, extremes, tickets])
def test_the_order_of_threads_changes_no_bit(gpu, make):
    assert len(outcomes(make, 8, deterministic=True)) == 1


@pytest.mark.simulated
@pytest.mark.parametrize("make", [scatters, ping_pong, tickets])
def test_it_would_without_being_asked(gpu, make):
    assert len(outcomes(make, 3)) > 1


@pytest.mark.parametrize("make", [scatters, ping_pong, extremes, tickets])
def test_repeatable_results_are_the_cpus(make):
    assert_gpu_agrees(lambda: differentiate(make), 1e-5, default_fp=ti.f32, deterministic=True)


@pytest.mark.simulated
def test_a_repeatable_scatter_uses_many_threads(gpu):
    ti.init(deterministic=True)
    x, index = field_of(uniform((2, N)), ti.f32), integers_of(np.arange(N) // 3)

    @ti.kernel
    def advance(t: int):
        for i in index:
            x[(t + 1) % 2, index[i]] += x[t % 2, i]

    def run():
        advance(1)
        ti.sync()

    ti.sync()
    assert simulator.count(run).most_threads >= N


INTEGERS = [ti.i8, ti.u8, ti.i16, ti.u16, ti.i32, ti.u32, ti.i64, ti.u64]


@pytest.mark.parametrize("dtype", [*INTEGERS, ti.f32, ti.f64], ids=str)
def test_contended_atomics_agree_with_the_cpu(dtype):
    def program():
        is_integer = dtype in INTEGERS
        random = np.random.default_rng(0)
        # Every result is exact, so the order cannot show.
        values = field_of(random.integers(-100, 100, N), ti.i32, needs_grad=False)
        add, sub, mul, low, high, both, either, odd = fields = [ti.field(dtype, 5) for _ in range(8)]
        for field, start in ((mul, 1), (low, 90), (both, 127)):
            field.fill(start)

        @ti.kernel
        def update():
            for i in values:
                v, cell = ti.cast(values[i], dtype), i * i % 5
                ti.atomic_add(add[cell], v)
                ti.atomic_sub(sub[cell], v)
                ti.atomic_min(low[cell], v)
                ti.atomic_max(high[cell], v)
                if ti.static(is_integer):
                    ti.atomic_mul(mul[cell], v | ti.cast(1, dtype))
                    ti.atomic_and(both[cell], ~ti.cast((i < 6) << i % 8, dtype))
                    ti.atomic_or(either[cell], ti.cast((i < 6) << i % 8, dtype))
                    ti.atomic_xor(odd[cell], v)
                else:
                    ti.atomic_mul(mul[cell], ti.cast(-2 if v > 0 else 0.5, dtype))

        update()
        return np.array([field.to_numpy() for field in fields[: 8 if is_integer else 5]])

    expected, actual = on_cpu_and_gpu(program)
    assert all(len(set(row)) > 1 for row in expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [ti.u8, ti.i16, ti.i32, ti.u64], ids=str)
def test_each_thread_gets_its_own_old_value(gpu, dtype):
    cursors, found = ti.field(dtype, 3), ti.field(dtype, (200, 3))

    @ti.kernel
    def take():
        for i, j in found:
            found[i, j] = ti.atomic_add(cursors[j], ti.cast(1, dtype))

    take()
    np.testing.assert_array_equal(np.sort(found.to_numpy(), axis=0).T, [np.arange(200)] * 3)
