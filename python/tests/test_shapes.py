"""A kernel is compiled for the first shape that it sees, and once more for all."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_values, complex_step, import_text, one_warning, refused, uniform

import pullback
import pullback.taichi as ti
import pullback.torch

Array = ti.types.ndarray()
LENGTHS = [5, 19, 1, 32, 0, 300, 5, 19]


class Counter:
    """Counts the translations of a kernel that has `ti.static(counter.tick())`."""

    def __init__(self):
        self.count = 0

    def tick(self):
        self.count += 1


@pytest.fixture
def counter():
    return Counter()


def ndarray_of(values, element=ti.f64, rank=None):
    array = ti.ndarray(element, np.shape(values)[:rank], needs_grad=True)
    array.from_numpy(values)
    return array


def test_lengths_that_vary_separately_compile_twice(engine, counter):
    @ti.kernel
    def spread(source: Array, weights: Array, target: Array):
        ti.static(counter.tick())
        for i in target:
            for k in range(weights.shape[0]):
                target[i] += weights[k] * source[(i + k - 1) % source.shape[0]] / weights.shape[0]

    for n, m, taps in [(5, 5, 3), (9, 5, 3), (9, 40, 3), (2, 40, 7), (33, 0, 2), (1, 17, 0), (5, 5, 3)]:
        source, weights, target = uniform(n), uniform(taps, 1), np.zeros(m)
        spread(source, weights, target)
        expected = sum((w * source[(np.arange(m) + k - 1) % n] / taps for k, w in enumerate(weights)), np.zeros(m))
        np.testing.assert_allclose(target, expected, rtol=1e-13)
    assert counter.count == 2


@pytest.mark.parametrize("order", "CF")
def test_stencils_and_transposes_on_any_strides(engine, counter, order):
    @ti.kernel
    def blur(x: Array, y: Array, z: Array):
        ti.static(counter.tick())
        for i, j in ti.ndrange((1, x.shape[0] - 1), (1, x.shape[1] - 1)):
            y[j, i] = x[i - 1, j] + 2 * x[i + 1, j] + 3 * x[i, j - 1] + 4 * x[i + 1, j + 1]
            for di, dj in ti.static(ti.ndrange(2, 2)):
                z[i // 2 + di, j // 2 + dj] += x[i, j] * (1 + di + 2 * dj)

    for n, m in [(6, 7), (9, 7), (9, 23), (2, 5), (3, 3), (37, 16)]:
        x, y, z = (np.array(each, order=order) for each in (uniform((n, m)), np.zeros((m, n)), np.zeros((n, m))))
        blur(x, y, z)
        np.testing.assert_allclose(y.T[1:-1, 1:-1], x[:-2, 1:-1] + 2 * x[2:, 1:-1] + 3 * x[1:-1, :-2] + 4 * x[2:, 2:])
        expected = np.zeros((n, m))
        for i, j in np.ndindex(n - 2, m - 2):
            expected[(i + 1) // 2 :, (j + 1) // 2 :][:2, :2] += x[i + 1, j + 1] * np.array([[1, 3], [2, 4]])
        np.testing.assert_allclose(z, expected)
    assert counter.count == 2


@pytest.mark.parametrize("kind", ["C", "F", "tensor", "ndarray"])
def test_vector_elements(engine, counter, kind):
    vec3 = ti.types.vector(3, ti.f64)

    @ti.func
    def last(points: ti.types.ndarray(ndim=1)):
        return points[points.shape[0] - 1]

    @ti.kernel
    def moment(points: ti.types.ndarray(dtype=vec3)) -> vec3:
        ti.static(counter.tick())
        total = vec3(0)
        for i in points:
            total += points[i].cross(last(points)) + points[i // 2]
        return total

    make = {"C": np.array, "F": np.asfortranarray, "tensor": torch.tensor, "ndarray": lambda v: ndarray_of(v, vec3, 1)}
    for n in [5, 2, 300, 16, 257]:
        values = uniform((n, 3), n)
        expected = (np.cross(values, values[-1]) + values[np.arange(n) // 2]).sum(0)
        np.testing.assert_allclose(moment(make[kind](values)).to_numpy(), expected)
    assert counter.count == 2


def test_a_short_inner_axis_is_fixed_until_it_changes(machine_code, counter):
    @ti.kernel
    def total(x: Array) -> float:
        ti.static(counter.tick())
        found = 0.0
        for i, j in x:
            found += x[i, j] * (j + 1)
        return found

    for shape, count in [((5, 3), 1), ((9, 3), 2), ((40, 3), 2), ((40, 2), 3), ((7, 4), 3), ((1, 50), 3)]:
        x = uniform(shape)
        assert total(x) == pytest.approx((x @ np.arange(1, shape[1] + 1)).sum())
        assert counter.count == count


def plain(length):
    assert type(length) is int
    return length


STATIC_USES = {
    "unrolled": "sum([1 for k in ti.static(range(x.shape[1]))])",
    "comprehension": "len([k for k in range(x.shape[1])])",
    "vector": "ti.Vector.one(int, x.shape[1]).sum()",
    "type": "ti.types.vector(x.shape[1], int)(1).sum()",
    "list": "ti.Vector([1] * x.shape[1]).sum()",
    "index": "ti.static(list(range(10)))[x.shape[1]]",
    "key": "{k: k for k in range(10)}[x.shape[1]]",
    "text": "int(str(x.shape[1]))",
    "numpy": "np.ones(x.shape[1:], int).sum()",
    "function": "ti.static(plain(x.shape[1]))",
}


def kernel_of(tmp_path, expression, result="ti.f64"):
    """`fresh()` makes a kernel that gives the expression, and `ticks` has an entry for each translation."""
    return import_text(
        tmp_path / "made.py",
        f"""import math
import numpy as np
import pullback.taichi as ti
ticks = []
def fresh():
    @ti.kernel
    def compute(x: ti.types.ndarray(), t: float) -> {result}:
        ti.static(ticks.append(0))
        n = ti.static(x.shape[0])
        return {expression}
    return compute
""",
    )


@pytest.mark.parametrize("use", STATIC_USES)
def test_only_the_axis_that_is_used_statically_stays_fixed(interpreter, tmp_path, use):
    module = kernel_of(tmp_path, f"100 * n + {STATIC_USES[use]}")
    module.plain, compute = plain, module.fresh()
    for shape, count in [((3, 6), 1), ((4, 6), 2), ((9, 6), 2), ((9, 7), 3), ((2, 7), 3), ((8, 6), 3)]:
        assert compute(np.zeros(shape), 0) == 100 * shape[0] + shape[1]
        assert len(module.ticks) == count


def test_plain_python_that_is_given_the_array_sees_plain_numbers(interpreter, tmp_path):
    module = kernel_of(tmp_path, "ti.static(cells(x))")
    module.cells, compute = lambda x: plain(math.prod(x.shape)), module.fresh()
    assert [compute(np.zeros((n, 6)), 0) for n in (3, 4, 9)] == [18, 24, 54]


ARITHMETIC = [
    "1 / n / 3 + t",
    "t / n",
    "ti.f64(n / 7) + ti.cast(n * 0.1, ti.f32)",
    "n * n * n / (n + 1)",
    "ti.i64(n * n * 1000) + 1",
    "n**5 % 1000 + 2 ** (n % 40) / 3",
    "n**-0.5 * t",
    "(-n) // 7 + (-n) % 7 + (n << 20 >> 19) + (~n & 5)",
    "math.sqrt(n) + math.log(n, 2) + float(np.cbrt(n)) + np.float32(0.1) * n",
    "math.prod(x.shape) + max(x.shape) + sum(x.shape) + np.prod(x.shape) + len(x.shape)",
    "min(n, 50) + max(n, 50) + abs(50 - n) + round(n / 4) + int(n / 3) + math.ceil(n / 7)",
    "ti.sqrt(n) * ti.exp(1 / n) + ti.round(n / 2) + ti.floor(n / 3, int) + ti.max(n, 6.5)",
    "ti.Vector([n, 0.1, 1 / n]).normalized().dot([1, 2, 3]) + t",
    "(ti.Vector([t, 1]) / ti.Vector([x.shape[0], 3])).sum()",
    "ti.select(n > 20, n, 0.1) / 3 + ti.select(n % 2, t, n) + (n == 7) + (not n > 9)",
    "ti.raw_div(-n, 4) + ti.raw_mod(-n, 4) + ti.math.clamp(n, 6, 99)",
    "(t + 1) ** (1 / (n + 2))",
    "ti.cast(n, ti.u8) + ti.cast(n, ti.i16) * t",
    "isinstance(n, int) + 2 * isinstance(n / 1, float)",
]


@pytest.mark.parametrize("default_ip", [ti.i32, ti.i64])
@pytest.mark.parametrize("expression", ARITHMETIC)
def test_arithmetic_on_lengths_has_the_same_bits_in_both_forms(tmp_path, expression, default_ip):
    ti.init(debug=True, default_ip=default_ip)
    module = kernel_of(tmp_path, expression)
    compute, arrays = module.fresh(), [np.zeros(n, np.int8) for n in (3, 10, 7, 1, 49, 2049, 100_003)]
    results = [compute(x, 0.3) for x in arrays]
    assert len(module.ticks) == 2
    assert results == [module.fresh()(x, 0.3) for x in arrays]


@pytest.mark.parametrize(
    "expression",
    [
        "(t + 1) ** n",
        "(t + 1) ** ti.f64(n)",
        "(t + 1) ** (1 / n)",
        "min(n, 4.5) / 7",
        "n.bit_length() + divmod(n, 3)[1]",
        "(0.1 if n > 4 else 1) / 3",
        "(n > 4 and n / 7) + (n in (2, 9))",
        "ti.frexp(n / 3)[0]",
        "len(f'{n:,}')",
    ],
)
def test_code_that_depends_on_a_length_has_the_same_bits_too(interpreter, tmp_path, expression):
    module = kernel_of(tmp_path, expression)
    compute, arrays = module.fresh(), [np.zeros(n) for n in (3, 100, 7, 1, 2, 70, 9, 64, 65)]
    assert [compute(x, 0.3) for x in arrays] == [module.fresh()(x, 0.3) for x in arrays]


def test_python_computes_with_lengths_in_double_precision(interpreter, tmp_path):
    compute = kernel_of(tmp_path, "ti.f64(n * n * n / 7 + math.sqrt(n))").fresh()
    for n in (2, 3, 5000, 77_777):
        assert compute(np.zeros(n, np.int8), 0) == n * n * n / 7 + math.sqrt(n)


def test_a_static_condition_compiles_once_for_each_outcome(interpreter, counter):
    @ti.kernel
    def sign(x: Array, y: Array) -> int:
        ti.static(counter.tick())
        ti.static_assert(x.shape == y.shape, "they differ")  # here
        if ti.static(x.shape[0] > 10):
            return x.shape[0]
        return -x.shape[0]

    for n in [*range(1, 20), *range(20, 0, -1)]:
        assert sign(np.zeros(n), np.zeros(n)) == (n if n > 10 else -n)
    assert counter.count == 3
    with refused(ti.TaichiCompilationError, "they differ"):
        sign(np.zeros(4), np.zeros(5))


def test_a_mistake_that_only_some_lengths_make_is_reported_with_its_line(interpreter):
    @ti.kernel
    def area(x: Array) -> float:
        return 1 / x.shape[0] + x[0] * (x.shape[0] * x.shape[0])  # here

    assert [area(np.ones(n)) for n in (1, 2, 4)] == [2, 4.5, 16.25]
    with refused(ti.TaichiCompilationError, "2500000000, which does not fit in i32"):
        area(np.ones(50_000))
    with refused(ti.TaichiCompilationError, "division by zero"):
        area(np.ones(0))
    assert area(np.ones(8)) == 64.125


def test_ranges_over_lengths(engine, counter):
    @ti.kernel
    def mark(x: Array):
        ti.static(counter.tick())
        for i in range(x.shape[0] // 2):
            x[i] += 1 / x.shape[0]
        for i in range(x.shape[0] - 1, 0, -3):
            x[i] += 10
        for i in range(1, x.shape[0], x.shape[0] // 4 + 1):
            x[i] += 100
        for i in range(x.shape[0] / 3):
            x[i] += 1000
        for index in ti.grouped(ti.ndrange(*x.shape)):
            x[index] *= 2

    for n in LENGTHS:
        x, expected = np.zeros(n), np.zeros(n)
        mark(x)
        expected[: n // 2] += 1 / max(n, 1)
        expected[n - 1 : 0 : -3] += 10
        expected[1 :: n // 4 + 1] += 100
        expected[: n // 3] += 1000
        np.testing.assert_allclose(x, 2 * expected)
    assert counter.count == 2


def test_remainders_by_a_run_time_period(engine):
    @ti.kernel
    def wrap(x: Array, period: int):
        for i in x:
            x[i] %= period

    edges = np.array([-(2**31), -(2**30), 0, 2**30, 2**31 - 40])
    for period in (1, 7, 16, 2**30 - 1, 2**30, 2**30 + 1, 2**31 - 1, -1, -8, -(2**31)):
        values = np.clip([edge + np.arange(32) for edge in (*edges, -16, period - 16, -period - 16)], *edges[[0, -1]])
        x = values.ravel().astype(np.int32)
        wrap(x, period)
        np.testing.assert_array_equal(x, values.ravel() % period)


def test_lengths_print_as_python_numbers(interpreter, counter, capsys):
    @ti.kernel
    def show(x: Array):
        ti.static(counter.tick())
        print(x.shape, f"{x.shape[0]:04d} {1 / x.shape[0]:.12f}", x.shape[0] ** 5, x.shape[0] > 5, x.shape[0] / 3)

    for n in (3, 7, 900, 2):
        show(np.zeros((n, 6)))
        assert capsys.readouterr().out == f"[{n}, 6] {n:04d} {1 / n:.12f} {n**5} {int(n > 5)} {n / 3:.6f}\n"
    assert counter.count == 2


def test_indices_are_checked_against_the_present_length(engine):
    @ti.kernel
    def pick(x: Array, y: Array):
        for i in y:
            y[i] = x[6] + x[i]  # here

    for n in (30, 20):
        pick(np.ones(n), np.zeros(n))
    memory, y = np.ones(30), np.zeros(20)
    with refused(pullback.OutOfRange, "x[6] is out of range: axis 0 runs from 0 to 3"):
        pick(memory[:4], y)
    ti.init(default_fp=ti.f64, check_out_of_bound=False)
    for n in (30, 20, 4):
        pick(memory[:n], y)
    np.testing.assert_array_equal(y, [1] * 4 + [0] * 16)
    pick(memory[:0], y)
    np.testing.assert_array_equal(y, 0)


def test_debug_names_the_present_shape():
    ti.init(debug=True)

    @ti.kernel
    def corner(x: Array) -> float:
        return x[2, 5]  # here

    assert [corner(np.ones(shape, np.float32)) for shape in [(3, 6), (9, 8)]] == [1, 1]
    with refused(ti.TaichiAssertionError, "x[2, 5]"):
        corner(np.ones((9, 5), np.float32))


def test_a_stray_index_keeps_taichis_value(engine):
    @ti.kernel
    def wrapped(x: Array) -> float:
        return x[0, x.shape[1] + 1]  # here

    with one_warning("x[0, 7] is out of range"):
        for shape in [(2, 6), (3, 7), (4, 9)]:
            x = uniform(shape)
            assert wrapped(x) == x[1, 1]


def simulation(counter):
    """Steps that overwrite their state, with the same in NumPy."""

    @ti.kernel
    def step(x: Array, y: Array):
        ti.static(counter.tick())
        for i in x:
            y[i] = ti.sin(x[i]) + 0.1 * x[(i + 1) % x.shape[0]] * x[0] / x.shape[0]

    @ti.kernel
    def measure(x: Array, loss: Array):
        for i in range(x.shape[0] - 1):
            loss[None] += x[i] * x[i + 1] + x[x.shape[0] - 1]

    def run(start, first, second, loss):
        step(start, first)
        for _ in range(15):
            step(first, second)
            step(second, first)
        measure(first, loss)

    def expected(x):
        for _ in range(31):
            x = np.sin(x) + 0.1 * np.roll(x, -1) * x[0] / len(x)
        return np.sum(x[:-1] * x[1:] + x[-1])

    return run, expected


@pytest.mark.parametrize("limited", [False, True])
def test_one_tape_sees_many_lengths(engine, counter, limited):
    run, expected = simulation(counter)
    loss = ti.ndarray(ti.f64, (), needs_grad=True)
    starts = [uniform(n, n) for n in (5, 19, 2, 64, 33)]
    arrays = [[ndarray_of(start) for _ in range(3)] for start in starts]
    with ti.ad.Tape(loss, memory_limit=20_000 if limited else None):
        for three in arrays:
            run(*three, loss)
    for start, three in zip(starts, arrays, strict=True):
        assert_values(three[0].grad, complex_step(expected, start))
    assert counter.count == 2


def test_forward_mode(engine, counter):
    run, expected = simulation(counter)
    for n in (5, 19, 2, 64):
        start, direction = uniform(n), uniform(n, 1)
        x, first, second, loss = *(ndarray_of(start) for _ in range(3)), ndarray_of(np.zeros(()))
        with ti.ad.FwdMode(loss, x, direction):
            run(x, first, second, loss)
        assert_values(loss.dual, complex_step(expected, start) @ direction)
    assert counter.count == 2


def test_a_kernel_can_seed_the_dual_of_an_array(engine):
    @ti.kernel
    def seed(x: Array):
        for i in x:
            x.dual[i] += i / x.dual.shape[0]

    for n in (2, 5, 30):
        x = ndarray_of(uniform(n))
        seed(x)
        assert_values(x.dual, np.arange(n) / n)


def test_tensors_on_a_tape_and_in_a_differentiable_function(engine, counter):
    run, expected = simulation(counter)

    @pullback.torch.differentiable
    def layer(x):
        loss = x.new_zeros(())
        run(x, torch.zeros_like(x), torch.zeros_like(x), loss)
        return loss

    for n in (5, 19, 2, 64):
        x, first, second, loss = (torch.tensor(uniform(shape), requires_grad=True) for shape in (n, n, n, ()))
        with ti.ad.Tape(loss):
            run(x, first, second, loss)
        np.testing.assert_allclose(x.grad, complex_step(expected, uniform(n)))
        np.testing.assert_allclose(torch.autograd.grad(layer(x), x)[0], complex_step(expected, uniform(n)))
    assert counter.count == 4


def test_reverse_by_hand_in_a_custom_gradient(engine, counter):
    vec2 = ti.types.vector(2, ti.f64)

    @ti.kernel
    def energy(x: Array, loss: Array):
        ti.static(counter.tick())
        for i, j in ti.ndrange(x.shape[0] - 1, x.shape[1]):
            loss[None] += x[i, j].dot(x[i + 1, j]) / x.shape[1]

    custom = ti.ad.grad_replaced(lambda *arrays: energy(*arrays))
    ti.ad.grad_for(custom)(lambda *arrays: energy.grad(*arrays))
    for shape in [(3, 5), (4, 9), (17, 16), (2, 1)]:
        values = uniform((*shape, 2))
        x, loss = ndarray_of(values, vec2, 2), ndarray_of(np.zeros(()))
        with ti.ad.Tape(loss):
            custom(x, loss)
        assert_values(x.grad, complex_step(lambda v: np.sum(v[:-1] * v[1:]) / v.shape[1], values))
    assert counter.count == 2


def test_copies_carry_gradients_at_any_length(machine_code):
    @pullback.torch.differentiable
    def through(x):
        first, second = (ti.ndarray(ti.math.vec2, len(x), needs_grad=True) for _ in range(2))
        first.from_torch(x)
        second.copy_from(first)
        return second.to_torch()

    for n in (3, 300, 17, 1):
        x, weights = (torch.tensor(uniform((n, 2), seed), requires_grad=True) for seed in (0, 1))
        y = through(x)
        assert torch.equal(y, x)
        assert torch.equal(torch.autograd.grad((y * weights).sum(), x)[0], weights)


def test_one_array_as_two_arguments_with_different_elements(engine, counter):
    @ti.kernel
    def last_norm(flat: ti.types.ndarray(ndim=2), points: ti.types.ndarray(element_dim=1)) -> float:
        ti.static(counter.tick())
        flat[flat.shape[0] - 1, flat.shape[1] - 1] = 0
        return points[points.shape[0] - 1].norm()

    for n in (2, 9, 30):
        x = uniform((n, 6))
        assert last_norm(x, x) == pytest.approx(np.linalg.norm(x[-1, :-1]))
    assert counter.count == 2


def test_a_race_runs_in_order_in_either_form(machine_code):
    @ti.kernel
    def total(x: Array) -> float:
        found = 0.0
        for i in x:
            found = found + x[i]
        return found

    assert total(np.ones(1, np.float32)) == 1
    assert total(np.ones(3, np.float32)) == 3


@pytest.mark.parametrize("make", [np.zeros, lambda n: ti.ndarray(ti.f64, n)], ids=["numpy", "ndarray"])
def test_no_memory_is_kept_for_a_length(machine_code, make):
    @ti.kernel
    def fill(x: Array):
        for i in x:
            x[i] = 1 / x.shape[0]

    tracemalloc.start()
    try:
        sizes = []
        for first in (1, 1001):
            for n in range(first, first + 1000):
                fill(make(n))
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 8000
