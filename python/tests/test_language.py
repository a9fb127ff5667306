"""The less common parts of the language, against Python's and NumPy's own results."""

import itertools
import math

import numpy as np
import pytest
from support import assert_values, field_of, integers_of, refused, uniform

import pullback.taichi as ti


def test_a_range_may_have_a_step(engine):
    cases = [*itertools.product([-5, 0, 7], [-6, 0, 8], [-3, -1, 2, 5]), (-(2**31) + 1, 2**31 - 1, 2**30)]
    bounds, sums = integers_of(cases), ti.field(ti.i64, len(cases))

    @ti.kernel
    def add() -> int:
        for k in sums:
            for i in range(bounds[k, 0], bounds[k, 1], bounds[k, 2]):
                sums[k] = 3 * sums[k] + i
        total = 0
        for i in range(10, 0, -3):
            total += i
        return total

    assert add() == 22
    assert sums.to_numpy().tolist() == [sum(i * 3**k for k, i in enumerate(reversed(range(*case)))) for case in cases]


def test_dicts_generators_membership_and_the_walrus(interpreter):
    @ti.pyfunc
    def compute(n, a):
        table = {"n": n, **{f"p{k}": a**k for k in range(3)}}
        table["n"] += 1
        total = sum(table[key] for key in ("n", "p2")) + min([a, n, 2]) + any([n > 3, a > 3])
        if (twice := 2 * n) > 4:
            total += twice
        return total + 100 * (n in (1, 3)) + 1000 * (n not in {3, 4})

    @ti.kernel
    def run(n: int, a: float) -> float:
        return compute(n, a)

    for n in range(6):
        assert run(n, 1.5) == compute(n, 1.5)


def test_static_blocks_have_names_of_their_own(interpreter):
    @ti.kernel
    def run(reads_outer: ti.template()) -> float:
        total, unit = 0.0, 100
        fixed = ti.static(1)
        if ti.static(True):
            part = 2
            total += part
        if ti.static(True):
            part = 0.5
            fixed = ti.static(10)
            total += part + fixed
        if ti.static(reads_outer):
            total += fixed  # here
        return total + unit

    assert run(False) == 112.5
    with refused(ti.TaichiNameError, "made a new fixed, which ended with its block"):
        run(True)


def test_a_loop_index_can_be_assigned_for_the_rest_of_its_trip(engine):
    out = ti.field(int, (5, 7))

    @ti.kernel
    def run():
        for index in ti.grouped(out):
            value = index[0]
            index[0] = 4 - index[0]
            for j, k in ti.ndrange(2, 1):
                j += 10
                out[index] += j + k + value

    run()
    assert out.to_numpy().tolist() == [[21 + 2 * (4 - i)] * 7 for i in range(5)]


def test_division_and_shifts_as_in_c(engine):
    pairs = list(itertools.product([-(2**31), -7, -6, 0, 7], [-2, 2, 3]))
    operands, out = integers_of(pairs), ti.field(float, (len(pairs), 5))

    @ti.kernel
    def compute():
        for k in range(len(pairs)):
            a, b = operands[k, 0], operands[k, 1]
            results = [
                ti.raw_div(a, b),
                ti.raw_mod(a, b),
                ti.raw_div(a, 2.0),
                ti.raw_mod(a + 0.5, b),
                ti.bit_shr(a, 28),
            ]
            for m in ti.static(range(5)):
                out[k, m] = results[m]

    compute()
    expected = [[int(a / b), math.fmod(a, b), a / 2, math.fmod(a + 0.5, b), a % 2**32 >> 28] for a, b in pairs]
    assert out.to_numpy().tolist() == expected


@pytest.mark.parametrize(("real", "whole"), [(ti.f32, ti.i32), (ti.f64, ti.i64)])
def test_bit_cast_and_frexp(engine, real, whole):
    limits = np.finfo(ti.lang.util.to_numpy_type(real))
    values = np.array([0, 1, -0.3, 12345, limits.max, limits.tiny, -limits.tiny / 24, np.inf], limits.dtype)
    x, mantissa = field_of(values, real), ti.field(real, len(values))
    bits, exponent = ti.field(whole, len(values)), ti.field(ti.i32, len(values))

    @ti.kernel
    def split():
        for i in x:
            bits[i] = ti.bit_cast(x[i], whole)
            mantissa[i], exponent[i] = ti.frexp(x[i])

    split()
    np.testing.assert_array_equal(bits.to_numpy().view(values.dtype), values)
    np.testing.assert_array_equal([mantissa.to_numpy(), exponent.to_numpy()], np.frexp(values))


def test_atomic_mul_has_the_true_gradient(engine):
    values = uniform(37)
    x, product, loss = field_of(values), field_of(2.0), field_of(0.0)

    @ti.kernel
    def multiply():
        for i in x:
            ti.atomic_mul(product[None], x[i])
        loss[None] = product[None]

    with ti.ad.Tape(loss):
        multiply()
    assert_values(x.grad, 2 * values.prod() / values)


def test_a_real_func_is_serial_and_takes_references(engine):
    values = uniform(30)
    x, loss = field_of(values), field_of(0.0)

    @ti.real_func
    def horner(total: ti.ref(float), at: float) -> int:
        for i in range(30):
            total = total * at + x[i]
            if i == 19:
                return i
        return -1

    @ti.kernel
    def evaluate():
        total = 0.0
        last = horner(total, 0.5)
        loss[None] = total * last

    with ti.ad.Tape(loss):
        evaluate()
    assert_values(x.grad, [19 * 0.5 ** (19 - i) * (i < 20) for i in range(30)])


def test_the_small_members_of_matrices(interpreter):
    out = ti.Vector.field(2, float, 3, offset=-1)

    @ti.func
    def count(m: ti.types.matrix()):
        return ti.static(math.prod(m.get_shape()) + m.ndim)

    @ti.kernel
    def run(a: float):
        ti.block_local(out)
        out.fill(a)
        v = ti.zero(out[0])
        v.fill(count(ti.Matrix.one(int, 2, 3)))
        v.ts += ti.Matrix.unit(2, 0) * ti.Vector([3, a]).norm_inv()
        out[0] = v
        for index in ti.static(ti.ndrange(1, (1, 2))):
            out[index[1]] += ti.one(v) / 2

    run(4)
    np.testing.assert_allclose(out.to_numpy(), [[4, 4], [8, 8.2], [4.5, 4.5]], rtol=1e-7)


def test_a_comparison_of_vectors_in_python_is_never_vacuous():
    v = ti.types.vector(2, float)(0, 2)
    assert v and v == [0, 2]
    with pytest.raises(TypeError, match=r"use \.any\(\) or \.all\(\)"):
        bool(v == [0, 3])


def test_numpy_takes_vectors_as_arrays(interpreter):
    x = ti.Vector.field(2, float, ())
    x[None] = 4, 9
    points = np.ones((3, 2))
    points += x[None]
    assert (points - x[None]).tolist() == [[1, 1]] * 3 and np.sqrt(x[None]).tolist() == [2, 3]
    assert (np.float32(2) * x[None]).y == 18 and (np.float64(5) < x[None]).to_list() == [False, True]
    assert x[None][-1] == 9 and ti.max(ti.sqrt(np.full((1, 1, 2), [1, 16])), 2).tolist() == [[[2, 4]]]
    half = np.float32(0.5)

    @ti.kernel
    def run() -> float:
        return (half * x[None] + (half < x[None])).sum()

    assert run() == 8.5


def test_classes_in_all_their_forms(interpreter):
    @ti.data_oriented
    class Grid:
        scale = 2

        def __init__(self):
            self.cells = integers_of([1, 2, 3])

        @ti.func
        def __getitem__(self, i):
            return self.cells[i]

        @ti.func
        def __call__(self, i):
            return self.scale * self[i]

        @ti.func
        def weight(self, i):
            return self(i)

        @property
        @ti.kernel
        def total(self) -> int:
            total = 0
            for i in self.cells:
                total += self.weight(i)
            return total

        @classmethod
        @ti.kernel
        def scaled(cls, n: int) -> int:
            return cls.scale * n

        @staticmethod
        @ti.kernel
        def negated(n: int) -> int:
            return -n

    class Offset(Grid):
        scale = 3

        @ti.func
        def weight(self, i):
            return super().weight(i) + 100

    assert (Grid().total, Offset().total) == (12, 318)
    assert (Grid.scaled(5), Offset().scaled(5), Grid.negated(1), Offset().negated(2)) == (10, 15, -1, -2)


def test_the_profiler_has_rows_for_derivatives():
    ti.init(kernel_profiler=True)
    x, loss = ti.field(float, 8, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def measure():
        for i in x:
            x[i] *= 2
        for i in x:
            loss[None] += ti.sin(x[i])

    with ti.ad.Tape(loss):
        for _ in range(3):
            measure()
    measure.grad()
    with ti.ad.FwdMode(loss, x, seed=[1] * 8):
        measure()
    rows = [ti.profiler.query_kernel_profiler_info("measure" + suffix) for suffix in ("", ".grad", ".dual")]
    assert [row.counter for row in rows] == [3, 4, 1]
    assert ti.profiler.get_kernel_profiler_total_time() == pytest.approx(sum(1e-3 * r.counter * r.avg for r in rows))


def test_the_profiler_counts_launches(capsys):
    ti.init(kernel_profiler=True, default_fp=ti.f64)

    @ti.kernel
    def idle():
        pass

    for _ in range(3):
        idle()
    summary = ti.profiler.query_kernel_profiler_info("idle")
    assert summary.counter == 3 and 0 < summary.min <= summary.avg <= summary.max
    assert ti.profiler.get_kernel_profiler_total_time() == pytest.approx(3e-3 * summary.avg)
    ti.profiler.print_kernel_profiler_info()
    ti.profiler.print_kernel_profiler_info("trace")
    assert capsys.readouterr().out.count("idle") == 4
    ti.profiler.clear_kernel_profiler_info()
    assert ti.profiler.query_kernel_profiler_info("idle").counter == 0

    runtime = ti.lang.impl.get_runtime()
    assert runtime.prog.get_total_compilation_time() > 0 and runtime.default_fp is ti.f64
    assert ti.lang.impl.current_cfg().arch is ti.cpu and not ti._lib.core.with_vulkan()


def test_a_guarded_division_by_a_length_compiles(interpreter):
    @ti.kernel
    def spacing(a: ti.types.ndarray()) -> float:
        step = 0.0
        for _ in a:
            if a.shape[0] > 1:
                step = 1 / (a.shape[0] - 1)
        return step

    assert [spacing(ti.ndarray(float, length)) for length in (1, 5)] == [0, 0.25]


def test_arguments_have_the_names_and_places_that_taichi_gives_them(interpreter):
    assert ti.pow(base=2.0, exponent=3) + ti.atan2(x1=0.0, x2=1.0) == 8
    assert ti.Matrix.field(2, 2, float, (3, 4), "ji", "strain").shape == (3, 4)
