"""Faulty kernels are harmless even without checks, and deterministic ones repeat their bits."""

import numpy as np
import pytest
from support import assert_values, field_of, integers_of, refused, uniform, use_engine

import pullback
import pullback.taichi as ti

X = uniform(19)
WILD = [-1, 19, 2**31 - 1, -(2**31), 2**32 + 3, -(2**62), 10**6]


@pytest.fixture
def unchecked(engine):
    ti.init(default_fp=ti.f64, check_out_of_bound=False)


@pytest.mark.parametrize("in_numpy", [False, True], ids=["ndarray", "numpy"])
def test_a_store_out_of_range_is_dropped(unchecked, in_numpy):
    surroundings = np.zeros(3 * 19)
    target = surroundings[19:38] if in_numpy else ti.ndarray(float, 19)

    @ti.kernel
    def scatter(target: ti.types.ndarray(), where: ti.types.ndarray()):
        for i in where:
            target[where[i]] = 1

    scatter(target, np.array([*WILD, 4] * 3))
    written = surroundings if in_numpy else np.pad(target.to_numpy(), 19)
    np.testing.assert_array_equal(written, np.arange(3 * 19) == 19 + 4)


def test_a_load_out_of_range_is_zero_and_has_no_gradient(unchecked):
    x, where, loss = field_of(X), field_of([*WILD, 4] * 3, ti.i64, needs_grad=False), field_of(0.0)

    @ti.kernel
    def gather():
        for i in where:
            loss[None] += (x[where[i]] + 1) ** 2

    with ti.ad.Tape(loss):
        gather()
    assert_values(loss, 3 * (len(WILD) + (X[4] + 1) ** 2))
    assert_values(x.grad, 6 * (X + 1) * (np.arange(19) == 4))


def test_nan_and_infinity_as_indices_are_out_of_range(unchecked):
    x, position = field_of(np.zeros(19)), field_of([np.nan, np.inf, -np.inf, 1e300, 5.5] * 4, needs_grad=False)

    @ti.kernel
    def count():
        for i in position:
            x[int(position[i])] += 1

    count()
    assert_values(x, 4.0 * (np.arange(19) == 5))


@pytest.mark.parametrize("dtype", [ti.i8, ti.i32, ti.i64], ids=str)
def test_integer_division_never_traps(engine, dtype):
    least = np.iinfo(dtype._numpy).min
    a, b = (field_of(np.array(values * 5), dtype, needs_grad=False) for values in ([7, least, -7, 7], [1, -1, 2, -2]))

    @ti.kernel
    def divide():
        for i in a:
            a[i], b[i] = a[i] // b[i], a[i] % b[i]

    divide()
    assert a.to_numpy().tolist() == [7, least, -4, -4] * 5
    assert b.to_numpy().tolist() == [0, 0, 1, -1] * 5


@ti.kernel
def pick(n: int) -> float:
    v = ti.Vector([1.0, 2.0, 4.0])
    v[n] += 8  # here
    return v.sum() + 100 * v[n]


def test_a_local_vector_ignores_an_index_out_of_range(unchecked):
    assert (pick(1), pick(3), pick(-1)) == (1015, 7, 7)


@pytest.mark.parametrize("option", ["debug", "check_out_of_bound"])
def test_indices_out_of_range_can_be_made_errors(option):
    ti.init(**{option: True})
    grid = ti.field(ti.f32, (3, 4))

    @ti.kernel
    def read(j: int) -> float:
        return grid[0, j]  # here

    with refused(ti.TaichiAssertionError, "grid"):
        read(4)
    with refused(ti.TaichiAssertionError, "a vector of 3"):
        pick(3)
    with pytest.raises(pullback.OutOfRange, match="grid"):
        grid[0, 4]
    assert (read(3), pick(1)) == (0, 1015)


@pytest.mark.parametrize("lanes", ["4_lanes", "16_lanes"])
def test_deterministic_scatter_adds_have_the_same_bits_on_any_threads(lanes, monkeypatch):
    use_engine(monkeypatch, lanes)
    count, bins = 20_011, 37
    values = (uniform(count, low=-1, high=1) * 10.0 ** (np.arange(count) % 4)).astype(np.float32)
    cells, scales = np.random.default_rng(1).integers(0, bins, count), uniform(bins).astype(np.float32)

    def run(threads):
        ti.init(deterministic=True, cpu_max_num_threads=threads)
        x, scale, grid, loss = (field_of(each, ti.f32) for each in (values, scales, np.zeros(bins), 0.0))
        cell = integers_of(cells)

        @ti.kernel
        def scatter_and_gather():
            for i in x:
                grid[cell[i]] += x[i] * scale[cell[i]]
            for i in x:
                loss[None] += grid[cell[i]] * x[i]

        with ti.ad.Tape(loss):
            scatter_and_gather()
        sums = np.bincount(cells, values.astype(float))
        assert_values(scale.grad, sums**2, 1e-4)
        assert_values(x.grad, 2 * (scales * sums)[cells], 1e-4)
        return [field.to_numpy().tobytes() for field in (grid, loss, x.grad, scale.grad)]

    assert run(1) == run(2) == run(5) == run(5)
